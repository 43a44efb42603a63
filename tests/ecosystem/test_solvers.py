"""Unmodified solvers, whose backward passes branch, against a loop."""

import pytest
import torch
from oracles import gradient, loop
from torch import nn
from torch._vmap_internals import _vmap as imported_by_name
from torch.testing import assert_close

from torchext import grad, jvp, vmap

torchdiffeq = pytest.importorskip("torchdiffeq", reason="the test extra is not installed")


class Oscillator(nn.Module):
    def forward(self, t, y):
        return torch.stack([y[1], 3 * (1 - y[0] ** 2) * y[1] - y[0]])


def test_the_adjoint_method_with_rejected_steps(may_loop):
    def end(y):
        times = torch.tensor([0.0, 0.7], dtype=torch.float64)
        return torchdiffeq.odeint_adjoint(Oscillator(), y, times, rtol=1e-3, atol=1e-3)[-1].sum()

    ys = torch.randn(6, 2, dtype=torch.float64)
    want = loop(gradient(end))(ys)
    assert_close(vmap(grad(end))(ys), want)
    assert_close(gradient(lambda ys: vmap(end)(ys).sum())(ys), want)


def test_parameters_that_the_adjoint_method_is_told_to_leave_out():
    def end(y, rate):
        times = torch.tensor([0.0, 1.0], dtype=torch.float64)
        return torchdiffeq.odeint_adjoint(lambda t, y: rate * y, y, times, adjoint_params=())[-1]

    one = torch.ones((), dtype=torch.float64)
    assert_close(grad(end, (0, 1))(one, one), (one.exp(), one * 0), rtol=1e-6, atol=0)


def test_the_time_of_an_event():
    def landing(height):
        start = torch.stack([height, torch.zeros_like(height)])
        fall = lambda t, y: torch.stack([y[1], torch.full_like(y[1], -2.0)])  # noqa: E731
        return torchdiffeq.odeint_event(
            fall, start, torch.zeros_like(height).detach(), event_fn=lambda t, y: y[0]
        )[0]

    height = torch.tensor(4.0, dtype=torch.float64)
    assert_close(grad(landing)(height), 0.5 / height.sqrt())
    with pytest.raises(RuntimeError, match="no_grad"):
        jvp(landing, (height,), (torch.ones_like(height),))


def test_the_legacy_vmap_imported_by_name(no_loop):
    def hessian(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(x.cosh().prod(), x, create_graph=True)
        row = lambda v: torch.autograd.grad(slope, x, v, retain_graph=True)[0]  # noqa: E731
        return imported_by_name(row)(torch.eye(3, dtype=x.dtype))

    x = torch.randn(5, 3, dtype=torch.float64)
    assert_close(vmap(hessian)(x), loop(hessian)(x))
