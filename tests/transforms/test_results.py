"""Results own their memory."""

import pytest
import torch
from oracles import gradient, loop, parameters_of
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import torchext
from torchext import functional_call, grad, grad_and_value, jacfwd, jacrev, jvp, vjp, vmap

CAPTURED = torch.arange(3.0)


def check_own_memory(results, *others):
    """A write to each result changes all of it as asked, and nothing else."""
    leaves, others = pytree.tree_leaves(results), [*others, CAPTURED]
    expected = [x + 1 for x in leaves] + [x.clone() for x in others]
    for leaf in leaves:
        leaf.add_(1)
    assert_close([*leaves, *others], expected)


def aliases(x, y):
    total = x + y
    return total, total, total[1:], total.expand(2, 3), total.unfold(0, 2, 1), x, y[:2], CAPTURED


def with_aux(x, y):
    value = (x + y).sum()
    return value, (value, *aliases(x, y))


CALLS = {
    "grad": lambda x, y: grad(with_aux, (0, 1), has_aux=True)(x, y),
    "grad_and_value": lambda x, y: grad_and_value(with_aux, (0, 1), has_aux=True)(x, y),
    "the value is the input": lambda x, y: grad_and_value(lambda x: x[0])(x),
    "vjp": lambda x, y: vjp(with_aux, x, y, has_aux=True)[::2],
    "pullback": lambda x, y: vjp(torch.add, x, x)[1](y),
    "jvp": lambda x, y: jvp(lambda *a: (aliases(*a),) * 2, (x, y), (y, x), has_aux=True),
    "jacrev": lambda x, y: jacrev(lambda *a: (aliases(*a),) * 2, (0, 1), has_aux=True)(x, y),
    "jacrev of a number": lambda x, y: jacrev(with_aux, (0, 1), has_aux=True)(x, y),
    "jacfwd": lambda x, y: jacfwd(lambda *a: (aliases(*a),) * 2, (0, 1), has_aux=True)(x, y),
    "hessian": lambda x, y: torchext.hessian(lambda x, y: (x + y).square().sum(), (0, 1))(x, y),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_of_derivatives(name, each_way):
    x, y = torch.randn(3), torch.randn(3)
    check_own_memory(CALLS[name](x, y), x, y)


@pytest.mark.parametrize("name", CALLS)
def test_results_inside_vmap(name):
    def written(x, y):
        results = pytree.tree_leaves(CALLS[name](x, y))
        return [result.add_(1) for result in results]

    x, y = torch.randn(2, 3), torch.randn(2, 3)
    assert_close(vmap(written)(x, y), loop(written)(x, y))


def test_the_two_biases_of_an_lstm(each_way):
    lstm, xs = nn.LSTM(3, 4), torch.randn(5, 2, 3)

    def loss(params, x):
        return functional_call(lstm, params, (x,))[0].square().sum()

    grads = vmap(grad(loss), (None, 0))(parameters_of(lstm), xs)
    assert_close(grads, loop(gradient(loss), (None, 0))(parameters_of(lstm), xs))
    check_own_memory(grads)


def test_a_write_to_aux_changes_no_later_gradient():
    _, pull_back, aux = vjp(lambda x: ((y := x.exp()).sum(), y), torch.zeros(3), has_aux=True)
    aux.add_(1)
    assert_close(pull_back(torch.ones(()))[0], torch.ones(3))


def test_a_backward_that_returns_what_it_keeps():
    class Precomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.gradient = x.cos()
            return x.sin().sum()

        @staticmethod
        def backward(ctx, _):
            return ctx.gradient

    pull_back = vjp(Precomputed.apply, torch.zeros(3))[1]
    pull_back(torch.ones(()))[0].add_(1)
    assert_close(pull_back(torch.ones(()))[0], torch.ones(3))


@pytest.mark.parametrize("size, chunk_size", [(1, None), (4, None), (4, 2)])
def test_outputs_of_vmap(size, chunk_size):
    x, y = torch.randn(size, 3), torch.randn(size, 3)
    check_own_memory(vmap(aliases, chunk_size=chunk_size)(x, y), x, y)


def test_an_output_of_vmap_that_is_a_lazy_input():
    x = torch.randn(2, 3)
    check_own_memory(vmap(lambda row: row[1:])(torchext.lazy(lambda: x, source="x")), x)


def test_an_output_that_is_not_mapped_is_the_callers_own():
    assert vmap(lambda x: (x, CAPTURED), out_dims=(0, None))(torch.ones(2))[1] is CAPTURED
