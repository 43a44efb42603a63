"""Work on a side stream stays batched, and the clipping bound holds there and under TF32."""

import pytest
import torch
import torch.nn.functional as F
from oracles import gradient, jacobian, loop, parameters_of
from torch import nn
from torch.testing import assert_close

from torchext import clipped_grad, functional_call, grad, vjp, vmap

pytestmark = pytest.mark.usefixtures("no_loop", "each_way")


def on_a_side_stream(function):
    def run(*args):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = function(*args)
        torch.cuda.current_stream().wait_stream(side)
        return result

    side = torch.cuda.Stream()
    return run


def test_a_gradient_that_crosses_streams():
    def loss(w, x):
        hidden = (w @ x).tanh()
        return (aside(hidden) * hidden).sum()

    aside, w, xs = on_a_side_stream(torch.sin), torch.randn(8, 8), torch.randn(5, 8)
    assert_close(vmap(grad(loss), (None, 0))(w, xs), loop(gradient(loss), (None, 0))(w, xs))


def test_a_backward_pass_on_another_stream_than_its_forward():
    x = torch.randn(4)
    (rows,) = on_a_side_stream(vmap(vjp(torch.sin, x)[1]))(torch.eye(4))
    assert_close(rows, jacobian(torch.sin)(x))


def test_clipping_a_model_that_writes_in_place():
    def loss(params, x):
        return functional_call(model, params, (x,)).square().sum()

    model = nn.Sequential(nn.Linear(9, 64), nn.ReLU(inplace=True), nn.Linear(64, 64)).double()
    args = parameters_of(model), torch.randn(16, 9).double()
    each = loop(gradient(loss), (None, 0))(*args)
    weights = (0.1 / torch.cat([x.flatten(1) for x in each.values()], 1).norm(dim=1)).clamp(max=1)
    want = {name: torch.tensordot(weights, x, 1) for name, x in each.items()}
    assert_close(on_a_side_stream(clipped_grad(loss, 0.1, (None, 0)))(*args), want)


@pytest.fixture
def tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("rows", [1, 3])
def test_the_bound_under_tf32(rows, tf32):
    # Just above a tie, so that rounding to ten bits goes up.
    xs = torch.zeros(64, rows, 256).index_fill(0, torch.tensor(0), 1 + 2**-11 + 2**-16)
    clipped = clipped_grad(lambda w, x: (F.linear(x, w) * x).sum(), 1.0, (None, 0))
    assert clipped(torch.zeros(256, 256), xs).double().norm().item() == pytest.approx(1, rel=1e-5)
