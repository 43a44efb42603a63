"""Tensors made inside a mapped function gain their batch dimension at the first write."""

import pytest
import torch
from expecttest import assert_expected_inline
from oracles import check_gradients, check_map, loop, message_of
from torch import nn
from torch.testing import assert_close

from torchext import functional_call, stack_module_state, vmap

pytestmark = pytest.mark.usefixtures("no_loop")

WEIGHT = torch.linspace(1, 2, 6).view(2, 3)


def assignment(x):
    r = torch.eye(3)
    r[0, 1], r[2] = x[0].sin(), x
    return r


def accumulation(x):
    total = torch.zeros(3)
    for i in range(3):
        total += x * i
    return total


def views_made_before(x):
    base = torch.zeros(2, 3)
    row, middle, flat = base[0], base[:, 1], base.view(-1)[2:]
    row.copy_(x)
    return base, middle.clone(), flat * 2


def a_chain_of_views(x):
    base = torch.ones(3, 2).t()
    base.t()[:, 1].unsqueeze(0).mul_(x)
    return base, base.t().view(-1)


def from_a_captured_tensor(x):
    copy = WEIGHT * 2
    copy[1] -= x
    return copy


def from_python_data(x):
    t = torch.tensor([[1.0, 2.0, 3.0]] * 2)
    return t.t_().index_add_(1, torch.tensor([1]), x[:, None])


def seen_through_detach_and_data(x):
    base = torch.zeros(3)
    detached, data = base.detach(), base.data
    base += x
    return base + detached + data


def written_by_index(x):
    return torch.zeros(4).index_put_((x.argmax()[None],), x[:1]).scatter_add_(0, x.argsort(), x)


def masked(x):
    r = torch.ones(3)
    r[x > 0] = x[0]
    return r.masked_fill_(x < -1, 5)


FUNCTIONS = [
    assignment,
    accumulation,
    views_made_before,
    a_chain_of_views,
    from_a_captured_tensor,
    from_python_data,
    seen_through_detach_and_data,
    written_by_index,
    masked,
]


@pytest.mark.parametrize("func", FUNCTIONS)
def test_values_and_gradients(func):
    check_map(func, torch.randn(4, 3))
    check_gradients(func, torch.randn(4, 3))


@pytest.mark.parametrize("func", FUNCTIONS)
def test_nested(func):
    a, b = torch.randn(2, 3), torch.randn(4, 3)
    for mix in (lambda x, y: x + y, lambda x, y: x, lambda x, y: y):

        def pairs(vmap, mix=mix):
            return vmap(lambda x: vmap(lambda y: func(mix(x, y)))(b))(a)

        assert_close(pairs(vmap), pairs(loop))


def test_views_that_come_in_a_list_follow_too():
    def func(x):
        base = torch.zeros(2, 3)
        columns, (left, right) = base.unbind(1), base.split([1, 2], 1)
        base[0] = x
        return *columns, left, right

    check_map(func, torch.randn(4, 3))


def test_out():
    def func(x):
        grown, values, places = torch.empty(0), torch.empty(()), torch.empty((), dtype=torch.long)
        torch.mul(x, 2, out=grown)
        torch.max(x, 0, out=(values, places))
        return (
            grown,
            values,
            places,
            torch.matmul(WEIGHT, x, out=torch.empty(2)),
            torch.cat([x, x], out=torch.empty(6)),
        )

    check_map(func, torch.randn(4, 3))


def test_history_before_the_write_survives_it():
    def func(x, w):
        copy = w * 2
        with torch.no_grad():
            copy[0] = x[0]
        return copy.sin()

    check_gradients(func, torch.randn(4, 3), torch.randn(3), in_dims=(0, None))


def test_a_shared_tensor_cannot_take_per_example_values():
    outside = torch.zeros(3)
    assert_expected_inline(
        message_of(vmap(outside.add_), torch.ones(2, 3)),
        """RuntimeError: vmap: aten::add_.Tensor would write per-example values into `self`, a tensor from outside the mapped function that all examples share. Create it inside the function, pass it as a mapped argument (for BatchNorm statistics: stack the buffers), or use the out-of-place operator.""",
    )
    assert "from outside" in message_of(vmap(lambda x: outside[1:].copy_(x[1:])), torch.ones(2, 3))
    assert not outside.any()
    # Made inside the outer function, but shared by the inner one's examples.
    assert "from outside" in message_of(
        vmap(lambda x: vmap(torch.zeros(3).add_)(x)), torch.ones(2, 4, 3)
    )


def test_batch_norm_statistics_must_be_stacked():
    members = [nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)) for _ in range(3)]
    x = torch.randn(4, 2, 5)
    params, buffers = stack_module_state(members)
    assert "stack the buffers" in message_of(
        vmap(lambda p: functional_call(members[0], p, (x,))), params
    )
    got = vmap(lambda *state: functional_call(members[0], state, (x,)))(params, buffers)
    members[0][1].num_batches_tracked.zero_()
    assert_close(got, torch.stack([member(x) for member in members]))
    assert_close(buffers, stack_module_state(members)[1])
