"""autograd.Function and custom_op. Most backwards here are wrong on purpose, to show who ran."""

import numpy
import pytest
import torch
from devices import from_numpy
from oracles import check_gradients, check_map, gradient, jacobian, loop, message_of
from torch.autograd import Function
from torch.testing import assert_close

from torchext import functionalize, grad, jacfwd, jacrev, jvp, loop_fallback, vmap

pytestmark = pytest.mark.usefixtures("no_loop")


class OldStyle(Function):
    @staticmethod
    def forward(ctx, x, w, scale):
        ctx.save_for_backward(x, w)
        ctx.scale, ctx.sign = scale, x.sign()
        return x * w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g * w.cos() * ctx.scale * ctx.sign, g * x * x, None


class NewStyle(Function):
    @staticmethod
    def forward(x, w, scale=2.0):
        return (x * w).exp(), x.argmax(), "note"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])
        ctx.scale = inputs[2]

    @staticmethod
    def backward(ctx, g, *_):
        (y,) = ctx.saved_tensors
        return g * y * ctx.scale, g * y.sin(), None


class Clipped(Function):
    """Returns its input, and has a backward that is not linear."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return g / (1 + g.norm())


class Incremented(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.add_(1)

    @staticmethod
    def backward(ctx, g):
        return g * 3


@torch.library.custom_op("torchext_test::product", mutates_args=())
def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return from_numpy(x.numpy(force=True) * w.numpy(force=True))


product.register_autograd(
    lambda ctx, g: (g * ctx.saved_tensors[1].cos(), g * ctx.saved_tensors[0] ** 2),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
product.register_vmap(lambda info, in_dims, x, w: (product(*torch.broadcast_tensors(x, w)), 0))

# Taken before any transform has run, as modules do at import.
old_style = OldStyle.apply

LINEAR = {
    "old": lambda x, w: old_style(x, w, 3.0),
    "new": lambda x, w: NewStyle.apply(x, w)[0],
    "in place": lambda x, w: Incremented.apply(x * w),
    "custom_op": product,
}
ALL = LINEAR | {"identity": lambda x, w: Clipped.apply(w) * Clipped.apply(x)}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("func", LINEAR.values(), ids=LINEAR)
@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, -1)])
def test_under_and_after_vmap(func, in_dims):
    args = [randn(3) if dim is None else randn(3, 3) for dim in in_dims]
    check_map(func, *args, in_dims=in_dims)
    check_gradients(func, *args, in_dims=in_dims)


def test_a_backward_that_is_not_linear_sees_one_example():
    check_gradients(lambda x: Clipped.apply(x) * 5, randn(4, 3))


@pytest.mark.parametrize("func", ALL.values(), ids=ALL)
def test_every_level_of_a_nested_derivative(func):
    x = randn(3)

    def scalar(t):
        return func(t, t.sin()).sin().sum()

    assert_close(jacrev(grad(scalar))(x), jacobian(gradient(scalar))(x))
    assert_close(grad(functionalize(scalar))(x), gradient(scalar)(x))

    def mapped(vmap):
        return lambda t: vmap(vmap(scalar))(t).sin().sum()

    batch = randn(2, 2, 3)
    if func is not product:  # Its toy rule does not line up two batch dimensions.
        assert_close(jacrev(mapped(vmap))(batch), gradient(mapped(loop))(batch))


@pytest.mark.parametrize("name", ["old", "new", "custom_op"])
def test_a_tangent_follows_from_the_backward(name):
    x, w = randn(3), randn(3)
    assert_close(jacfwd(lambda t: LINEAR[name](t, w))(x), jacobian(lambda t: LINEAR[name](t, w))(x))
    batch = randn(2, 3)

    def rows(vmap):
        return lambda t: vmap(lambda row: LINEAR[name](row, t))(batch)

    assert_close(jvp(rows(vmap), (w,), (x,))[1], jacobian(rows(loop))(w) @ x)


def test_its_own_jvp_is_used_at_every_level():
    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_forward(x)
            return x * x

        @staticmethod
        def jvp(ctx, t):
            return t * ctx.saved_tensors[0].sin()

    x = randn(2)
    assert_close(vmap(jacfwd(Square.apply))(x), x.sin())
    assert_close(vmap(jacfwd(jacfwd(Square.apply)))(x), x.cos())


class Sorted(Function):
    """Its forward and backward need raw memory."""

    @staticmethod
    def forward(x):
        order = numpy.argsort(x.detach().cpu().numpy())
        return from_numpy(numpy.take_along_axis(x.detach().cpu().numpy(), order, -1)), from_numpy(
            order
        )

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1])

    @staticmethod
    def backward(ctx, g, _):
        inverse = numpy.argsort(ctx.saved_tensors[0].cpu().numpy())
        return from_numpy(numpy.take_along_axis(g.detach().cpu().numpy(), inverse, -1))


def test_numpy_runs_per_example():
    with loop_fallback("allow"):
        check_gradients(lambda x: Sorted.apply(x)[0], randn(5, 3))
    assert "read" in message_of(vmap(Sorted.apply), randn(5, 3))


def test_a_backward_out_of_sight_gives_no_tangent():
    assert "has no forward-mode derivative" in message_of(
        jvp, lambda x: Sorted.apply(x)[0], (randn(3),), (randn(3),)
    )


def test_its_own_vmap_is_used():
    class Ruled(Sorted):
        @staticmethod
        def backward(ctx, g, _):
            return g.gather(-1, ctx.saved_tensors[0].argsort())

        @staticmethod
        def vmap(info, in_dims, x):
            return Ruled.apply(x), (0, 0)

    check_gradients(lambda x: Ruled.apply(x)[0], randn(5, 3))
    check_map(vmap(Ruled.apply), randn(2, 5, 3))


def test_a_function_as_an_autograd_kernel(define):
    op = define("kernel(Tensor x, Tensor w) -> Tensor", lambda x, w: x * w)
    define.library.impl("kernel", LINEAR["old"], "Autograd")
    check_gradients(op, randn(4, 3), randn(3), in_dims=(0, None))


def test_the_tangent_of_a_written_input_follows_from_the_backward():
    x = randn(3)
    assert_close(jacfwd(lambda x: Incremented.apply(x.sin()))(x), (3 * x.cos()).diag())


def test_the_tangent_of_an_input_returned_as_it_is_follows_from_the_backward():
    class Reversed(Clipped):
        @staticmethod
        def backward(ctx, g):
            return -3 * g

    x = randn(3)
    assert_close(jacfwd(lambda x: Reversed.apply(x) + x)(x), -2 * torch.eye(3, dtype=x.dtype))


def test_keywords_take_their_positions():
    class Scaled(Function):
        @staticmethod
        def forward(ctx, x, w, unused=None, *, named=None):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, g):
            return tuple(g * saved.cos() for saved in ctx.saved_tensors)

    x, w = randn(3), randn(3)
    if torch.__version__ < "2.13":
        assert "no keyword" in message_of(grad(lambda x: Scaled.apply(x, w=w).sum()), x)
        return
    assert_close(grad(lambda w: Scaled.apply(x, w=w).sum())(w), w.cos())
    assert "`named` has no position" in message_of(vmap(lambda x: Scaled.apply(x, w, named=x)), x)


@pytest.mark.skipif(not hasattr(Function, "boxed_grads_call"), reason="torch is too old for it")
def test_a_backward_that_takes_its_gradients_in_a_list():
    class Boxed(Function):
        boxed_grads_call = True

        @staticmethod
        def forward(ctx, x):
            return x.sin(), x.cos()

        @staticmethod
        def backward(ctx, grads):
            return 2 * grads.pop() + grads.pop()

    check_gradients(lambda x: torch.mul(*Boxed.apply(x)), randn(2, 3))


@pytest.mark.skipif(
    not hasattr(Function, "set_output_grad_dtype"), reason="torch is too old for it"
)
def test_gradient_buffers_and_declared_gradient_dtypes():
    class Declared(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_output_grad_dtype(torch.float32)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            assert g.dtype == torch.float32 and ctx.input_grad_buffers == (None,)
            return 2 * g.double()

    x = randn(2, 3)
    assert_close(vmap(grad(lambda x: Declared.apply(x).sum()))(x), torch.full_like(x, 2))


def test_too_few_gradients():
    class Short(OldStyle):
        @staticmethod
        def backward(ctx, g):
            return g

    assert "returned 1 gradients for 3 inputs" in message_of(
        grad(lambda x: Short.apply(x, x, 1).sum()), randn(2)
    )


def test_a_backward_that_is_differentiable_once_gives_no_tangent():
    class Once(OldStyle):
        backward = staticmethod(torch.autograd.function.once_differentiable(OldStyle.backward))

    x = randn(2)
    assert "has no forward-mode" in message_of(jvp, lambda t: Once.apply(t, t, 1), (x,), (x,))


def test_a_tensor_kept_as_an_attribute():
    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return x * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g * ctx.x

    x = randn(2)
    assert_close(vmap(jacfwd(jacfwd(Square.apply)))(x), torch.full_like(x, 2))


def test_writing_into_a_view_of_a_tensor_made_inside():
    class Added(Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.mark_dirty(a)
            return a.add_(b)

        @staticmethod
        def backward(ctx, g):
            return g, 5 * g

    def func(x):
        table = torch.zeros(2, dtype=x.dtype)
        Added.apply(table[:1], x)
        return table + x

    check_gradients(func, randn(3, 1))
