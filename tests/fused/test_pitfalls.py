"""Where one recording for all examples could differ from a loop."""

import concurrent.futures
import functools
import math

import numpy
import pytest
import torch
from fused_checks import halving, points, reasons_of
from oracles import loop, message_of
from torch.testing import assert_close

from torchext import vmap
from torchext.control.fused import entry


def first_small(x):
    while True:
        ones, x = torch.ones(3, dtype=x.dtype), x / 2
        if x.norm() < 1:
            return ones


def a_constant_leaves_its_loop(x):
    total = first_small(x)
    for _ in range(4):
        total += total * 2
    return total


def narrow_integers(x):
    n, count = (x[0].abs() * 100).int(), 0
    while n > 0:
        n, count = (n >> 1) - count % 2, count + 1
    return n + (torch.tensor(count) << 2)


def writes_by_operators(x):
    totals, y = torch.zeros(3, dtype=x.dtype), x.abs() + 2
    while y.min() < 100:
        y **= 2
        totals.index_add_(0, x.argmax()[None], y[:1].log(), alpha=2)
    return totals.index_copy(0, x.argmin()[None], x[:1])


@pytest.mark.parametrize("func", [a_constant_leaves_its_loop, narrow_integers, writes_by_operators])
def test_it_is_fused(func):
    assert reasons_of(func, points()) == []


def a_gradient_of_a_write_in_a_branch(x):
    y = x.detach().requires_grad_()
    loss = y.square().sum()
    if x[0] > 0:
        loss += y.sum()
    return torch.autograd.grad(loss, y)[0]


def a_gradient_of_a_write_at_an_index(x):
    for _ in range(2):
        y, scratch = x.detach().requires_grad_(), torch.zeros_like(x)
        scratch[x.argmax()] = y.square().sum()
        x = x - torch.autograd.grad(scratch.sum() + y.sum(), y)[0] / 9
    return x


def a_view_or_a_copy(x):
    table = x.outer(x + 1).T
    table = (table * 2 if x[0] > 0 else table * 3).clone()
    table.flatten()[0] = 100
    return table


def an_integer_meets_a_float(x):
    least = math.inf
    for k in range(3):
        least = min(least, 2**60 + int(x[0].abs() * 50) + k)
    return torch.tensor(int(least) % 1000)


def a_number_or_a_tensor(x):
    return x * min(1, x.norm())


def a_caught_error_beside_the_kernel(x):
    try:
        x = torch.linalg.cholesky(x.diag()).diagonal()
    except RuntimeError:
        x = -x
    return x if x[0] > 0 else x * 2


@pytest.mark.parametrize(
    ("func", "words"),
    [
        (a_gradient_of_a_write_in_a_branch, "a derivative is needed through a write"),
        (a_gradient_of_a_write_at_an_index, "a derivative is needed through a write"),
        (a_view_or_a_copy, "may depend on the strides"),
        (an_integer_meets_a_float, "a number whose type differs"),
        (a_number_or_a_tensor, "or a Python number, depending on the path"),
        (a_caught_error_beside_the_kernel, "it has a `try`"),
    ],
)
def test_it_is_right_unfused(func, words):
    assert any(words in reason for reason in reasons_of(func, points()))


def test_a_gradient_reaches_a_captured_tensor_through_a_write():
    def func(x):
        y = torch.zeros_like(x)
        for i in range(3):
            y[i] = x[i] * scale
        return y

    x, scale = points(), torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    assert_close(torch.autograd.grad(vmap(func, fuse=True)(x).sum(), scale)[0], x.sum())


def test_what_is_outside_changes_as_without_fusing():
    def asks_for_a_gradient(x):
        if x[0] > 100:
            captured.requires_grad_()
        return x * 1

    def writes_an_array(x):
        torch.as_tensor(array, device="cpu").add_(1)
        return halving(x)

    captured, array = torch.ones(3), numpy.zeros(1)
    vmap(asks_for_a_gradient, fuse=True)(points())
    vmap(writes_an_array, fuse=True)(points(1))
    assert not captured.requires_grad and array.tolist() == [1]


def test_an_arguments_strides_decide_what_is_a_view():
    def func(table):
        table = table.clone()
        flat = table.reshape(-1)
        for i in range(2):
            flat[i] = 0
        return table

    x = torch.randn(4, 3, 3)
    assert reasons_of(func, x) == []
    assert_close(vmap(func, fuse=True)(x.mT), x.mT)


def test_the_default_dtype_is_read_at_each_call(request):
    def func(n):
        while n > 100:
            n = n // 2
        return n / 3

    request.addfinalizer(functools.partial(torch.set_default_dtype, torch.get_default_dtype()))
    for dtype in (torch.float32, torch.float64):
        torch.set_default_dtype(dtype)
        assert reasons_of(func, torch.tensor([1000, 7])) == []


def test_long_sums_in_single_precision():
    def func(x):
        x = x if x[0] > 0 else -x
        return torch.stack([x.sum(), x.cumsum(0)[-1], x.dot(x), x.view(100, -1).mean()])

    x = torch.full((2, 16_000), 0.1)
    assert_close(vmap(func, fuse=True)(x), loop(func)(x.double()).float())


def test_first_calls_on_several_threads():
    x = points()
    expected = [loop(halving)(x)] * 4 + [x] * 4
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            entry._plans.clear()
            copies = [x.clone() for _ in range(4)]
            assert_close([*pool.map(vmap(halving, fuse=True), copies), *copies], expected)


def test_an_error_stops_a_later_example_that_never_ends():
    def func(x):
        for _ in range(100_000):
            x = x.sin() if x > 0 else x
        assert x <= 0, "positive"
        while x < 0:
            x = x * 1
        return x

    torch.set_num_threads(2)
    x = torch.tensor([1.0, -1])
    assert message_of(vmap(func, fuse=True), x).startswith("AssertionError: positive")


def test_a_failed_draw_is_not_tried_again():
    def func(x):
        for _ in range(2):
            assert torch.rand(()) < 0.9
            x = x + math.sqrt(torch.rand(()) - 0.1)
        return x

    def fails():
        try:
            mapped(torch.zeros(2))
        except (AssertionError, ValueError):
            return True
        return False

    mapped = vmap(func, randomness="different", fuse=True)
    # Four standard errors.
    assert abs(sum(fails() for _ in range(400)) / 400 - (1 - 0.9**8)) < 0.1
