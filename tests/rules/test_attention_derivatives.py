"""Tangents and second derivatives of attention, a block of queries at a time."""

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, not_simulated, peak_bytes
from oracles import check_transforms, difference, gradient, jacobian, message_of
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchext import autocast, grad, jacfwd, jacrev, jvp, vmap

pytestmark = pytest.mark.usefixtures("no_loop")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def by_hand(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    seen = torch.ones_like(scores, dtype=torch.bool)
    seen = seen.tril() if is_causal else seen
    if attn_mask is not None:
        is_flags = attn_mask.dtype == torch.bool
        seen, scores = (seen & attn_mask, scores) if is_flags else (seen, scores + attn_mask)
    weights = scores.masked_fill(~seen, -1e9).softmax(-1) * seen
    return weights @ value


# From `x` of shape (2, 7, 2): the query, key, value and options.
CALLS = {
    "plain": lambda x: (x[None], x.sin()[None], x.cos()[None], {}),
    "no batch": lambda x: (x[0], x[1], x[1].cos(), {"scale": -0.7}),
    "causal": lambda x: (x[None], x.sin()[None], x.cos()[None], {"is_causal": True}),
    "causal, few keys": lambda x: (x[None], x[None, :, :4], x[None, :, 3:], {"is_causal": True}),
    "causal, few queries": lambda x: (x[None, :, :5], x[None], x[None], {"is_causal": True}),
    "grouped": lambda x: (
        x.repeat(1, 2, 1, 1).cumsum(1),
        x[None],
        x[None, :1],
        {"enable_gqa": True},
    ),
    "broadcast heads": lambda x: (x[:1], x, x.cos(), {}),
    "a row sees nothing": lambda x: (*[x[None]] * 3, {"attn_mask": torch.ones(7, 7).tril(-1) > 0}),
    "padding": lambda x: (*[x[None]] * 3, {"attn_mask": torch.arange(7)[None] < 5}),
    "learned bias": lambda x: (*[x[None]] * 3, {"attn_mask": x @ x.mT}),
    "bias for each key": lambda x: (*[x[None]] * 3, {"attn_mask": x.mT[:, :1]}),
    "only the key": lambda x: (torch.ones_like(x)[None], x[None], x.detach()[None] * 0 + 1, {}),
}


def through(attention, name):
    def function(x):
        *inputs, options = CALLS[name](x)
        return attention(*inputs, **options)

    return function


@pytest.mark.parametrize("name", CALLS)
def test_each_transform(name, each_way):
    ours, theirs = (through(f, name) for f in (F.scaled_dot_product_attention, by_hand))
    check_transforms(ours, x := randn(2, 7, 2), theirs)
    want = jacobian(gradient(lambda x: theirs(x).sin().sum()))(x)
    for outer, inner in ((jacrev, jacrev), (jacrev, jacfwd), (jacfwd, jacfwd)):
        assert_close(outer(inner(lambda x: ours(x).sin().sum()))(x), want)


@pytest.mark.parametrize("name", ["causal", "padding"])
def test_third_derivatives(name, each_way):
    ours, theirs = (through(f, name) for f in (F.scaled_dot_product_attention, by_hand))
    x, direction = randn(2, 2, 7, 2)

    def thrice(f, first, second, third):
        along = lambda derive, g: lambda x: (derive(g)(x) * direction).sum()  # noqa: E731
        return third(along(second, along(first, lambda x: f(x).sin().sum())))(x)

    want = thrice(theirs, gradient, gradient, gradient)
    for order in ((grad, grad, grad), (grad, jacfwd, grad), (jacfwd, grad, jacfwd)):
        assert_close(thrice(ours, *order), want)


def kept(function, cache):
    return lambda x: (cache.append(key := x * 2), function(x, key, x.cos()))[1]


def checkpointed(function, _):
    return lambda x: checkpoint(function, x, x * 2, x.cos(), use_reentrant=False)


@pytest.mark.parametrize("use", [kept, checkpointed])
def test_inputs_that_outlive_their_vmap(use, each_way):
    def curvature(attention):
        mapped = vmap(use(attention, []))
        return jvp(grad(lambda x: mapped(x).sin().sum()), (x,), (x.cos(),))[1]

    x = randn(2, 1, 1, 6, 4)
    slope = gradient(lambda x: by_hand(x, x * 2, x.cos()).sin().sum())
    want = torch.tensordot(jacobian(slope)(x), x.cos(), 5)
    assert_close(curvature(F.scaled_dot_product_attention), want)


def test_a_mask_beside_is_causal(each_way):
    options = {"attn_mask": torch.eye(7).flip(0) < 1, "is_causal": True}
    x, direction = randn(2, 1, 2, 7, 2)
    got = jvp(lambda x: F.scaled_dot_product_attention(x, x, x, **options), (x,), (direction,))[1]
    want = difference(lambda x: by_hand(x, x, x, **options), x, direction)
    assert_close(got, want, atol=1e-6, rtol=1e-5)


def test_training_through_a_tangent(each_way):
    def loss(attention, push, weight):
        function = lambda x: through(attention, "causal")(x * weight)  # noqa: E731
        return (function(x) * push(function)).sum()

    x, direction, weight = randn(3, 2, 7, 2)
    leaf = weight.clone().requires_grad_()
    loss(F.scaled_dot_product_attention, lambda f: jvp(f, (x,), (direction,))[1], leaf).backward()
    want = gradient(lambda w: loss(by_hand, lambda f: difference(f, x, direction), w))(weight)
    # Differences are good to about the square root of the precision.
    assert_close(leaf.grad, want, atol=1e-6, rtol=1e-5)


def test_low_precision_is_summed_in_float32(each_way):
    def curvature(attention, x):
        loss = lambda key: attention(x, key, x).float().sin().sum()  # noqa: E731
        return jvp(grad(loss), (x,), (x,))[1]

    x = torch.randn(1, 2, 96, 8).bfloat16()
    with autocast(DEVICE, torch.bfloat16):
        got = curvature(F.scaled_dot_product_attention, x.float())
    want = curvature(by_hand, x.double())
    assert (got - want).norm() < want.norm() * 2 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(
    "shapes", [[(2, 6, 2), (2, 6, 2), (2, 7, 2)], [(4, 6, 2), (2, 6, 2), (2, 6, 2)]], ids=str
)
def test_what_attention_refuses_is_refused(shapes, each_way):
    inputs = tuple(randn(*shape) for shape in shapes)
    attend = lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True)  # noqa: E731
    assert message_of(jvp, attend, inputs, inputs) == message_of(attend, *inputs)


def attention(x):
    return F.scaled_dot_product_attention(x, x, x)


def total(x):
    return attention(x).square().sum()


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: jvp(attention, (x,), (x,)),
        lambda x: jvp(attention, (x.requires_grad_(),), (x,))[1].sum().backward(),
        lambda x: jvp(grad(total), (x,), (x,)),
        pytest.param(
            lambda x: grad(lambda x: grad(total)(x).square().sum())(x),
            marks=not_simulated("fused kernel that saves memory"),
        ),
        lambda x: vmap(lambda x: jvp(attention, (x,), (x,)))(x[None]),
    ],
    ids=["jvp", "backward of jvp", "jvp of grad", "grad of grad", "vmap of jvp"],
)
def test_no_matrix_of_scores_is_held(derive):
    length = 4096 if DEVICE == "cpu" else 8192  # A GPU's blocks are four times as large.
    assert peak_bytes(lambda: derive(torch.randn(1, 1, length, 8))) < 4 * length**2
