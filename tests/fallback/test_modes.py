# expecttest keeps each message on one line.
"""Setting a mode, what it covers, what it says, and how it composes."""

import concurrent.futures
import contextlib
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from devices import DEVICE, on_the_device
from expecttest import assert_expected_inline
from fallback.reports import PHRASE, leaf, opaque_double, opaque_double_, reported, silent
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchext
from torchext import autograd_fallback_mode, get_autograd_fallback_mode, set_autograd_fallback_mode
from torchext.autograd_fallback import mark_non_differentiable

MODES = ["nothing", "warn", "error"]


def in_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(on_the_device(function)).result()


def test_get_set_nest_and_decorate():
    @autograd_fallback_mode("error")
    def dive(depth):
        assert get_autograd_fallback_mode() == "error"
        if depth == 0:
            raise KeyError
        with autograd_fallback_mode("nothing"):
            dive(depth - 1)

    assert get_autograd_fallback_mode() is None
    set_autograd_fallback_mode("warn")
    try:
        with pytest.raises(KeyError):
            dive(2)
        assert get_autograd_fallback_mode() == "warn"
    finally:
        set_autograd_fallback_mode(None)
    assert get_autograd_fallback_mode() is None


def test_a_mode_outlasts_the_inference_mode_that_it_was_set_in(define):
    try:
        with torch.inference_mode(), torch.inference_mode():
            set_autograd_fallback_mode("error")
        assert get_autograd_fallback_mode() == "error"
        with reported("error"):
            define(opaque_double)(leaf()).sum().backward()
        with torch.inference_mode():
            set_autograd_fallback_mode(None)
        assert get_autograd_fallback_mode() is None
    finally:
        set_autograd_fallback_mode(None)


def test_bad_mode():
    with pytest.raises(ValueError) as caught:
        autograd_fallback_mode("raise")
    assert_expected_inline(
        str(caught.value),
        """autograd_fallback_mode: mode must be one of "nothing", "warn", "error", not 'raise'""",
    )
    with pytest.raises(ValueError, match='"nothing", "warn", "error"'):
        set_autograd_fallback_mode(1)


@pytest.mark.parametrize("forward_mode", MODES)
def test_the_mode_at_the_forward_call_decides(mode, define, forward_mode):
    y = autograd_fallback_mode(forward_mode)(define(torch.sin))(leaf())
    with reported(forward_mode):
        in_thread(lambda: y.sum().backward(retain_graph=True))
    with reported(forward_mode):
        y.sum().backward()


def test_other_threads_and_later_code_get_torchs_behaviour(define, torch_setting):
    def torch_warns():
        with warnings.catch_warnings(record=True, action="always") as caught:
            op(leaf()).sum().backward()
        assert not any("called at" in str(each.message) for each in caught)
        return bool(caught)

    op = define(torch.sin)
    with autograd_fallback_mode("error"):
        assert in_thread(get_autograd_fallback_mode) is None
        assert in_thread(torch_warns) == (torch_setting == "warn")
    assert torch_warns() == (torch_setting == "warn")


def test_operator_defined_before_the_block(define):
    op = define(torch.sin)
    with autograd_fallback_mode("warn"), reported("warn"):
        op(leaf()).sum().backward()


@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_any_device(mode, define, device):
    op = define(torch.sin, key="CompositeExplicitAutograd")
    with reported(mode):
        op(torch.ones(3, device=device, requires_grad=True)).sum().backward()


def test_operators_with_a_derivative_are_left_alone(mode, define, lib):
    late, composite = (
        define(opaque_double),
        define(lambda x: x * 2, key="CompositeImplicitAutograd"),
    )
    late(leaf())
    torch.library.register_autograd(late, lambda ctx, grad: 2 * grad, lib=lib)
    for op in (late, composite, lambda x: x + x):
        x = leaf()
        with silent():
            op(x).sum().backward()
        assert x.grad.tolist() == [2, 2, 2]


def test_message(define):
    op = define(opaque_double, name="double")
    with autograd_fallback_mode("warn"):
        y, line = op(leaf()), sys._getframe().f_lineno
    with pytest.warns(UserWarning) as caught:
        y.sum().backward()
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)
    message = str(caught[0].message).replace(f"{__file__}:{line}", "HERE")
    assert_expected_inline(
        message,
        """fallback_test::double, called at HERE: backward went through this operator, but an autograd kernel was not registered for it, so the gradient may be missing or wrong. Give it a derivative with torch.library.register_autograd, or declare that it has none with torchext.autograd_fallback.mark_non_differentiable.""",
    )

    with autograd_fallback_mode("error"):
        y, line = op(leaf()), sys._getframe().f_lineno
    with pytest.raises(RuntimeError) as raised:
        y.sum().backward()
    assert str(raised.value).replace(f"{__file__}:{line}", "HERE") == message


def test_warning_turned_into_an_error(define):
    x = leaf()
    with autograd_fallback_mode("warn"):
        y = define(torch.sin)(x).sum()
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=PHRASE):
        y.backward(retain_graph=True)
    with reported("warn"):
        y.backward()
    assert_close(x.grad, x.detach().cos())


def test_one_report_for_a_loop_and_one_for_each_line(define):
    op, x = define(torch.sin), leaf()
    with autograd_fallback_mode("warn"):
        looped = sum(op(x) for _ in range(3))
        other = op(x)
    with pytest.warns(UserWarning, match=PHRASE) as caught:
        (looped + other).sum().backward()
    assert len(caught) == 2


# ---- Declaring that there is no derivative


@pytest.mark.parametrize("kernel", [opaque_double, torch.sin, lambda x: x])
def test_mark_non_differentiable(mode, define, lib, kernel):
    op, x = define(kernel), leaf()
    mark_non_differentiable(op, lib=lib)
    constant = kernel(x).detach()
    with silent():
        assert not op(x).requires_grad
        assert_close(torch.autograd.grad((op(x) * x).sum(), x)[0], constant)
        assert_close(torchext.grad(lambda t: (op(t) * t).sum())(x), constant)
        assert_close(torchext.jvp(lambda t: op(t) * t, (x,), (torch.ones(3),))[1], constant)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x.detach(), torch.ones(3))
            assert forward_ad.unpack_dual(op(dual)).tangent is None


@pytest.mark.parametrize("by_name", [True, False])
def test_mark_a_custom_op(by_name):
    @torch.library.custom_op("fallback_marked::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return opaque_double(x)

    mark_non_differentiable("fallback_marked::double" if by_name else double)
    x = leaf()
    assert not double(x).requires_grad
    assert_close(torchext.grad(lambda t: (double(t) * t).sum())(x), 2 * x)


def test_marked_operator_still_counts_its_writes(define, lib):
    op = define(opaque_double_, "(Tensor(a!) x) -> Tensor(a!)")
    mark_non_differentiable(op, lib=lib)
    factor = torch.ones(3)
    y = leaf() * factor
    op(factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_bad_marks():
    with pytest.raises(ValueError, match="aten::sin already has an autograd kernel"):
        mark_non_differentiable("aten::sin")
    with pytest.raises(ValueError, match="no operator named"):
        mark_non_differentiable("fallback_test::missing")
    with pytest.raises(TypeError, match="lib must be"):
        mark_non_differentiable("aten::sin", lib="mine")


# ---- Composition


@pytest.mark.parametrize("has_rule", [True, False])
def test_backward_after_vmap(mode, define, may_loop, has_rule):
    op, x = define(torch.sin), leaf(4, 3)
    if has_rule:
        torchext.register_vmap(op, lambda info, dims, x: (op(x), dims[0]))
    y = torchext.vmap(op)(x)
    with reported(mode):
        assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())


def test_backward_inside_vmap(mode, define, may_loop):
    op = define(lambda x: x.detach() * 2)

    def gradient(row):
        row = row.detach().requires_grad_()
        return torch.autograd.grad((op(row) + row).sum(), row)[0]

    with reported(mode):
        assert_close(torchext.vmap(gradient)(torch.randn(4, 3)), torch.ones(4, 3))


DERIVATIVES = {
    "grad": lambda f, x: torchext.grad(lambda t: f(t).sum())(x),
    "jvp": lambda f, x: torchext.jvp(f, (x,), (torch.ones_like(x),))[1],
    "vmap(grad)": lambda f, x: torchext.vmap(torchext.grad(lambda t: f(t).sum()))(x),
    "grad(vmap)": lambda f, x: torchext.grad(lambda t: torchext.vmap(f)(t).sum())(x),
}


@pytest.mark.parametrize("chosen", [None, *MODES])
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("opaque", [True, False])
def test_derivative_transforms(define, may_loop, chosen, derivative, opaque):
    # Reading memory under `vmap(grad)` makes one backward pass, and one report, for each example.
    hidden = (lambda x: x.detach() * 2) if derivative == "vmap(grad)" else opaque_double
    op, x = define(hidden if opaque else torch.sin), torch.randn(2, 3)
    block = autograd_fallback_mode(chosen) if chosen else contextlib.nullcontext()
    with block, reported(chosen or ("error" if opaque else "warn")):
        got = DERIVATIVES[derivative](lambda t: op(t) + t, x)
        assert_close(got, torch.ones(2, 3) if opaque else x.cos() + 1)


@pytest.mark.parametrize("chosen", [None, "error"])
@pytest.mark.parametrize("derivative", ["grad", "jvp"])
@pytest.mark.parametrize("target", [torch.clone, torch.zeros_like])
def test_transforms_do_not_lose_a_derivative_in_a_write(define, chosen, derivative, target):
    def kernel(x, out):
        out.detach().copy_(x.detach() * 2)

    def function(x):
        out = target(x)
        op(x, out)
        return out + x

    op = define(kernel, "(Tensor x, Tensor(a!) out) -> ()")
    block = autograd_fallback_mode(chosen) if chosen else contextlib.nullcontext()
    with block, reported("error"):
        DERIVATIVES[derivative](function, torch.randn(3))


@pytest.mark.parametrize("cast_by", ["nobody", "policy", "register_autocast"])
def test_autocast(mode, define, lib, cast_by):
    op, x, policy = define(torch.sin), leaf(), torchext.amp.Policy()
    if cast_by == "policy":
        policy = policy.move(op, "lower_precision")
    elif cast_by == "register_autocast":
        torch.library.register_autocast(op, DEVICE, torch.bfloat16, lib=lib)
    with torchext.autocast(DEVICE, torch.bfloat16, policy=policy):
        y = op(x)
    explicit = x.to(torch.float32 if cast_by == "nobody" else torch.bfloat16).sin()
    assert_close(y, explicit)
    with reported(mode):
        assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(explicit.sum(), x))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint(mode, define, reentrant):
    op, x = define(torch.sin), leaf()
    y = checkpoint(lambda t: op(t).exp(), x, use_reentrant=reentrant)
    with reported(mode):
        y.sum().backward()
        assert_close(x.grad, x.cos() * x.sin().exp())


@pytest.mark.parametrize("chosen", MODES)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("opaque", [True, False])
@pytest.mark.parametrize("block", ["inside", "around"])
def test_checkpoint_recomputed_after_the_block(define, chosen, reentrant, opaque, block):
    op, x = define(opaque_double if opaque else torch.sin), leaf()
    scope, func = autograd_fallback_mode(chosen), lambda t: op(t).exp() + t
    if block == "inside":
        y = checkpoint(scope(func), x, use_reentrant=reentrant)
    else:
        y = scope(checkpoint)(func, x, use_reentrant=reentrant)
    with reported(chosen):
        y.sum().backward()
        assert_close(x.grad, torch.ones(3) if opaque else x.cos() * x.sin().exp() + 1)


def test_example(torch_setting):
    # It defines its operator for good, so it gets a process. It checks its own gradients.
    script = Path(__file__).parents[2] / "examples" / "custom_op.py"
    start = f"import runpy, torch; torch._C._set_autograd_fallback_mode({torch_setting!r}); "
    command = [sys.executable, "-c", start + f"runpy.run_path({str(script)!r}, None, '__main__')"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(PHRASE) == 2
