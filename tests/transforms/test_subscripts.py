"""`tensor[i]` with a per-example integer."""

import numpy
import pytest
import torch
from devices import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check_gradients, check_map, loop
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import torchext
from torchext import functionalize, vmap

MASK = torch.tensor([[True, False, True]] * 3)
ITEMS = {
    "i": lambda i: i,
    "-i": lambda i: -1 - i.int(),
    "agreed": lambda i: i * 0 + 1,
    "2": lambda i: 2,
    "1:": lambda i: slice(1, None),
    "None": lambda i: None,
    "True": lambda i: True,
    "...": lambda i: ...,
    "list": lambda i: [2, 0],
    "array": lambda i: numpy.array([True, False, True]),
    "vector": lambda i: torch.stack([i, (i + 1) % 3]),
    "mask": lambda i: MASK,
}


def picked(scores, label):
    return -scores.log_softmax(0)[label]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.sampled_from(list(ITEMS)), max_size=4), st.integers(0, 4))
def test_any_subscript_is_the_loops(names, place):
    names.insert(place, "i")

    def func(x, i):
        index = tuple(ITEMS[name](i) for name in names)
        written = x.clone()
        written[index] = x[index] * 2
        return x[index], written

    x, i = torch.randn(4, 3, 3, 3, 3, dtype=torch.float64), torch.tensor([0, 2, 1, 0])
    with torchext.loop_fallback("error"):
        try:
            loop(func)(x, i)
        except IndexError:
            with pytest.raises(IndexError):
                vmap(func)(x, i)
        else:
            check_map(func, x, i)
            check_gradients(func, x, i)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("labels", [[0, 1, 2, 0], [1, 1, 1, 1]])
def test_a_trace_serves_other_indices(mode, labels):
    scores, other = torch.randn(4, 3), torch.tensor([2, 0, 0, 1])
    traced = make_fx(lambda s, i: vmap(picked)(s, i), tracing_mode=mode)
    assert_close(traced(scores, torch.tensor(labels))(scores, other), loop(picked)(scores, other))


def test_a_function_mode_sees_the_subscript(no_loop):
    class Seen(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **(kwargs or {}))

    def func(row, i):
        row = row.clone()
        with torch.device(DEVICE), Seen():
            row[i] = 1.0
            return row, row[2 - i]

    names = []
    check_map(func, torch.randn(3, 3), torch.arange(3))
    assert names[:1] == ["__setitem__"] and "__getitem__" in names


def test_every_route_to_the_subscript(no_loop):
    vmap(torch.neg)(torch.ones(1))

    class MadeLater(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    table = torch.randn(3, 2)
    for source in (table, nn.Parameter(table), table.as_subclass(MadeLater)):
        for pick in (source.__getitem__, lambda i, t=source: torch.Tensor.__getitem__(t, i)):
            assert_close(vmap(pick)(torch.tensor([2, 0])), table[[2, 0]])


def test_a_failed_subscript_leaves_nothing_behind():
    def func(x, i):
        for source, index in ((x[:0], i), (x, 0)):
            try:
                return source[index]
            except IndexError:
                continue

    with torchext.loop_fallback("allow"):
        check_map(func, torch.randn(4, 3), torch.tensor([1, 2, 1, 2]))


@pytest.mark.parametrize(
    "nest", [lambda f: vmap(functionalize(f)), lambda f: functionalize(vmap(f))]
)
def test_a_write_through_a_row_under_functionalize(nest, may_loop):
    def func(matrix, i):
        matrix = matrix.clone()
        row = matrix[i]
        row[0] = 5.0
        matrix += 1
        return matrix, row

    matrices, rows = torch.zeros(12, 3, 3), torch.arange(12) % 3
    assert_close(nest(func)(matrices, rows), loop(func)(matrices, rows))


def test_an_inner_vmap_writes_through_an_outer_examples_row(may_loop):
    def func(i, j):
        matrix = torch.zeros(3, 3)
        matrix[i][j] = 1.0
        return matrix

    def nested(vmap):
        return vmap(vmap(func, (None, 0)), (0, None))(torch.arange(3), torch.arange(2))

    assert_close(nested(vmap), nested(loop))


def swap(a, p):
    a[[0, p]] = a[[p, 0]]
    return a


@pytest.mark.parametrize(
    "use",
    [
        swap,
        lambda a, p: a[[p]],
        lambda a, p: a[[p, 0], [1, p]],
        lambda a, p: a[(0, p), :],
        lambda a, p: a[p, [p, 1]],
        lambda a, p: a[..., [-p, p]][p : p + 1],
        lambda a, p: a[[[0, p], [p, 1]], 1],
        lambda a, p: a[[p > 0, p == 0, False, False]],
    ],
)
def test_a_list_with_a_number_that_differs(use, no_loop):
    check_map(lambda a: use(a.clone(), a[:, 0].abs().argmax().item()), torch.randn(32, 4, 4))
