"""Programs that a join or a rerun could spoil. They may regroup, but must equal a loop."""

import collections
import dataclasses
import heapq
import math
import types

import numpy as np
import pytest
import torch
from oracles import check_gradients, check_map, gradient, loop
from torch import nn
from torch.testing import assert_close

from torchext import grad, loop_fallback, vmap

pytestmark = pytest.mark.usefixtures("may_loop")


def rows():
    values = [[1, -2, 3], [-1, 2, 0.5], [2, 1, 4], [-3, -1, -2], [0.5, 0.25, -1], [4, -4, 1]]
    return torch.tensor(values * 2, dtype=torch.float64)


def popped_in_its_loop(x):
    items, total = [1, 2, 3, 4], 0
    for item in items:
        total += item
        if x[0] > 0 and item == 1:
            items.pop(0)
    return x + total


def grown_under_enumerate(x):
    items, total = [1, 2], 0
    for i, item in enumerate(items):
        total += item
        if i == 0 and x[0] > 0:
            items.append(10)
    return x + total


def grown_under_an_iterator(x):
    items = [1]
    rest = iter(items)
    if x[0] > 0:
        items.append(10)
    return x + sum(rest)


def viewed_before_a_key(x):
    table = {"a": 1}
    values = table.values()
    if x[0] > 0:
        table["b"] = 2
    return x + len(values)


def keys_as_a_set(x):
    table = {"a": 1}
    if x[0] > 0:
        table["b"] = 2
    return x + (table.keys() == {"a"})


def lists_in_a_heap(x):
    payloads, heap = [[], [], []], []
    for i in range(3):
        heapq.heappush(heap, (x[i].item(), i, payloads[i]))
    heapq.heappop(heap)[2].append(1)
    return x + len(payloads[0])


def a_ragged_list_in_a_deque(x):
    inner, queue = [1], collections.deque()
    if x[0] > 0:
        inner.append(2)
    queue.extend([inner])
    queue[0].append(3)
    return x + len(inner)


def equal_members_of_two_types(x):
    members = set()
    if x[0] > 0:
        members.add(1)
    else:
        members.add(1.0)
    return x + isinstance(members.pop(), int)


def tuples_that_share_their_halves(x):
    tree = ()
    for _ in range(40):
        tree = tree, tree
    if x[0] > 0:
        x = x + len(collections.deque([tree]))
    return x


@pytest.mark.parametrize(
    "func",
    [
        *(popped_in_its_loop, grown_under_enumerate, grown_under_an_iterator, viewed_before_a_key),
        *(keys_as_a_set, lists_in_a_heap, a_ragged_list_in_a_deque, equal_members_of_two_types),
        tuples_that_share_their_halves,
    ],
)
def test_containers(func):
    check_map(func, rows())


def test_a_seed_for_each_example():
    def draw(x):
        np.random.seed(int(x[0].abs()))
        return x + np.random.rand()

    assert_close(vmap(draw, randomness="same")(rows()), loop(draw)(rows()))


def test_a_write_to_a_tensor_that_only_some_examples_have():
    def optional(x):
        y = x * 2 if x[0] > 0 else None
        if y is not None:
            y += 1
        return x if y is None else y

    check_gradients(optional, rows())
    check_gradients(lambda x: (x[x > 0] * 2 - 1).relu_().sum(), rows())


# ---- What the first run leaves


@pytest.mark.parametrize("is_early", [True, False])
def test_a_lazy_module_keeps_its_first_weights(is_early):
    layer = nn.LazyLinear(2, dtype=torch.float64)

    def func(x):
        if is_early:
            layer(x)
        return layer(x * 2 if x[0] > 0 else x)

    result = vmap(func, randomness="same")(rows())
    assert layer.weight.abs().min() > 0
    assert_close(result, loop(func)(rows()))


def test_an_initialization_stands_beside_a_count_that_is_made_once():
    state = types.SimpleNamespace(is_ready=False, scale=torch.zeros(()), calls=torch.zeros(()))

    def func(x):
        if not state.is_ready:
            state.scale.fill_(2)
            state.is_ready = True
        state.calls += 1
        return x * state.scale if x[0] > 0 else x

    assert_close(vmap(func)(rows()), torch.where(rows()[:, :1] > 0, rows() * 2, rows()))
    assert state.calls == 1


# ---- Logs and totals


def test_a_counter_fits_the_log_beside_it():
    hits, total = [], 0

    def func(x):
        nonlocal total
        total += 1
        if x[0] > 0:
            hits.append(1)
        return x

    vmap(func)(rows())
    assert (len(hits), total) == (8, 12)


def test_a_log_that_some_examples_clear():
    log = []

    def func(x):
        log.append(x[0].item())
        if x[0] < 0:
            log.clear()
        return x

    vmap(func)(rows())
    assert log == [0.5, 4]


def test_a_logged_object_with_slots():
    entry, log = dataclasses.make_dataclass("Entry", ["value"], slots=True), []

    def func(x):
        log.append(entry(x[0].item()))
        return x

    vmap(func)(rows())
    assert [(type(x.value), x.value) for x in log] == [(float, x) for x in rows()[:, 0].tolist()]


def test_a_total_that_is_infinite():
    state = types.SimpleNamespace(total=math.inf)

    def func(x):
        state.total += x[0].item()
        return x

    vmap(func)(rows())
    assert state.total == math.inf


# ---- Gradients for examples that skip a branch


def normalized(x):
    length = x.square().sum().sqrt()
    return (x if length == 0 else x / length).sin().sum()


def by_backward(func):
    def slope(x):
        func(x := x.detach().requires_grad_()).backward()
        return x.grad

    return slope


@pytest.mark.parametrize("derivative", [grad, gradient, by_backward])
def test_a_singular_value_that_only_one_side_uses(derivative):
    x = rows()
    x[[1, 4]] = 0
    assert_close(vmap(derivative(normalized))(x), loop(gradient(normalized))(x))


def test_an_example_of_nan_does_not_regroup_the_rest():
    x = rows()
    x[3, 0] = math.nan
    with loop_fallback("error"):
        got = vmap(grad(normalized))(x)
    assert_close(got, loop(gradient(normalized))(x), equal_nan=True)


@pytest.mark.parametrize("hook", [None, lambda g: g + 1])
def test_backward_for_the_examples_with_a_finite_loss(hook):
    def gradient_by(mapping):
        weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
        if hook:
            weight.register_hook(hook)

        def func(x):
            if (loss := (weight * x)[0].sqrt()).isfinite():
                loss.backward()
            return x

        for _ in range(3):
            mapping(func)(rows())
        return weight.grad

    assert_close(gradient_by(vmap), gradient_by(loop))
