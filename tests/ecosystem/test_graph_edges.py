"""Where a graph could silently part from the eager call, which is the reference."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torchext
from torchext import _compat, cond, grad, jvp, vmap, while_loop

pytestmark = pytest.mark.skipif(not _compat.FITS_DYNAMO, reason="with this torch the graph breaks")


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def compiled(func, fullgraph=True):
    return torch.compile(func, fullgraph=fullgraph, backend="aot_eager")


def scaling(state, **methods):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda x: x * state["forward"])
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, cotangent: cotangent * state["backward"])

    cls = type("Scaled", (Scaled,), {name: staticmethod(x) for name, x in methods.items()})
    return lambda x: cls.apply(x)


@pytest.mark.parametrize("use", ["grad", "jvp", "rule"])
def test_a_function_is_guarded_on_the_numbers_that_it_reads(use):
    state, x = {"forward": 1, "backward": 1}, torch.ones(2)
    func = {
        "grad": grad(lambda x, f=scaling(state): f(x).sum()),
        "jvp": lambda x, f=scaling(state): jvp(f, (x,), (x,)),
        "rule": vmap(scaling(state, vmap=lambda info, dims, x: (x * state["backward"], 0))),
    }[use]
    ours = compiled(func, fullgraph=use != "rule")
    for state["backward"] in (2, 3, 4):
        assert_close(ours(x), func(x))


def test_a_function_sees_what_the_compiled_code_changed():
    state = {"forward": 1, "backward": 1}
    scaled = scaling(state)

    def func(x):
        state["forward"] = 7
        return vmap(scaled)(x)

    assert_close(compiled(func, False)(torch.ones(2)), torch.full((2,), 7.0))


def test_a_function_has_its_side_effect_once():
    log = []
    logged = scaling({"backward": 1}, forward=lambda x: log.append(1) or x * 1)
    compiled(grad(lambda x: logged(x).sum()), False)(torch.ones(2))
    assert log == [1]


def test_weights_that_are_tied_after_compiling():
    net, weight = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(3, 3)
    func = vmap(lambda x: torchext.functional_call(net, {"0.weight": weight}, x))
    ours, x = compiled(func), torch.randn(2, 3)
    ours(x)
    net[1].weight = net[0].weight
    assert_close(ours(x), func(x))


def test_a_linearization_of_constants_has_no_history():
    x = torch.ones(2)
    assert not torchext.linearize(torch.exp, x)[1](x).requires_grad


class Routed(nn.Linear):
    def forward(self, xs):
        return vmap(lambda x: cond(x[0] > 0, lambda: self.weight @ x, lambda: -x))(xs)


def test_export_of_a_mapped_branch():
    model, xs = Routed(2, 2), torch.tensor([[1.0, 2.0], [-1.0, 2.0]])
    assert_close(torch.export.export(model, (xs,), strict=True).module()(xs), model(xs))
