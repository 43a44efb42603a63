"""Programs that a join or a rerun could spoil. They may regroup, but must equal a loop."""

import collections
import dataclasses
import heapq
import math
import types

import numpy as np
import pytest
import torch
from devices import only_on_the_cpu
from oracles import check_gradients, check_map, gradient, loop
from torch import nn
from torch.testing import assert_close

from torchext import cond, example_grads, grad, loop_fallback, vmap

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


def grown_under_zip(x):
    items = [1, 2] if x[0] > 0 else [1]
    if x[1] > 0:
        items.append(3)
    pairs = zip(items, range(9))
    items.append(10)
    return x + sum(a * b for a, b in pairs)


def set_under_reversed(x):
    items, total = [1, 2], 0
    if x[0] > 0:
        items.append(3)
    for item in reversed(items):
        items[0], total = 10, total + item
    return x + total


def set_under_items(x):
    table, total = {"a": 1, "b": 2}, 0
    if x[0] > 0:
        table["c"] = 3
    for _, value in table.items():
        table["b"], total = 10, total + value
    return x + total


def an_array_behind_a_tensor(x):
    array = np.zeros(1)
    if x[0] > 0:
        torch.from_numpy(array).add_(1)
    return x + array.item()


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
        *(tuples_that_share_their_halves, grown_under_zip, set_under_reversed, set_under_items),
        an_array_behind_a_tensor,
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


def by_default(logs, hit):
    logs["hits"].append(hit)


def by_setdefault(logs, hit):
    logs.setdefault("hits", []).append(hit)


def by_a_test(logs, hit):
    if "hits" not in logs:
        logs["hits"] = []
    logs["hits"].append(hit)


@pytest.mark.parametrize("kind", [list, collections.deque])
@pytest.mark.parametrize("add", [by_default, by_setdefault, by_a_test])
def test_a_log_that_the_first_example_starts(add, kind):
    def func(x):
        add(logs, int(x[0] < 9))
        return x * 2 if x[0] > 0 else x

    # The later calls start converted.
    for _ in range(3):
        logs = collections.defaultdict(kind)
        vmap(func)(rows())
        assert list(logs["hits"]) == [1] * 12


def test_each_example_logs_objects_of_its_own():
    log = []

    def func(x):
        log.append((torch.zeros(2), {1}, x[0].item()))
        return x

    vmap(func)(rows())
    log[0][0].add_(1), log[0][1].add(2)
    assert (log[1][0].tolist(), log[1][1]) == ([0, 0], {1})


def test_a_logged_closure():
    log = []

    def func(x):
        first = x[0].item()
        log.append(lambda: first)
        return x

    vmap(func)(rows())
    assert [(type(x()), x()) for x in log] == [(float, x) for x in rows()[:, 0].tolist()]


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


def by_cond(x):
    length = x.square().sum().sqrt()
    return cond(length == 0, lambda: x, lambda: x / length).sin().sum()


def picked(x):
    root = x.sqrt()
    return (root if x.min() > 0 else x).sum()


def until_it_is_zero(x):
    for _ in range(3):
        if (length := x.square().sum().sqrt()) < 1:
            break
        x = (x - x / length).relu()
    return x.sum()


def with_a_second_output(x):
    length = x.square().sum().sqrt()
    return (x if length == 0 else x / length).sum(), length


@pytest.mark.parametrize(
    "func", [normalized, by_cond, picked, until_it_is_zero, with_a_second_output]
)
@pytest.mark.parametrize("depth", [1, 2])
def test_a_singular_value_in_a_backward_pass_afterwards(func, depth):
    def gradients(mapping):
        x, scale = rows(), torch.ones(3, dtype=torch.float64, requires_grad=True)
        x[[1, 4]] = 0
        x = x.view(*(3, 4) if depth == 2 else (12,), 3).requires_grad_()
        mapped = mapping(lambda x: func(x * scale))
        result = (mapping(mapped) if depth == 2 else mapped)(x)
        return torch.autograd.grad(
            (result[0] if type(result) is tuple else result).sum(), (x, scale)
        )

    assert_close(gradients(vmap), gradients(loop))


def test_a_singular_value_under_grad_and_among_factors():
    x = rows()
    x[[1, 4]] = 0
    x = x.repeat(1, 32)
    weight = torch.randn(96, 96, dtype=torch.float64)

    def loss(weight, x):
        return normalized(weight @ x)

    each = loop(lambda x: gradient(lambda weight: loss(weight, x))(weight))(x)
    assert_close(grad(lambda w: vmap(loss, (None, 0))(w, x).sum())(weight), each.sum(0))
    norms = example_grads(loss, in_dims=(None, 0))(weight, x).norms()
    assert_close(norms, each.flatten(1).norm(dim=1))


def test_a_value_of_one_side_that_is_regular_does_not_regroup():
    with loop_fallback("error"):
        check_gradients(until_it_is_zero, rows().abs() + 9 * torch.arange(12)[:, None].remainder(2))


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


def test_an_example_alone_calls_a_kernel_that_starts_a_transform():
    @torch.library.custom_op("hazards::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        return vmap(lambda x: x * x.dim())(x)

    def func(x):
        return slope(x + x.cpu().numpy().sum()) + torch.ones(
            (), dtype=torch.promote_types(x.dtype, x.dtype)
        )

    assert_close(vmap(func)(rows()), torch.ones_like(rows()))


def test_the_two_halves_of_a_cut_in_an_empty_batch():
    rejoined = vmap(lambda x, i: torch.cat([x[:i], x[i:]]))
    assert rejoined(torch.zeros(0, 3), torch.zeros(0, dtype=torch.int64)).shape == (0, 3)


def an_array_is_written_after_a_branch(x):
    array = np.ones(3)
    chosen = torch.from_numpy(array) if x[0] > 0 else x
    array[0] = 7
    result = chosen * 1
    array[0] = 1
    return result


def an_array_is_written_after_a_loop(x):
    array = np.ones(3)
    shared, chosen = torch.from_numpy(array), x
    while x.norm() > 3:
        x, chosen = x / 2, shared
    array += 1
    return chosen + x


def an_array_is_written_after_cond(x):
    array = np.ones(3)
    chosen = cond(x[0] > 0, lambda: torch.from_numpy(array), lambda: x)
    array[0] = 7
    return chosen * 1


def an_array_is_made_after_the_join(x):
    shared = torch.ones(3, dtype=x.dtype)
    chosen = shared if x[0] > 0 else x
    np.asarray(shared.detach())[0] = 7
    return chosen * 1


@only_on_the_cpu("NumPy shares no other device's memory")
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    "func",
    [
        *(an_array_is_written_after_a_branch, an_array_is_written_after_a_loop),
        *(an_array_is_written_after_cond, an_array_is_made_after_the_join),
    ],
)
def test_a_write_through_numpy_reaches_a_joined_tensor(func, fuse):
    x = rows().double()
    assert_close(vmap(func, fuse=fuse)(x), loop(func)(x))


@only_on_the_cpu("NumPy shares no other device's memory")
def test_a_tensor_from_numpy_is_chosen_with_no_regrouping():
    def func(x):
        chosen = default if x[0] > 0 else x
        return chosen, chosen * x

    x, default = rows().double(), torch.from_numpy(np.ones(3))
    with loop_fallback("error"):
        assert_close(vmap(func)(x), loop(func)(x))


def scaled(row, _):
    return row * 2


def piece_by_piece(row, _):
    return sum(row[:3])


def in_a_branch(row, i):
    return row * 2 if i > 0 else torch.zeros_like(row)


def as_a_list(row, _):
    return torch.tensor(row[:2].tolist())


@only_on_the_cpu("NumPy shares no other device's memory")
@pytest.mark.parametrize("use", [scaled, piece_by_piece, in_a_branch, as_a_list, lambda x, _: x])
@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("is_undone", [False, True])
@pytest.mark.parametrize("order", "CF")
def test_a_write_through_numpy_reaches_an_indexed_row(use, is_merged, is_undone, order):
    def func(i):
        array = np.ones((4, 1000), order=order)
        row = torch.from_numpy(array)[i - 4]
        if is_merged and i == 2:
            row = row * 5
        array[1, 1] += 7
        result = use(row, i)
        array[1, 1] -= 7 * is_undone
        return result

    check_map(func, torch.arange(12) % 4)


@only_on_the_cpu("NumPy shares no other device's memory")
def test_a_table_from_numpy_is_indexed_with_no_regrouping():
    table = torch.from_numpy(np.array([[1, math.nan], [2, 3], [4, 5]]))

    def func(i):
        row = table[i]
        return row, sum(row * table[i - 1]), table[i // 2 : i // 2 + 2, i % 2] + 1

    with loop_fallback("error"):
        check_map(func, torch.arange(12) % 3)


# ---- Orders


def attributes_in_two_orders(x):
    state = types.SimpleNamespace()
    if x[0] > 0:
        state.a, state.b = x, -x
    else:
        state.b, state.a = -x, x
    return torch.stack(list(vars(state).values()))


def children_in_two_orders(x):
    module, first, second = nn.Module(), nn.ReLU(), nn.Tanh()
    if x[0] > 0:
        module.a, module.b = first, second
    else:
        module.b, module.a = second, first
    return next(module.children())(x)


def members_in_two_orders(x):
    members = set()
    if x[0] > 0:
        members.update([0, 8])
    else:
        members.update([8, 0])
    return x + members.pop()


def a_set_with_a_past(x):
    members = set(range(0, 24, 8))
    members.remove(0)
    if x[0] > 0:
        members.add(1)
    return x + next(iter(members))


def an_attribute_is_deleted_and_set(x):
    state = types.SimpleNamespace(a=1, b=2)
    if x[0] > 0:
        del state.a
        state.a = 1
    return x + next(iter(vars(state).values()))


def an_attribute_is_set_early(x):
    state = Plain()
    if x[0] > 0:
        state.a = 1
    state.b = 2
    state.a = 3
    return x + next(iter(vars(state).values()))


class Plain:
    pass


def as_text(x):
    state, table = types.SimpleNamespace(), {}
    if x[0] > 0:
        state.a, state.b = table["a"], table["b"] = 1, 2
    else:
        state.b, state.a = table["b"], table["a"] = 2, 1
    return x + repr(state).index("a=") + 100 * f"{[table]}".index("a")


def popped_and_put_back(x):
    members = {1, 2, 3}
    if x[0] > 0:
        members.add(members.pop())
    return x + members.pop()


def equal_keys(x):
    table = {}
    if x[0] > 0:
        table[1] = 0
    else:
        table[1.0] = 0
    return x + isinstance(next(iter(table)), int)


def two_layouts(x):
    grid = x.outer(x + 1)
    chosen = grid.t() if x[0] > 0 else grid
    return x + chosen.is_contiguous() + 10 * chosen.stride(0)


@pytest.mark.parametrize(
    "func",
    [
        *(attributes_in_two_orders, children_in_two_orders),
        *(an_attribute_is_deleted_and_set, an_attribute_is_set_early, as_text, equal_keys),
        *(popped_and_put_back, members_in_two_orders, a_set_with_a_past, two_layouts),
    ],
)
def test_an_order_is_each_examples_own(func):
    check_map(func, rows())


# ---- Identities


@pytest.mark.parametrize("take", [lambda items: len(list(items)), lambda items: next(items, 1)])
def test_a_loops_body_advances_its_own_generator(take):
    def items_of(x):
        if x < 0:
            yield x
        yield x * 10

    def func(x):
        items, total = items_of(x[0]), 0
        for item in items:
            total = total + item * (take(items) + 2)
        return total

    check_map(func, rows())


def test_a_chosen_parameter_is_itself():
    first, second = nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(3))

    def func(x):
        chosen = first if x[0] > 0 else second
        return x + (chosen is first)

    check_map(func, rows())


@only_on_the_cpu("NumPy shares no other device's memory")
def test_rows_from_numpy_are_swapped_many_times():
    table = torch.from_numpy(np.arange(12.0).reshape(4, 3))

    def func(i, swaps):
        a, b = table[i], table[i + 1]
        for swap in swaps:
            if swap:
                a, b = b, a
        return a - b

    check_map(func, torch.arange(12) % 3, torch.rand(12, 60) < 0.5)
