"""Lengths, shapes and keys that differ between the examples. Nothing here may regroup."""

import collections
import heapq
import itertools
import types

import pytest
import torch
from devices import peak_bytes
from oracles import check_gradients, check_map, loop
from torch.testing import assert_close

from torchext import jvp, vmap

pytestmark = pytest.mark.usefixtures("no_loop", "each_way")


def halvings(x):
    steps = [x]
    while steps[-1].norm() > 0.05:
        steps.append(steps[-1] * 0.6)
    return steps


def stacked_history(x):
    return torch.stack(halvings(x)).sin().sum(0)


def discounted(x):
    later, values = 0.0, []
    for step in reversed(halvings(x)):
        later = step + 0.9 * later
        values.insert(0, later)
    return values[0] + values[-1] * len(values)


def paired(x):
    first, second = halvings(x), halvings(x * x)
    return sum(i * a * b for i, (a, b) in enumerate(zip(first, second), 1))


def filtered(x):
    kept = [a * 2 for a in x if a > 0] + [x[0]]
    rest = list(filter(lambda a: a < 0, x))
    return x * max(kept) + sum(rest, x[1]) * len(kept) + kept[0]


def searched(x):
    for step in halvings(x):
        if step.abs().max() < 0.3:
            break
    else:
        return x
    return step


def bounded_memory(x):
    recent, queue = [], collections.deque(maxlen=2)
    for a in [*x, *x.cos() - 0.8]:
        if a > 0:
            if len(recent) == 2:
                recent.pop(0)
            recent.append(a)
            queue.append(a * 2)
    return x * sum(recent) + (queue[0] if queue else 0)


def aliased(x):
    items = []
    same = {"items": items}
    if x[0] > 0:
        items.extend([x, x * 2])
    same["items"].append(-x)
    return items[0] * len(items)


def growing_cache(x):
    cache = x[None]
    while cache[-1].norm() > 0.05:
        cache = torch.cat([cache, cache.mean(0, keepdim=True) * 0.1])
    return cache.softmax(0)[-1] * cache.shape[0]


def masked(x):
    both = torch.cat([x, x.cos() - 0.7])
    chosen = both[both > 0]
    return x * chosen.square().sum() + both.nonzero().numel() + chosen.numel()


def distinct(x):
    return x * (x * 2).round().unique().sum()


def optional_keys(x):
    found = {"first": x}
    if x[0] > 0:
        found["positive"] = x[0]
    if x[1] > 0:
        del found["first"]
    extra = found.get("positive", 3.0) * ("first" in found) + len(found)
    return x * extra + sum(value.sum() for value in found.values())


class Slotted:
    __slots__ = ("scale",)


class Defaults:
    scale = 5.0


def optional_attributes(x):
    box, fallback, slotted = types.SimpleNamespace(), Defaults(), Slotted()
    slotted.scale = 1.0
    if x[0] > 0:
        box.scale = fallback.scale = slotted.scale = x[1]
    return x * getattr(box, "scale", 3) + hasattr(box, "scale") + fallback.scale * slotted.scale


def counted(x):
    counts = collections.Counter()
    groups = collections.defaultdict(list)
    for a in x:
        counts[bool(a > 0)] += 1
        groups["high" if a > 0.5 else "low"].append(a)
    return x * counts[True] + sum(groups["low"], x[0])


def ordered(x):
    by_size = sorted(x, key=abs)
    heap = []
    for a in x.tolist():
        heapq.heappush(heap, a)
    return by_size[0] * x + heapq.heappop(heap) * heap[0]


def generated(x):
    def shrinking(a):
        while a.abs() > 0.1:
            yield a
            if a > 0:
                yield -a
            a = a / 3

    total = x * 0
    for i, a in enumerate(itertools.starmap(torch.mul, [(x[0], 1)])):
        for j, b in enumerate(shrinking(a)):
            total = total + b * x * (i + j + 1)
    return total


CASES = [
    *(stacked_history, discounted, paired, filtered, searched, bounded_memory, aliased),
    *(growing_cache, masked, optional_keys, optional_attributes, counted, generated),
]


@pytest.mark.parametrize("func", CASES)
def test_it_is_the_loops(func):
    x = torch.randn(18, 3, dtype=torch.float64)
    check_map(func, x)
    check_gradients(func, x)
    assert_close(vmap(vmap(func))(x.view(3, 6, 3)), loop(func)(x).unflatten(0, (3, 6)))


def test_tangents_of_shapes_that_differ():
    def func(start, weight):
        return jvp(lambda w: (w[start:] * 1)[:1], (weight,), (weight * 10,))

    check_map(func, torch.arange(4), torch.arange(1.0, 5.0), in_dims=(0, None))


def test_sorting():
    check_map(ordered, torch.randn(18, 3, dtype=torch.float64))


def test_an_operator_that_loops(may_loop):
    check_map(distinct, torch.randn(18, 3, dtype=torch.float64))


def test_keys_in_another_order(may_loop):
    def func(x):
        found = {}
        if x > 0:
            found["a"] = 1.0
        found["b"], found["a"] = 2.0, 3.0
        return x * next(iter(found.values()))

    check_map(func, torch.randn(12))


def test_a_loop_keeps_only_a_few_iterations_alive():
    def func(tokens, length):
        state = torch.zeros(256)
        for i, token in enumerate(tokens):
            if i >= length:
                break
            state = (state + token).tanh()
        return state

    size = 100
    batch = torch.randn(size, size), torch.arange(size)
    check_map(func, *batch)
    # All the iterations would be as much as 50 states of the whole batch.
    assert peak_bytes(lambda: vmap(func)(*batch)) < 20 * size * 256 * 4
