"""Results that keep no graph are differentiable all the same."""

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE
from expecttest import assert_expected_inline
from oracles import message_of
from torch import nn
from torch.testing import assert_close

import torchext
from torchext import _shortcuts, clipped_grad, example_grads


@pytest.fixture(autouse=True)
def _at_any_size():
    with _shortcuts.taken("always", "deferral"):
        yield


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


STATISTICS = {
    "losses": lambda g, w: g.losses,
    "norms": lambda g, w: g.norms(),
    "sum": lambda g, w: g.sum(g.norms() * w[0, 0]),
    "square_sum": lambda g, w: g.square_sum(),
    "dot": lambda g, w: g.dot(w),
    "gram": lambda g, w: g.gram(),
    "project": lambda g, w: g.project(3),
    "dense": lambda g, w: g.dense(),
}


@pytest.mark.parametrize("statistic", STATISTICS.values(), ids=STATISTICS)
def test_by_parameters_examples_and_captured_tensors(statistic):
    def f(w, xs, source):
        captured = source * w.sum()
        compute = example_grads(lambda w, x: (w @ (x * captured)).sin().sum(), (None, 0))
        return statistic(compute(w, xs), w)

    inputs = leaf(2, 2), leaf(3, 2), leaf(2)
    assert torch.autograd.gradcheck(f, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(f, inputs, fast_mode=True)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_clipped_sum_by_its_bound(chunk_size):
    def f(w, xs, bound):
        loss = lambda w, x: (w @ x).sin().sum()  # noqa: E731
        return clipped_grad(loss, bound.abs(), (None, 0), chunk_size=chunk_size)(w, xs)

    assert torch.autograd.gradcheck(f, (leaf(3, 4), leaf(5, 4), leaf()), fast_mode=True)


def test_nothing_runs_again_until_backward_and_each_hook_runs_once():
    runs, seen, w = [], [], leaf(3, 4)
    w.register_hook(seen.append)
    total = clipped_grad(lambda w, x: runs.append(1) or (w @ x).sin().sum(), 1, (None, 0))(
        w, leaf(5, 4)
    )
    assert (len(runs), len(seen)) == (1, 0)
    total.sum().backward()
    assert (len(runs), len(seen)) == (2, 1)


def test_grad_around_it_runs_the_function_once():
    runs = []
    clipped = clipped_grad(lambda w, x: runs.append(1) or (w @ x).sin().sum(), 1, (None, 0))
    torchext.grad(lambda w: clipped(w, leaf(5, 4).detach()).sum())(leaf(3, 4).detach())
    assert len(runs) == 1


@pytest.mark.parametrize("region", [torch.autocast, torchext.autocast])
def test_the_second_run_has_the_same_draws_and_casts(region):
    body, w, xs = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True), torch.randn(5, 4)

    def loss(w, x):
        return F.linear(F.dropout(body(x)), w).float().sin().sum()

    def derivatives():
        torch.manual_seed(1)
        with region(DEVICE, torch.bfloat16):
            total = clipped_grad(loss, 1, (None, 0), randomness="different")(w, xs)
        return torch.autograd.grad(total.square().sum(), (w, body.weight)), torch.rand(1)

    got = derivatives()
    with _shortcuts.taken("never", "deferral"):
        # A gradient that is built is rounded to bfloat16. Other draws would change it wholly.
        assert_close(got, derivatives(), rtol=2**-5, atol=2**-5)


def test_a_change_before_backward_raises():
    w, xs, state = leaf(3, 4), leaf(5, 4).detach(), {}
    clipped = clipped_grad(lambda w, x: (w @ x * state["scale"]).sin().sum(), 1, (None, 0))

    def after(change):
        state["scale"] = 1.0
        total = clipped(w, xs).sum()
        change()
        return message_of(total.backward)

    changes = (
        lambda: xs.add_(1),
        lambda: state.update(scale=2.0),
        lambda: state.update(scale=torch.ones((), requires_grad=True)),
    )
    assert_expected_inline(
        "\n".join(map(after, changes)),
        """\
RuntimeError: clipped_grad: to differentiate its result, func must run again, but an argument, or a tensor that it uses, has been written to. Call backward before that changes, or differentiate with torchext.grad, which runs func once.
RuntimeError: clipped_grad: to differentiate its result, func must run again, but it now returns other losses. Call backward before that changes, or differentiate with torchext.grad, which runs func once.
RuntimeError: clipped_grad: to differentiate its result, func must run again, but it now uses another tensor that requires grad. Call backward before that changes, or differentiate with torchext.grad, which runs func once.""",
    )


@pytest.mark.parametrize("changed", ["weights", "bound", "hook", "clipped hook"])
def test_a_change_that_leaves_the_losses_alone_raises(changed):
    w, xs, scale = leaf(3, 4), leaf(5, 4).detach(), torch.ones(())

    def loss(w, x):
        value = (w @ x).sin().sum()
        return value.detach() + (value - value.detach()) * (scale if "hook" in changed else 1)

    if changed in ("bound", "clipped hook"):
        total = clipped_grad(loss, scale if changed == "bound" else 1, (None, 0))(w, xs)
    else:
        weights = scale.expand(5) if changed == "weights" else None
        total = example_grads(loss, (None, 0))(w, xs).sum(weights)
    scale.mul_(3)
    with pytest.raises(RuntimeError, match="func must run again"):
        total.sum().backward()


def test_low_precision_hides_no_change():
    w, scale = torch.randn(3, 4, requires_grad=True), torch.ones(())
    compute = example_grads(lambda w, x: F.linear(x, w).float().square().sum() * scale, (None, 0))
    with torchext.autocast(DEVICE, torch.bfloat16):
        norms = compute(w, torch.randn(5, 4)).norms()
    scale.mul_(1.01)
    assert "other losses" in message_of(norms.sum().backward)
