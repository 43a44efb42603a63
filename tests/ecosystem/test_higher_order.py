"""torch's higher-order operators, and its own transforms, inside ours."""

import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from oracles import check_transforms, difference, gradient, jacobian, loop, message_of
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as map_operator
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.wrap import wrap
from torch.autograd import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

import torchext
from torchext import grad, jacrev, jvp, vmap

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:_compile")

WEIGHT = torch.linspace(-1, 2, 3, dtype=torch.float64)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def shrink(x):
    while x.norm() > 0.5:
        x = x.sin() * 0.7
    return x


def recur(x):
    states = [WEIGHT]
    for row in x:
        states.append((states[-1] * row).sin())
    return torch.stack(states[1:]) * 2 + states[-1]


def recur_by_scan(x):
    last, all_ = scan(lambda c, row: ((c * row).sin(), {"y": (c * row).sin() * 2}), WEIGHT, x)
    return all_["y"] + last


CONTROL_FLOW = {
    "cond": (
        lambda x: torch.cond(x.sum() > 0, lambda y: y.sin() * x, torch.cos, (x,)),
        lambda x: x.sin() * x if x.sum() > 0 else x.cos(),
    ),
    "while_loop": (
        lambda x: torch.while_loop(lambda y: y.norm() > 0.5, lambda y: (y.sin() * 0.7,), (x,))[0],
        shrink,
    ),
    "scan": (recur_by_scan, recur),
    "map": (
        lambda x: map_operator(lambda row, w: row.sin() * w, x, WEIGHT),
        lambda x: x.sin() * WEIGHT,
    ),
    "associative_scan": (
        lambda x: associative_scan(torch.mul, x, 0, combine_mode="generic"),
        lambda x: x.cumprod(0),
    ),
    "wrap": (lambda x: wrap(torch.sin, x), torch.sin),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_stays_vectorized(name, no_loop):
    ours, plain = CONTROL_FLOW[name]
    check_transforms(ours, randn(4, 3), plain)


def test_the_first_use_of_the_compiler_may_be_inside():
    script = """
import sys, torch, torchext
torchext.vmap(torch.sin)(torch.ones(2))
assert "torch._dynamo" not in sys.modules
x = torch.tensor([-1.0, 2.0])
got = torchext.vmap(lambda t: torch.cond(t > 0, torch.exp, torch.neg, (t,)))(x)
torch.testing.assert_close(got, torch.where(x > 0, x.exp(), -x))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def attend(x, bias, length):
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (j < length), None, None, 4, 4, "cpu")
    add_bias = lambda score, b, h, i, j: score + bias[j]  # noqa: E731
    return flex_attention(x, x.sin()[:, :1], x.cos()[:, :1], add_bias, mask, enable_gqa=True)


def attend_by_hand(x, bias, length):
    kept = torch.ones(4, 4).tril().bool() & (torch.arange(4) < length)
    scores = (x @ x.sin()[:, :1].mT / 4 + bias).masked_fill(~kept, -torch.inf)
    return scores.softmax(-1).nan_to_num() @ x.cos()[:, :1]


def test_flex_attention(no_loop):
    x, bias, lengths = randn(3, 1, 2, 4, 16), randn(3, 4), torch.tensor([2, 4, 0])
    assert_close(vmap(attend)(x, bias, lengths), loop(attend_by_hand)(x, bias, lengths))

    def of_bias(attend):
        return lambda bias, x: attend(x, bias, 3).sin().sum()

    got = vmap(grad(of_bias(attend)))(bias, x)
    assert_close(got, loop(gradient(of_bias(attend_by_hand)))(bias, x))
    got = jvp(lambda x: attend(x, bias[0], 3), (x[0],), (x[1],))[1]
    assert_close(got, difference(lambda x: attend_by_hand(x, bias[0], 3), x[0], x[1]))


class Twice(torch._ops.HigherOrderOperator):
    """Another library's, made after our keys were first used."""

    def __call__(self, function, x):
        return super().__call__(function, x)


def define_twice(name):
    vmap(torch.sin)(WEIGHT)
    twice = Twice(name)
    twice.py_impl(torch.DispatchKey.CompositeExplicitAutograd)(lambda f, x: f(f(x)))
    return twice


def test_an_operator_of_another_library_in_every_region():
    twice = define_twice("torchext_test_twice")
    twice.fallthrough(torch.DispatchKey.AutogradCPU)
    twice.fallthrough(torch.DispatchKey.AutocastCPU)
    x = randn(3, 3)
    assert_close(vmap(lambda row: twice(torch.sin, row))(x), x.sin().sin())
    with torchext.autograd_fallback_mode("error"), torchext.autocast("cpu"):
        got = twice(lambda y: y @ y, x.float())
    assert_close(got, x.bfloat16().matrix_power(4))


def test_its_own_derivative_is_the_one_used(may_loop):
    twice = define_twice("torchext_test_straight_through")

    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, x):
            with torch._C._AutoDispatchBelowAutograd():
                return twice(function, x)

        @staticmethod
        def backward(ctx, grad):
            return None, grad

    twice.py_impl(torch.DispatchKey.Autograd)(StraightThrough.apply)
    check = lambda x: twice(torch.sin, x).sum()  # noqa: E731
    assert_close(vmap(grad(check))(randn(4, 3)), torch.ones(4, 3).double())
    assert_close(jvp(check, (WEIGHT,), (WEIGHT,))[1], WEIGHT.sum())


def test_control_flow_in_autocast_follows_the_region():
    x = torch.rand(3, 3)

    def product():
        return torch.cond(x.sum() > 0, lambda y: y.sin() @ y.cos(), lambda y: y @ y.cos(), (x,))

    with torchext.autocast("cpu"):
        assert_close(product(), x.sin().bfloat16() @ x.cos().bfloat16())
    with torchext.autocast("cpu", enabled=False), torchext.autograd_fallback_mode("warn"):
        assert_close(product(), x.sin() @ x.cos())


# ---- torch's own transforms


def field(x):
    return x.sin() * x.roll(1)


def total(x):
    return field(x).sum()


def rows_at_once(x):
    x = x if x.requires_grad else x.clone().requires_grad_()
    basis = torch.eye(3, dtype=x.dtype)
    return torch.autograd.grad(field(x), x, basis, create_graph=True, is_grads_batched=True)[0]


TORCHS = {
    "vmap": (torch.vmap(torch.sin), torch.sin),
    "grad": (torch.func.grad(total), gradient(total)),
    "vjp": (lambda x: torch.func.vjp(field, x)[1](x)[0], lambda x: x @ jacobian(field)(x)),
    "jacfwd": (torch.func.jacfwd(field), jacobian(field)),
    "vectorize": (
        lambda x: functional.jacobian(field, x, create_graph=True, vectorize=True),
        jacobian(field),
    ),
    "is_grads_batched": (rows_at_once, jacobian(field)),
    "rearrange": (
        lambda x: torchext.rearrange(x.outer(x).repeat(2, 1), "(a b) c -> b (c a)", a=2) * 1,
        lambda x: x.outer(x).repeat_interleave(2, 1),
    ),
}


@pytest.mark.parametrize("name", TORCHS)
def test_torchs_transforms_inside_ours(name):
    theirs, plain = TORCHS[name]
    check_transforms(theirs, randn(3), plain)


def test_a_backward_that_calls_torch_func():
    class Implicit(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return field(x)

        @staticmethod
        def backward(ctx, grad):
            return torch.func.vjp(field, *ctx.saved_tensors)[1](grad)[0]

    x = randn(4, 3)
    assert_close(vmap(jacrev(Implicit.apply))(x), loop(jacobian(field))(x))


def test_ours_inside_torchs_are_refused():
    assert_expected_inline(
        message_of(torch.func.grad(lambda x: vmap(torch.sin)(x).sum()), WEIGHT),
        """RuntimeError: torchext's transforms cannot be nested in those of torch.func (or torch.vmap). Use torchext for every transform in the nest.""",
    )
