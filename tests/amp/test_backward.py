"""Code that switches autocast on again during backward gets the policy of its forward pass."""

import contextlib
import copy
import functools
import gc
import weakref

import pytest
import torch
from amp.explicit import BF16, FP32, assert_same, gradients, linear
from devices import DEVICE
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

from torchext import autocast, grad, vmap
from torchext.amp import Policy, bind

PRECISE = Policy().move("linear", "float32")


class Recompute(torch.autograd.Function):
    """A checkpoint as libraries write their own."""

    @staticmethod
    @torch.amp.custom_fwd(device_type=DEVICE)
    def forward(ctx, func, x):
        ctx.func = func
        ctx.save_for_backward(x)
        return func(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type=DEVICE)
    def backward(ctx, output_grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.func(x)
        y.backward(output_grad)
        return None, x.grad


reentrant = functools.partial(checkpoint, use_reentrant=True)
non_reentrant = functools.partial(checkpoint, use_reentrant=False)
CHECKPOINTS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "nested": lambda f, x: reentrant(lambda t: non_reentrant(f, t), x),
    "sequential": lambda f, x: checkpoint_sequential([f, torch.clone], 2, x, use_reentrant=True),
    "bound": lambda f, x: reentrant(bind(f), x),
    "a library's own": Recompute.apply,
}
each_checkpoint = pytest.mark.parametrize("run", CHECKPOINTS.values(), ids=CHECKPOINTS)


@each_checkpoint
@pytest.mark.parametrize("backward_in", [None, Policy()], ids=["no region", "another policy"])
def test_recomputation_has_the_policy(layer, x, run, backward_in):
    inputs = [x.requires_grad_(), layer.weight]
    # `linear` in float32, and the product in bfloat16.
    want = gradients(linear(layer, x, FP32).to(BF16) @ layer.weight.detach().to(BF16), inputs)
    with autocast(DEVICE, BF16, policy=PRECISE):
        y = run(lambda t: layer(t) @ layer.weight.detach(), x)
    with autocast(DEVICE, BF16, policy=backward_in) if backward_in else contextlib.nullcontext():
        y.float().sin().sum().backward()
        assert layer(x).dtype == (BF16 if backward_in else FP32)
    assert_same([t.grad for t in inputs], want)


@each_checkpoint
def test_recomputation_has_our_default_table(run):
    rnn, x = nn.LSTM(4, 4), torch.randn(3, 2, 4, requires_grad=True)
    (want,) = gradients(copy.deepcopy(rnn).to(BF16)(x.to(BF16))[0], [x])
    with autocast(DEVICE, BF16):
        y = run(lambda t: rnn(t)[0], x)
    y.float().sin().sum().backward()
    assert_same(x.grad, want)


def test_under_transforms(layer, x):
    @autocast(DEVICE, BF16, policy=PRECISE)
    def loss(row):
        return non_reentrant(lambda t: layer(t).sin(), row).sum()

    assert_close(
        vmap(grad(loss))(x), torch.autograd.grad(layer(x.requires_grad_()).sin().sum(), x)[0]
    )


@each_checkpoint
def test_a_failed_recomputation_leaves_no_policy_behind(layer, x, run):
    def once(t):
        calls.pop()
        return layer(t)

    calls = [1]
    with autocast(DEVICE, BF16, policy=PRECISE):
        y = run(once, x.requires_grad_())
    with pytest.raises(IndexError):
        y.sum().backward()
    with torch.autocast(DEVICE, BF16):
        assert layer(x).dtype == BF16


@each_checkpoint
def test_the_graph_is_freed_without_the_cycle_collector(layer, run):
    x = torch.randn(3, 6, requires_grad=True)
    alive = weakref.ref(x)
    gc.disable()
    try:
        with autocast(DEVICE, BF16):
            run(layer, x)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_function_made_outside_every_region_is_untouched(x):
    class Plain(torch.autograd.Function):
        forward = staticmethod(lambda ctx, t: t * 2)

    with autocast(DEVICE, BF16):
        pass
    assert vars(Plain.apply(x.requires_grad_()).grad_fn) == {}


@each_checkpoint
def test_a_hook_in_the_recomputed_graph_may_switch_autocast_on(layer, x, run):
    def hook(_):
        with torch.autocast(DEVICE, BF16):
            seen.append((x @ x.T).dtype)

    def block(t):
        hidden = layer(t)
        if hidden.requires_grad:
            hidden.register_hook(hook)
        return hidden.sin()

    seen = []
    with autocast(DEVICE, BF16):
        y = run(block, x.clone().requires_grad_())
    y.sum().backward()
    assert seen == [BF16]


@pytest.mark.parametrize("run", [reentrant, non_reentrant], ids=["reentrant", "non-reentrant"])
@pytest.mark.parametrize("where", ["around", "inside"])
def test_with_compiled_code(layer, x, run, where):
    def compiled(func):
        return torch.compile(func, backend="aot_eager")

    def block(t):
        return layer(t).sin()

    torch.compiler.reset()
    want = gradients(block(x.requires_grad_()), [layer.weight])
    with autocast(DEVICE, BF16, policy=PRECISE):
        y = compiled(lambda t: run(block, t))(x) if where == "around" else run(compiled(block), x)
    y.sin().sum().backward()
    assert_close((layer.weight.grad,), want)


@pytest.mark.parametrize("saved", ["_to_copy", "addmm", "_to_copy addmm t view"])
def test_a_selective_checkpoint_may_save_casts(saved):
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    operators = [getattr(torch.ops.aten, name).default for name in saved.split()]
    contexts = functools.partial(create_selective_checkpoint_contexts, operators)
    with autocast(DEVICE, BF16):
        for _ in range(2):
            layer(x)  # The cache now has casts that the recomputation would not find.
        y = checkpoint(
            lambda x: layer(layer(x).tanh()), x, use_reentrant=False, context_fn=contexts
        )
    want = linear(layer, linear(layer, x).tanh())
    assert_same(gradients(y, layer.parameters()), gradients(want, layer.parameters()))
