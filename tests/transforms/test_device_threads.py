"""Python that autograd calls on a device's thread is part of the run that started the pass."""

import pytest
import torch
from device_threads import as_on_a_gpu
from oracles import check_map


def counted_by_a_hook(x):
    seen = [0]

    def hook(_):
        seen[0] += 1

    leaf = x.clone().requires_grad_()
    y = leaf * 2
    y.register_hook(hook)
    if x[0] > 0:
        torch.autograd.grad(y.sum(), leaf)
    return x * seen[0]


def counted_by_a_backward(x):
    seen = [0]

    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            seen[0] += 1
            return gradient * 2

    leaf = x.clone().requires_grad_()
    y = Counting.apply(leaf)
    if x[0] > 0:
        torch.autograd.grad(y.sum(), leaf)
    return x * seen[0]


def branching_in_a_hook(x):
    def hook(gradient):
        return gradient if gradient[0] > 0 else -gradient

    leaf = x.clone().requires_grad_()
    y = leaf * 2
    y.register_hook(hook)
    return torch.autograd.grad(y.square().sum(), leaf)[0]


@pytest.mark.parametrize("func", [counted_by_a_hook, counted_by_a_backward, branching_in_a_hook])
@pytest.mark.parametrize("call", [lambda body: body(), as_on_a_gpu], ids=["cpu", "gpu"])
def test_it_rejoins(func, call, no_loop):
    call(lambda: check_map(func, torch.randn(24, 3, dtype=torch.float64)))
