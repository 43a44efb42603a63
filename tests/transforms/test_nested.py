"""Mapping over nested tensors."""

import pytest
import torch
from devices import not_simulated
from expecttest import assert_expected_inline
from oracles import gradient, loop, message_of
from torch.testing import assert_close

from torchext import clipped_grad, functionalize, grad, jvp, vmap

pytestmark = [
    not_simulated("nested tensors"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
    pytest.mark.usefixtures("may_loop"),
]


@pytest.fixture
def rows():
    return [torch.randn(size, 3, requires_grad=True) for size in (2, 5, 1)]


@pytest.fixture(params=[torch.strided, torch.jagged], ids=str)
def nested(request, rows):
    return torch.nested.as_nested_tensor(rows, layout=request.param)


def test_results_are_nested_and_differentiable(rows, nested):
    def func(row, weight):
        return (row @ weight).sin(), row.sum()

    weights = torch.randn(3, 4, 3)
    products, sums = vmap(func, (0, 2))(nested, weights)
    want = [func(*pair) for pair in zip(rows, weights.unbind(2))]
    assert products.layout is nested.layout
    assert_close(list(zip(products.unbind(), sums.unbind())), want)
    totals = sum(x.sum() for x in products.unbind()), sum(x.sum() for x, _ in want)
    assert_close(*(torch.autograd.grad(total, rows) for total in totals))


def test_per_example_gradients(rows, nested):
    def loss(weight, row):
        return (row @ weight).sin().sum()

    weight = torch.randn(3)
    want = [gradient(loss)(weight, row) for row in rows]
    assert_close(list(vmap(grad(loss), (None, 0))(weight, nested).unbind()), want)
    clipped = sum(x / x.norm().clamp(min=1) for x in want)
    got = clipped_grad(loss, 1.0, in_dims=(None, 0))(weight, nested.detach())
    assert_close(got, clipped)


def test_writes_and_shared_results(rows, nested):
    nested = nested.detach().clone()
    assert vmap(lambda row: row.mul_(2).shape[1], out_dims=None)(nested) == 3
    assert_close(list(nested.unbind()), [2 * row for row in rows])


@pytest.mark.parametrize("randomness, count", [("same", 1), ("different", 3)])
def test_randomness(nested, randomness, count):
    drawn = vmap(lambda row: torch.rand(()), randomness=randomness)(nested)
    assert len({x.item() for x in drawn.unbind()}) == count


def test_what_is_refused(rows):
    nested = torch.nested.nested_tensor(rows)
    messages = [
        message_of(vmap(lambda row: row, 1), nested),
        message_of(vmap(lambda row: row, out_dims=1), nested),
        message_of(vmap(lambda row, other: row), nested, torch.ones(2)),
        message_of(vmap(lambda row: row.squeeze()), nested),
        message_of(grad(lambda x: vmap(lambda row: row * x)(nested)), torch.ones(3)),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: vmap: cannot map dimension 1 of row, which is a nested tensor. Use 0 in in_dims, or pad it with to_padded_tensor.
ValueError: vmap: out_dims is 1 for output, but a nested tensor is mapped, so the results are nested. Use 0 or None.
ValueError: vmap: the mapped dimensions differ in size:
  3 in row (dimension 0 of a nested tensor)
  2 in other (dimension 0 of [2])
Make them equal, or put None in in_dims for what all examples share.
ValueError: vmap: output does not have as many dimensions in every example, so it cannot be a nested tensor. Reshape it.
RuntimeError: vmap: output would be a nested tensor, which the enclosing transform cannot hold. Loop over the argument's unbind(), or pad it with to_padded_tensor.""",
    )


def test_a_derivative_through_one_is_refused(nested):
    nested, weight = nested.detach(), torch.ones(3)

    def made(x):
        return torch.nested.as_nested_tensor([x, x[1:]], layout=nested.layout).values().sum()

    for func in (lambda x: (nested * x.sum()).values().sum(), made):
        assert "nested tensor cannot be" in message_of(grad(func), weight)
        assert "nested tensor cannot be" in message_of(jvp, func, (weight,), (weight,))


def test_one_that_is_made_inside(nested):
    def padded(x):
        return torch.nested.as_nested_tensor([x, x[1:]], layout=nested.layout).to_padded_tensor(0)

    def with_autograd(x):
        leaf = torch.ones(3, 2, requires_grad=True)
        padded(leaf).sin().sum().backward()
        return leaf.grad * x

    x = torch.randn(3, 2)
    assert_close(functionalize(padded)(x), padded(x))
    assert_close(vmap(with_autograd)(x), loop(with_autograd)(x))
