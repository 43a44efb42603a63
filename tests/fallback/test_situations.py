"""Each kind of kernel, in each mode. Where `warn` warns, `error` raises."""

import contextlib

import pytest
import torch
from devices import BACKEND
from fallback.reports import leaf, opaque_double, opaque_double_, reported, silent
from torch.autograd import forward_ad
from torch.testing import assert_close

import torchext

IN_PLACE = "(Tensor(a!) x) -> Tensor(a!)"


def check_gradient(mode, output, x, want):
    with reported(mode):
        (got,) = torch.autograd.grad(output.sum(), x, retain_graph=True)
        assert_close(got, want)


def check_lost(mode, output, x):
    if mode == "nothing":
        with pytest.raises(RuntimeError, match="does not require grad"):
            output.sum().backward()
    else:
        with reported(mode):
            output.sum().backward()
    assert x.grad is None


@pytest.mark.parametrize("kernel", [opaque_double, lambda x: x * 2])
def test_nothing_to_differentiate(mode, define, kernel):
    op, x = define(kernel), leaf()
    with silent():
        outputs = [op(x.detach()), torch.no_grad()(op)(x), torch.inference_mode()(op)(x)]
    for y in outputs:
        assert not y.requires_grad
        assert_close(y, 2 * x.detach())


def test_opaque_kernel(mode, define):
    x = leaf()
    with silent():
        y = define(opaque_double)(x)
    assert_close(y, 2 * x)
    check_lost(mode, y, x)


def test_opaque_branch_beside_a_good_one(mode, define):
    x = leaf()
    check_gradient(mode, define(opaque_double)(x) + x, x, torch.ones(3))


def test_operator_from_cpp(mode, native):
    x = leaf()
    y = native.doubled(x)
    assert_close(y, 2 * x)
    check_lost(mode, y, x)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        ctx.save_for_backward(x.clone())
        if in_place:
            ctx.mark_dirty(x)
        return x.sin_() if in_place else x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos(), None


@pytest.mark.parametrize("kernel", [torch.sin, torch.exp, lambda x: Sine.apply(x, False)])
def test_kernel_that_autograd_can_see(mode, define, kernel):
    x = leaf()
    (want,) = torch.autograd.grad(kernel(x).sum(), x)
    check_gradient(mode, define(kernel)(x), x, want)


# `exp_` saves its result, so one more bump of the version would spoil it.
@pytest.mark.parametrize("kernel", [torch.sin_, torch.exp_, lambda x: Sine.apply(x, True)])
@pytest.mark.parametrize("on_view", [False, True])
@pytest.mark.parametrize("start", ["result", "base"])
def test_in_place_kernel_that_autograd_can_see(mode, define, kernel, on_view, start):
    def run(function):
        base = x.clone()
        result = function(base[1:] if on_view else base)
        return result if start == "result" else base

    x = leaf()
    (want,) = torch.autograd.grad(run(kernel).sum(), x)
    check_gradient(mode, run(define(kernel, IN_PLACE)), x, want)


def test_kernel_that_returns_a_view(mode, define):
    x = leaf()
    op = define(lambda x: x[1:], "(Tensor(a) x) -> Tensor(a)")
    check_gradient(mode, op(x), x, torch.tensor([0.0, 1, 1]))
    base = x.clone()
    op(base).mul_(3)
    with silent():
        assert_close(torch.autograd.grad(base.sum(), x)[0], torch.tensor([1.0, 3, 3]))


@pytest.mark.parametrize("signature", ["(Tensor x) -> Tensor", IN_PLACE])
@pytest.mark.parametrize("is_leaf", [True, False])
def test_kernel_that_returns_its_input(mode, define, signature, is_leaf):
    x = leaf()
    y = define(lambda x: x, signature)(x if is_leaf else x.clone())
    check_gradient(mode, y, x, torch.ones(3))
    assert x.is_leaf
    with silent():
        x.sum().backward()


@pytest.mark.parametrize("start", range(6))
def test_in_place_on_views(mode, define, start):
    op = define(
        lambda a, b: (opaque_double_(a), opaque_double_(b)),
        "(Tensor(a!) a, Tensor(b!) b) -> (Tensor(a!), Tensor(b!))",
    )
    bases = [leaf().clone(), leaf().clone()]
    views = [bases[0][0], bases[1][1:]]
    results = op(*views)
    with reported(mode):
        [*results, *views, *bases][start].sum().backward()


def test_in_place_on_a_view_whose_base_does_not_require_grad(mode, define):
    base = torch.randn(3)
    view = base[:].requires_grad_()[:]
    assert view._base is base
    define(opaque_double_, IN_PLACE)(view)
    with reported(mode):
        view.sum().backward()
    assert not base.requires_grad


@pytest.mark.parametrize(
    ("returns", "result"),
    [("Tensor(a!)", lambda x: x), ("Tensor", torch.clone), ("()", lambda x: None)],
    ids=["itself", "a copy", "nothing"],
)
def test_in_place_on_a_tensor_that_does_not_require_grad(mode, define, returns, result):
    op = define(lambda x, y: result(x.add_(y.detach())), f"(Tensor(a!) x, Tensor y) -> {returns}")
    x, y = torch.zeros(3), leaf()
    with reported("warn" if mode == "warn" else "nothing"):
        op(x, y)
    assert x.requires_grad == (mode == "error")
    assert_close(x, y.detach())
    with reported("error" if mode == "error" else "nothing"):
        (x * y).sum().backward()


def test_output_buffer_that_is_a_view(mode, define):
    op = define(lambda x, y: (x.copy_(y.detach()), None)[1], "(Tensor(a!) x, Tensor y) -> ()")
    buffer, y = torch.zeros(2, 3), leaf()
    with reported(mode):
        op(buffer[1], y)
        (buffer * y).sum().backward()


def test_buffers_that_lose_no_gradient(mode, define):
    op = define(lambda x, y: (x.add_(1), None)[1], "(Tensor(a!) x, Tensor y) -> ()")
    counter, buffer = torch.zeros(3, dtype=torch.long), torch.zeros(3)
    with silent():
        op(counter, leaf())
        op(buffer, leaf().detach())
        torch.no_grad()(op)(buffer, leaf())
    assert not buffer.requires_grad


@pytest.mark.parametrize("target", ["intermediate", "view", "leaf", "view of a leaf"])
@pytest.mark.parametrize("source", ["Python", "C++"])
def test_in_place_returning_nothing(mode, define, native, target, source):
    op = define(lambda x: (opaque_double_(x), None)[1], "(Tensor(a!) x) -> ()")
    x = leaf()
    y = x if "leaf" in target else x * 3
    with silent():
        (op if source == "Python" else native.double_)(y[1:] if "view" in target else y)
    want = torch.full((3,), 1.0 if "leaf" in target else 3.0)
    check_gradient(mode, y, x, want)


@torch.library.custom_op("fallback_custom::double_", mutates_args=["x"])
def custom_double_(x: torch.Tensor) -> None:
    x.mul_(2)


def doubled_by_a_custom_op(x):
    custom_double_(y := x.clone())
    return y.sum()


def test_custom_op_that_writes(mode):
    x = leaf()
    check_gradient(mode, doubled_by_a_custom_op(x), x, torch.ones(3))
    with reported(mode):
        torchext.grad(doubled_by_a_custom_op)(x)
    with forward_ad.dual_level(), reported(mode):
        doubled_by_a_custom_op(forward_ad.make_dual(x.detach(), torch.ones(3)))


@pytest.mark.usefixtures("may_loop")
def test_custom_op_that_writes_under_vmap(mode):
    mapped, x = torchext.vmap(doubled_by_a_custom_op), torch.ones(2, 3, requires_grad=True)
    check_gradient(mode, mapped(x).sum(), x, torch.ones(2, 3))
    with reported(mode):
        torchext.grad(lambda x: mapped(x).sum())(x)
    with reported(mode):
        torchext.vmap(lambda row: torch.autograd.grad(doubled_by_a_custom_op(row), row))(x)


def test_transforms_refuse_a_custom_op_that_writes():
    x = torch.ones(2, 3)
    with pytest.raises(RuntimeError, match=r"backward went through .* ctx\.mark_dirty"):
        torchext.grad(doubled_by_a_custom_op)(x)
    with pytest.raises(RuntimeError, match="the tangent is dropped"):
        torchext.jvp(doubled_by_a_custom_op, (x,), (x,))


def test_custom_op_that_writes_inside_a_function(mode):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            custom_double_(x)
            ctx.mark_dirty(x)
            return x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    def func(x):
        return Double.apply(x.clone()).sum()

    x = leaf()
    with silent():
        assert_close([*torch.autograd.grad(func(x), x), torchext.grad(func)(x)], [x * 0 + 2] * 2)


def test_a_marked_operator_may_write_whatever_its_tags(mode, lib):
    lib.define("marked_(Tensor(a!) x) -> ()", tags=[torch.Tag.pt2_compliant_tag])
    lib.impl("marked_", lambda x: (opaque_double_(x), None)[1], BACKEND)
    torchext.autograd_fallback.mark_non_differentiable("fallback_test::marked_", lib=lib)
    with silent():
        torch.ops.fallback_test.marked_(y := leaf().clone())
        y.sum().backward()


def test_undefined_inputs_and_outputs(mode, define):
    op = define(
        lambda a, b, c: (None, b * 2), "(Tensor a, Tensor b, Tensor?[] c) -> (Tensor, Tensor)"
    )
    x = leaf()
    nothing, y = op(None, x, [None, x])
    assert nothing is None
    check_gradient(mode, y, x, torch.full((3,), 2.0))


def test_undefined_gradient(mode, define):
    x = leaf()
    y = torch._C._functions.UndefinedGrad()(define(torch.sin)(x))
    with reported(mode):
        y.sum().backward()
    assert x.grad is None


@pytest.mark.parametrize("returns", ["(Tensor, Tensor, Tensor)", "Tensor[]"])
def test_mixed_outputs_and_lists(mode, define, returns):
    op = define(
        lambda xs: (xs[0] * xs[1], opaque_double(xs[0]), xs[0].argmax()),
        f"(Tensor[] xs) -> {returns}",
    )
    x, other = leaf(), torch.randn(3)
    visible, opaque, integer = op([x, other])
    assert not integer.requires_grad
    check_lost(mode, opaque, x)
    check_gradient(mode, visible, x, other)
    check_gradient(mode, visible + opaque, x, other)


def test_list_written_in_place(mode, define):
    op = define(lambda xs: [opaque_double_(x) for x in xs] and None, "(Tensor(a!)[] xs) -> ()")
    tensors = [torch.ones(2), torch.ones(2)]
    op(tensors)
    assert [t._version for t in tensors] == [int(mode != "nothing")] * 2


def test_a_tensor_that_the_kernel_keeps_is_not_changed(mode, define):
    kept = torch.ones(3)
    x = leaf()
    check_lost(mode, define(lambda x: kept)(x), x)
    assert not kept.requires_grad


def test_sparse_input_returned(mode, define):
    x = leaf()
    y = define(lambda x: x, key="SparseCPU")(x.to_sparse())
    check_gradient(mode, y.to_dense(), x, torch.ones(3))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_overwritten_saved_tensor_is_caught(mode, native, grad_mode):
    x, factor = leaf(), torch.ones(3)
    y = x * factor
    with grad_mode():
        native.double_(factor)
    caught = pytest.raises(RuntimeError, match="modified by an inplace operation")
    with contextlib.nullcontext() if mode == "nothing" else caught:
        y.sum().backward()


def test_write_in_inference_mode(mode, native):
    with torch.inference_mode():
        x = torch.ones(3)
        native.double_(x)
    assert x.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("kernel", "signature", "slope"),
    [
        (opaque_double, "(Tensor x) -> Tensor", None),
        (opaque_double_, IN_PLACE, 1),
        (lambda x: x + opaque_double(x), "(Tensor x) -> Tensor", 1),
        (lambda x: x * 2, "(Tensor x) -> Tensor", 2),
    ],
    ids=["opaque", "in place", "partly opaque", "visible"],
)
def test_tangents(mode, define, kernel, signature, slope):
    op = define(kernel, signature)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.randn(3), torch.ones(3))
        with reported(mode):
            tangent = forward_ad.unpack_dual(op(dual)).tangent
            assert tangent is None if slope is None else tangent.tolist() == [slope] * 3


def test_integer_result_needs_no_tangent(mode, define):
    with forward_ad.dual_level(), silent():
        assert define(torch.argmax)(forward_ad.make_dual(torch.arange(3.0), torch.ones(3))) == 2
