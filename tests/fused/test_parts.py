"""Where a function is not fused as a whole, each of its loops may be."""

import functools
import gc
import time
import weakref

import pytest
import torch
from fused_checks import halving, points, reasons_of
from oracles import loop, message_of
from torch import nn
from torch.testing import assert_close

from torchext import explain, vmap, while_loop
from torchext.control.fused import entry


def clocked(func):
    def timed(*args):
        time.perf_counter()
        return func(*args)

    return timed


def numbers_go_in_and_out(x):
    time.perf_counter()
    count, limit = 0, x[0].item() ** 2 + 0.1
    while x.norm() > limit:
        x, count = x / 2, count + 1
    return x * count


def returns_from_the_loop(x):
    time.perf_counter()
    for i in range(20):
        x = x * 0.7
        if x.max() < 0.3:
            return x * i
    return -x


def in_a_branch(x):
    log = []
    if x[0] > 0:
        log.append(halving(x))
    return sum(log, x)


class Settling(nn.Linear):
    def forward(self, x):
        state = {"x": x}
        self.last = None
        while x.norm() > 0.9:
            x = super().forward(x + state["x"] / 99).tanh() / 2
        return x


def a_module_of_the_example(x):
    weights = {"weight": x.outer(x).sin(), "bias": x / 9}
    return torch.func.functional_call(SETTLING, weights, x)


SETTLING = Settling(3, 3)


def by_closures(x):
    time.perf_counter()
    y, start = x * 1, torch.ones(3, dtype=x.dtype)

    def step(rate=x[0].sigmoid()):  # noqa: B008
        return (y + start * x).cos() * rate / 2

    for _ in range(30):
        y = step()
    return y


def explicit(x):
    time.perf_counter()
    return while_loop(lambda y: y.norm() > x[0].abs(), lambda y: (y / 2,), (x,))[0]


def a_result_is_written(x):
    time.perf_counter()
    y = x * 1
    while y.norm() > 1:
        y = y / 2
    y += 1
    return y


def inside_another_vmap(x):
    return vmap(lambda y: halving(y * x))(x.outer(x))


FUSED = [
    *(clocked(halving), numbers_go_in_and_out, returns_from_the_loop, in_a_branch, by_closures),
    *(a_module_of_the_example, explicit, a_result_is_written, inside_another_vmap),
]


@pytest.mark.parametrize("func", FUSED)
@pytest.mark.usefixtures("no_loop")
def test_its_loop_is_fused(func):
    for count in (9, 20):
        assert reasons_of(func, points(count)) == []


def test_one_loop_is_fused_and_another_is_not():
    def func(x):
        seen = [x]
        while seen[-1].norm() > 1:
            seen.append(halving(seen[-1]) + seen[-1] / 2)
        return sum(seen)

    report = explain(vmap(func, fuse=True))(x := points())
    assert_close(report.result, loop(func)(x))
    line = func.__code__.co_firstlineno + 2
    assert report.fused == {
        (
            __file__,
            line,
        ): f"it changes a list that is older than its loop or branch, at {__file__}:{line + 1}",
        (halving.__code__.co_filename, halving.__code__.co_firstlineno + 1): None,
    }


def test_a_solver_under_no_grad_and_a_step_with_a_derivative():
    def func(x):
        with torch.no_grad():
            z = torch.zeros_like(x)
            while ((new := (weight @ z + x).tanh()) - z).norm() > 1e-10:
                z = new
        return (weight @ z + x).tanh()

    x, weight = points(), (points(3) / 20).requires_grad_()
    assert reasons_of(func, x) == []
    got, want = (f(x).sum() for f in (vmap(func, fuse=True), loop(func)))
    assert_close(torch.autograd.grad(got, weight), torch.autograd.grad(want, weight))


def a_result_may_be_its_start(x):
    start = y = x * 1
    while y.norm() > 3:
        y = y / 2
    y += 1
    return start + y


def a_start_is_written(x):
    start = y = x * 1
    while y.norm() > 3:
        y = y / 2
    start.zero_()
    return y


def two_results_may_be_one(x):
    best = x * 1
    for _ in range(9):
        x = x.cos() * 2
        best = x if x.sum() > best.sum() else best
    x.zero_()
    return best


def identity_after_the_loop(x):
    y = x
    while y.norm() > 3:
        y = y / 2
    return y * (y is x)


@pytest.mark.filterwarnings("ignore:vmap")
@pytest.mark.parametrize(
    "func",
    [
        a_result_may_be_its_start,
        a_start_is_written,
        two_results_may_be_one,
        identity_after_the_loop,
    ],
)
def test_aliases_are_those_of_a_loop(func):
    x = points(20)
    assert_close(vmap(clocked(func), fuse=True)(x), loop(func)(x))


def test_a_gradient_through_what_came_before_the_loop():
    def func(x):
        x = x.detach().requires_grad_()
        y, total = x.sin(), torch.zeros_like(x)
        for _ in range(9):
            total = total + torch.autograd.grad((x * y).sum(), x, retain_graph=True)[0]
        return total

    assert "a gradient by a tensor from outside" in reasons_of(clocked(func), points())[-1]


def test_a_head_of_several_lines():
    def func(x):
        while (
            x.norm()  # The call that starts the loop is placed at the end of its head.
            > 0.1
        ):
            x = x / 2
        return x

    assert reasons_of(clocked(func), points()) == []


def test_a_result_that_the_examples_share_stays_shared():
    def func(x):
        t = torch.zeros(())
        for _ in range(10):
            x, t = x.cos(), t + 0.25
        return x, t

    report = explain(vmap(func, out_dims=(0, None), fuse=True))(x := points())
    assert_close(report.result, (loop(func)(x)[0], torch.tensor(2.5)))
    assert [*report.fused.values()] == [None]


def test_a_result_that_only_an_outer_vmap_maps():
    def inner(x, y):
        for _ in range(10):
            x, y = x.cos() * y, y.sin()
        return x, y

    def outer(y):
        return vmap(inner, (0, None), (0, None), fuse=True)(x, y)

    x, y = points(), points(4)
    assert_close(vmap(outer)(y)[1], loop(inner)(y, y)[1])


def test_another_index_compiles_nothing_and_another_shape_little():
    def func(series, grows):
        z, found = series[0], []
        for t in range(20):
            seen = series[: t + 1] if grows else series
            while (z - seen[t]).abs() > 1e-2:
                z = (z + seen[t]) / 2
            found.append(z)
            time.perf_counter()
        return torch.stack(found)

    x = torch.randn(9, 20, dtype=torch.float64)
    for grows, most in ((False, 1), (True, 4)):
        before = entry.kernel_count()
        reasons_of(functools.partial(func, grows=grows), x)
        assert 1 <= entry.kernel_count() - before <= most


def a_tensor_is_a_key(x):
    key = x * 1
    rates = {key: 0.5}
    for _ in range(10):
        x = x * rates.get(key, 1.0)
    return x


def a_column_is_copied(x):
    table = x.outer(x)
    column = table[:, 0]
    for _ in range(10):
        x, copy = x.cos(), column.contiguous()
    copy.zero_()
    return table + x


def an_expansion_is_left(x):
    for _ in range(10):
        x = x.cos()
        z = x[0].expand(3)
    z[0] = 5
    return z * 1


def grad_mode_is_left_off(x):
    weight = torch.ones((), dtype=x.dtype, requires_grad=True)
    with torch.enable_grad():
        for _ in range(10):
            torch.set_grad_enabled(False)
            x = x.cos()
        return x * (x * weight).requires_grad


@pytest.mark.filterwarnings("ignore:vmap")
@pytest.mark.parametrize(
    "func", [a_tensor_is_a_key, a_column_is_copied, an_expansion_is_left, grad_mode_is_left_off]
)
def test_what_a_kernel_cannot_hand_back(func):
    x = points()
    assert_close(vmap(func, fuse=True)(x), loop(func)(x))


@pytest.mark.parametrize("func", [halving, clocked(halving)])
def test_values_that_are_not_in_memory(func):
    x = points().requires_grad_()
    zeros = torch.autograd.grad(x.sgn().sum(), x)[0]
    negated = torch.tensor([3 + 8j]).conj().imag
    for batch in (zeros, negated):
        assert_close(vmap(func, fuse=True)(batch), loop(halving)(batch))


@pytest.mark.parametrize("func", [halving, clocked(halving)])
def test_no_tensor_waits_for_the_collector(func, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    tensors = [x := points(), vmap(func, fuse=True)(x)]
    references = [weakref.ref(each.untyped_storage()) for each in tensors]
    del x, tensors
    assert [reference() for reference in references] == [None, None]


def test_a_fused_vmap_inside_a_plain_one():
    x = points(12).view(3, 4, 3)
    report = explain(vmap(vmap(halving, fuse=True)))(x)
    assert_close(report.result, loop(loop(halving))(x))
    assert [*report.fused.values()] == [None]


def test_effects_happen_once_and_in_order():
    def func(x):
        log.append(halving(x)[0].item())
        return x * 1

    x, log = points(), []
    report = explain(vmap(func, fuse=True, chunk_size=4))(x)
    assert log == loop(halving)(x)[:, 0].tolist()
    assert [*report.fused.values()] == [None]


def test_an_error_is_the_loops():
    def func(x):
        i = 0
        while x[i] < 9:
            i += 1
        return x[i]

    x = points()
    assert message_of(vmap(clocked(func), fuse=True), x) == message_of(loop(func), x)
