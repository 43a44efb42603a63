import pytest
import torch
from expecttest import assert_expected_inline
from oracles import message_of
from torch.testing import assert_close

from torchext import debug, functionalize, grad, jacfwd, jacrev, jvp, lazy, vmap


def never():
    return lazy(lambda: 1 / 0, source="never needed")


def standing_for(value):
    return lazy(lambda: value, source="a column")


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_vmap_builds_only_what_is_used(chunk_size, may_loop):
    x, y, stacks = torch.randn(9, 2), torch.randn(2, 9), []
    columns = {"y": lazy(lambda: stacks.append(debug.stack()) or y * 1, source="y"), "z": never()}

    def func(row, more):
        return row * more["y"] if row[0] > 0 else row - more["y"]

    got = vmap(func, (0, 1), chunk_size=chunk_size)(x, columns)
    assert_close(got, torch.where(x[:, :1] > 0, x * y.T, x - y.T))
    assert stacks == [[]] and debug.level_of(columns["y"].realize()) is None


def test_nested_and_standing_for_a_container():
    x = torch.randn(2, 3, 4)
    got = vmap(vmap(lambda tree, _: tree["x"].sum()))(standing_for({"x": x}), never())
    assert_close(got, x.sum(2))


def test_a_stand_in_that_is_returned():
    x = torch.randn(3)
    assert_close(vmap(lambda a, b: b)(x, standing_for(x * 2)), x * 2)


def test_a_wrong_batch_size_names_the_source():
    assert_expected_inline(
        message_of(vmap(lambda a, b: a + b), torch.ones(3), standing_for(torch.ones(4))),
        """RuntimeError: could not build the lazy value 'a column': RuntimeError: could not build the lazy value 'a column': ValueError: vmap: b has shape [4], but its dimension 0 must have size 3, as the other mapped dimensions do.""",
    )


def test_grad():
    x, w = torch.randn(3), torch.randn(3)
    params = {"w": standing_for({"inner": w}), "unused": standing_for(torch.ones(2)), "b": x}
    got = grad(lambda p: (p["w"]["inner"] * p["b"]).sum())(params)
    assert_close((got["w"], got["b"]), ({"inner": x}, w))
    assert not params["unused"].is_realized()
    assert_close(got["unused"].realize(), torch.zeros(2))


def test_per_sample_gradients():
    x, w = torch.randn(4, 3), torch.randn(3)
    per_sample = vmap(grad(lambda w, row, _: (w * row).sum()), (None, 0, 0))
    assert_close(per_sample(standing_for(w), standing_for(x), never()), x)


def test_the_other_transforms():
    x = torch.randn(3)
    for jacobian in (jacrev, jacfwd):
        assert_close(jacobian(lambda a, _: a.sin())(standing_for(x), never()), x.cos().diag())
    assert_close(jvp(torch.sin, (standing_for(x),), (standing_for(x),))[1], x.cos() * x)
    counter = torch.zeros(1)
    functionalize(lambda a, _: a.add_(1))(standing_for(counter), never())
    assert counter == 1


def test_a_captured_stand_in_is_built_outside():
    noise = lazy(lambda: torch.randn(1), source="noise")
    assert_close(vmap(lambda x: x + noise)(torch.zeros(2, 1)), noise.expand(2, 1))
