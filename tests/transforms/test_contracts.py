"""Smaller promises of torch's that programs lean on."""

import concurrent.futures
import gc

import pytest
import torch
from expecttest import assert_expected_inline
from oracles import check_transforms, difference, gradient, jacobian, loop, message_of
from torch.testing import assert_close

import torchext
from torchext import grad, hessian, jacfwd, jacrev, jvp, vmap


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_torch_func_exports_nothing_that_we_lack():
    public = {name for name in dir(torch.func) if callable(getattr(torch.func, name))}
    assert public - set(torchext.__all__) == set()
    norm = torchext.replace_all_batch_norm_modules_(torch.nn.BatchNorm1d(3).double())
    x, seen = randn(2, 4, 3), []
    assert_close(vmap(norm)(x), loop(norm)(x))
    vmap(lambda row: seen.append(torchext.debug_unwrap(row)) or row)(x)
    assert_close(seen, [x])


def test_a_rule_from_torch_library(define, no_loop):
    twice = define("twice(Tensor x) -> Tensor", lambda x: x * 2).default
    x = randn(2, 3)
    assert "no batching rule" in message_of(vmap(twice), x)
    sizes = []

    @torch.library.register_vmap(twice, lib=define.library)
    def rule(info, in_dims, x):
        sizes.append(info.batch_size)
        return twice(x), in_dims[0]

    assert_close(vmap(vmap(twice))(x), 2 * x)
    assert sizes == [3, 2]


# ---- Writing into what is not differentiated


def fill(x, scratch):
    earlier = scratch[0]
    scratch[1:] = x[1:].sin()
    scratch.mul_(x)
    return scratch.square().sum() + earlier


@pytest.mark.parametrize(
    "ours, plain",
    [
        (grad, gradient),
        (jacfwd, gradient),
        (hessian, lambda f: jacobian(gradient(f))),
        (lambda f: jacrev(grad(f)), lambda f: jacobian(gradient(f))),
    ],
)
def test_a_write_into_another_argument(ours, plain):
    x, scratch = randn(3), torch.ones(3).double()
    assert_close(ours(fill)(x, scratch), plain(lambda x: fill(x, torch.ones_like(x)))(x))
    fill(x, written := torch.ones_like(x))
    assert_close(scratch, written)
    assert not scratch.requires_grad


def test_a_write_into_a_mapped_argument_or_a_captured_tensor():
    x, outside = randn(4, 3), torch.ones(3).double()
    want = loop(gradient(lambda x: fill(x, torch.ones_like(x))))(x)
    assert_close(vmap(grad(fill))(x, torch.ones_like(x)), want)
    assert_close(grad(lambda x: fill(x, outside))(x[0]), want[0])


# ---- A Function's ctx


def test_what_a_ctx_has():
    seen = []

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, number, factor):
            ctx.save_for_backward(factor)
            ctx.note, ctx.metadata["number"] = "kept", number
            ctx.register_prehook(lambda grads: (grads[0] * 2,))
            ctx.register_hook(lambda results, grads: (results[0] + grads[0], results[1]))
            ctx.register_hook(lambda *_: 1 / 0).remove()
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            with pytest.warns(DeprecationWarning):
                (factor,) = ctx.saved_variables
            edges = [node is not None for node, _ in ctx.next_functions]
            seen.append((ctx.name(), ctx.metadata, ctx.requires_grad, edges))
            ctx.maybe_clear_saved_tensors()
            return grad * factor, None, None

    def loss(x):
        y = Scale.apply(x, 7, torch.tensor(3.0).double())
        assert y.grad_fn.note == "kept"
        return y.sin().sum()

    x = randn(2, 3)
    assert_close(vmap(grad(loss))(x), loop(gradient(loss))(x))
    assert len(seen) == 3 and seen[0] == seen[1]


class AddToRows(torch.autograd.Function):
    """Its backward leaves the sum over rows to torch, and skips what it thinks is not needed."""

    @staticmethod
    def forward(ctx, rows, bias):
        ctx.wanted = ctx.needs_input_grad
        return rows + bias

    @staticmethod
    def backward(ctx, grad):
        return tuple(grad if wanted else None for wanted in ctx.wanted)


def test_a_backward_may_return_a_broadcast_gradient():
    # As many rows as examples, so that summing the wrong dimension would go unnoticed.
    rows = randn(4, 3)
    check_transforms(lambda bias: AddToRows.apply(rows, bias), randn(3), lambda bias: rows + bias)


def test_a_tangent_of_the_whole_norm():
    x, direction = randn(2, 2, 3)
    for order in (1, 2, 3):
        norm = lambda t, order=order: torch.ops.aten.norm.Scalar(t, order)  # noqa: E731
        assert_close(jvp(norm, (x,), (direction,))[1], difference(norm, x, direction))


# ---- Lifetimes and threads


def test_a_constant_may_be_all_that_keeps_another_wrapper_alive():
    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.kept = [torch.ones(3) for _ in range(50)]
            return x * 2

    weight, held = torch.ones(3, requires_grad=True), []

    def func(x):
        held.append(Keeps.apply(weight).detach())
        return x + held[-1]

    for _ in range(20):
        assert_close(vmap(func)(torch.ones(2, 3)), torch.full((2, 3), 3.0))
    gc.collect()
    assert_close(torch.stack(held), torch.full((20, 3), 2.0))


def test_another_thread_gets_a_clear_error():
    def func(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sum, x).result()

    x = torch.ones(2)
    assert_expected_inline(
        message_of(vmap(func), x),
        """RuntimeError: vmap: a tensor of this transform was used where the transform does not apply. If that is another thread, call the transform on that thread, or hand it torchext.debug.unwrap(tensor). If it is a batching rule or an operator's kernel, pass the tensor as an argument.""",
    )
    assert "another thread" in message_of(grad(func), x)
    assert "another thread" in message_of(jvp, func, (x,), (x,))
