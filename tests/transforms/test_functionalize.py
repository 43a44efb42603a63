import copy

import pytest
import torch
from devices import without_device
from expecttest import assert_expected_inline
from oracles import check_map, gradient, message_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from torchext import functionalize, grad, jvp, vmap


def scratch_work(x):
    total = torch.zeros(2, 3)
    total += x
    row = total[0]
    row.mul_(x[1].clone().sin_())
    total += torch.ones(3, out=torch.empty(3))
    return total.t()[1:], row


CHANGES = {
    "none": scratch_work,
    "data": lambda x: x.add_(1) * 2,
    "through a view": lambda x: x[1].zero_() + x.sum(),
    "transposed": lambda x: x.t_().mul(2),
    "transposed and data": lambda x: x.t_()[0].add_(1).clone(),
    "unsqueezed": lambda x: x.unsqueeze_(0) + 1,
    "grown": lambda x: x.resize_(3, 3).fill_(1) + 1,
    "shrunk": lambda x: x.resize_(2) + 1,
}


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
@pytest.mark.parametrize("func", CHANGES.values(), ids=CHANGES)
def test_results_and_inputs_are_the_functions(func, remove):
    ours = torch.randn(2, 3)
    theirs = ours.clone()
    assert_close(functionalize(func, remove=remove)(ours), func(theirs))
    assert_close(ours, theirs, check_stride=True)


def operators_of(func, *args):
    return [node.target for node in make_fx(func)(*args).graph.nodes if node.op == "call_function"]


def test_a_trace_writes_only_at_the_end():
    def func(x):
        x.mul_(2)
        return scratch_work(x)

    ops = operators_of(functionalize(func), torch.randn(2, 3))
    assert [op for op in ops if op._schema.is_mutable] == [torch.ops.aten.copy_.default] == ops[-1:]
    assert any(op.is_view for op in ops)
    ops = operators_of(functionalize(func, remove="mutations_and_views"), torch.randn(2, 3))
    assert not any(op.is_view for op in ops)


def test_with_the_other_transforms(no_loop):
    def loss(x):
        return scratch_work(x)[0].square().sum()

    x, batch = torch.randn(2, 3), torch.randn(4, 2, 3)
    for remove in ("mutations", "mutations_and_views"):
        check_map(functionalize(scratch_work, remove=remove), batch)
    check_map(functionalize(CHANGES["through a view"]), batch)
    assert_close(functionalize(vmap(scratch_work))(batch), vmap(scratch_work)(batch))
    for got in (
        grad(functionalize(loss))(x),
        functionalize(grad(loss))(x),
        gradient(functionalize(loss))(x),
    ):
        assert_close(got, gradient(loss)(x))
    assert_close(jvp(functionalize(loss), (x,), (x,))[1], (gradient(loss)(x) * x).sum())
    ops = operators_of(functionalize(vmap(grad(loss))), batch)
    assert not any(op._schema.is_mutable for op in ops)


def test_aliased_arguments():
    def func(a, b):
        a.add_(1)
        return b * 1

    x = torch.zeros(4)
    assert_close(functionalize(func)(x, x), torch.ones(4))
    assert_close(functionalize(func)(x[:2], x[2:]), torch.ones(2))
    assert "shares memory with another argument" in message_of(functionalize(func), x, x[1:])
    assert x.tolist() == [2, 2, 1, 1]


def test_a_captured_tensor_is_still_written():
    counter = torch.zeros(2)
    functionalize(lambda x: counter.add_(x.mul_(2)))(torch.ones(2))
    assert counter.tolist() == [2, 2]


def test_values_can_be_read():
    def func(x):
        view = x[:1]
        x.add_(1)
        return view.tolist(), view.item(), without_device(repr(view))

    assert functionalize(func)(torch.zeros(2)) == ([1.0], 1.0, "tensor([1.])")


def test_a_bad_choice_lists_the_good_ones():
    assert '"mutations", "mutations_and_views"' in message_of(functionalize, abs, remove="views")


def test_writes_to_a_storage_are_refused():
    assert "Use clone()" in message_of(functionalize(lambda x: copy.deepcopy(x * 2)), torch.ones(3))


def test_replacing_an_arguments_contents_is_refused():
    def swap(x):
        torch.utils.swap_tensors(x, outside)

    def assign(x):
        x.data = x * 2

    outside = torch.zeros(2)
    assert_expected_inline(
        message_of(functionalize(swap), torch.ones(2)),
        """RuntimeError: functionalize: an argument was swapped for another tensor, which cannot be repeated on the caller's. Use copy_().""",
    )
    assert_expected_inline(
        message_of(functionalize(assign), torch.ones(2)),
        """RuntimeError: functionalize: `.data =` on an argument cannot be repeated on the caller's tensor. Use copy_().""",
    )


def test_a_product_that_folds_its_rows_inside_another_transform():
    x, w = torch.randn(2, 3, 4), torch.randn(4, 4)

    def func(x):
        return (x @ w).sin().sum()

    assert_close(grad(functionalize(func))(x), gradient(func)(x))
    assert_close(vmap(functionalize(func))(x[None])[0], func(x))
