"""Ways in which a derivative could be lost or wrong without a word."""

import numpy as np
import pytest
import torch
from devices import from_numpy, on_the_device
from expecttest import assert_expected_inline
from oracles import OwnCheckpoint, gradient, loop, message_of, parameters_of
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchext
from torchext import functionalize, grad, jacfwd, jacrev, jvp, vmap


class Recompute(torch.autograd.Function):
    """As adjoint solvers are written: the backward calls `func` again, and differentiates that."""

    @staticmethod
    def forward(ctx, func, x, *params):
        ctx.func = func
        ctx.save_for_backward(x, *params)
        return func(x)

    @staticmethod
    def backward(ctx, grad):
        x, *params = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return None, *torch.autograd.grad(
                ctx.func(x), (x, *params), grad, materialize_grads=True
            )


class Block(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.inner, self.call = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), call

    def forward(self, x):
        return self.call(self.inner, x).square().sum()


def direct(module, x):
    return module(x)


def adjoint(module, x):
    return Recompute.apply(module, x, *module.parameters())


def reentrant(module, x):
    return checkpoint(module, x, use_reentrant=True)


@pytest.mark.parametrize("call", [torchext.functional_call, torch.func.functional_call])
class TestBackwardThatCallsTheModule:
    def losses(self, call, how):
        return [lambda p, x, b=block: call(b, p, (x,)) for block in (Block(how), Block(direct))]

    def test_under_derivatives(self, call, each_way):
        loss, plain = self.losses(call, adjoint)
        params, xs = parameters_of(Block(direct)), torch.randn(4, 3)
        expected = loop(gradient(plain), (None, 0))(params, xs)
        assert_close(grad(loss)(params, xs[0]), gradient(plain)(params, xs[0]))
        assert_close(jacrev(loss)(params, xs[0]), gradient(plain)(params, xs[0]))
        assert_close(vmap(grad(loss), (None, 0))(params, xs), expected)
        summed = grad(lambda p: vmap(loss, (None, 0))(p, xs).sum())(params)
        assert_close(summed, {name: each.sum(0) for name, each in expected.items()})

    @pytest.mark.parametrize("how", [adjoint, reentrant])
    @pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
    def test_after_vmap(self, call, how, in_dims):
        def gradients(mapping, loss):
            torch.manual_seed(0)

            def make(shape, dim):
                return torch.randn((4,) * (dim == 0) + shape, requires_grad=True)

            shapes = {"inner.0.weight": (3, 3), "inner.0.bias": (3,)}
            params = {name: make(shape, in_dims[0]) for name, shape in shapes.items()}
            x = make((3,), in_dims[1])
            mapping(loss, in_dims)(params, x).sum().backward()
            return [t.grad for t in (x, *params.values())]

        loss, plain = self.losses(call, how)
        assert_close(gradients(vmap, loss), gradients(loop, plain))


class TestBackwardThatCallsAClosure:
    @staticmethod
    def loss(w):
        return Recompute.apply(lambda x: (w * x).sin(), torch.ones(3), w).sum()

    def test_after_vmap(self):
        w = torch.randn(2, 3, requires_grad=True)
        assert_close(torch.autograd.grad(vmap(self.loss)(w).sum(), w)[0], w.cos())

    def test_under_grad(self):
        assert_expected_inline(
            message_of(grad(self.loss), torch.ones(3)),
            """RuntimeError: torchext: a gradient was asked for a tensor of a transform that has ended, and would be lost. If an autograd.Function's backward computes its forward again, let it use `x = x.detach().requires_grad_()` of its saved inputs, or a module whose parameters functional_call has set, and not tensors from a closure.""",
        )


def with_backward(backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            return w * 1

    Custom.backward = staticmethod(lambda ctx, grad: on_the_device(backward)(grad))
    return Custom.apply


def logged(grad):
    assert grad.isfinite().all() and grad.norm().item() >= 0
    return grad


class TestFunctionOnSharedInputs:
    @staticmethod
    def gradient(mapping, backward, size=4):
        w, xs = torch.ones(3, requires_grad=True), torch.linspace(-1, 3, size * 3).view(size, 3)
        function = with_backward(backward)
        return torch.autograd.grad(mapping(lambda x: function(w) * x)(xs).sum(), w)

    @pytest.mark.parametrize(
        "backward",
        [
            lambda g: g,
            lambda g: -0.5 * g + g.flip(0) / 3,
            lambda g: torch.where(torch.arange(3) > 0, g, 0),
            lambda g: g.clone().masked_fill_(torch.arange(3) > 1, 0),
            lambda g: torch.zeros(3).index_add_(0, torch.tensor([0, 0, 1]), g),
            lambda g: torch.ops.aten.tanh_backward(g, torch.full((3,), 0.5)),
            lambda g: torch.ones(3, 3) @ g - g.mean(),
            lambda g: g + torch.ones(3) * 0,
            lambda g: from_numpy(g.cpu().numpy() * 2),
            logged,
        ],
    )
    def test_a_linear_backward_is_right(self, backward):
        assert_close(self.gradient(vmap, backward), self.gradient(loop, backward))

    @pytest.mark.parametrize(
        "backward",
        [
            lambda g: g.clamp(-1, 1),
            lambda g: g.clone().clamp_(-1, 1),
            lambda g: g.sign(),
            lambda g: g * g,
            lambda g: g * (g > 0),
            lambda g: g / g.norm(),
            lambda g: g / g.norm().item(),
            lambda g: g + 0.1,
            lambda g: torch.ones(3),
            lambda g: from_numpy(np.clip(g.cpu().numpy(), -1, 1)),
        ],
    )
    def test_any_other_raises(self, backward):
        assert "is not linear" in message_of(self.gradient, vmap, backward)
        assert_close(self.gradient(vmap, backward, 1), self.gradient(loop, backward, 1))

    def test_a_linear_backward_runs_once_on_the_sum(self):
        shapes = []
        self.gradient(vmap, lambda g: (shapes.append(g.shape), g * 2)[1])
        assert shapes == [(3,)]

    def test_under_grad(self):
        clip, xs = with_backward(lambda g: g.clamp(-1, 1)), torch.full((4,), 3.0)

        def each(w, x):
            return clip(w) * x

        assert_close(vmap(grad(each), (None, 0))(torch.ones(()), xs), torch.ones(4))

        def total(w):
            return vmap(each, (None, 0))(w, xs).sum()

        assert_expected_inline(
            message_of(grad(total), torch.ones(())),
            """RuntimeError: vmap: Custom was applied to tensors that all examples share, so a backward pass outside the vmap has only their summed gradient for it, and its backward is not linear. Apply it before the vmap to give it that sum. To give it each example's gradient, map its input (expand it first), or take the gradient inside the vmap.""",
        )


def test_numpy_under_forward_mode():
    f, x = lambda x: from_numpy(x.cpu().numpy() ** 2), torch.ones(3)
    assert_expected_inline(
        message_of(jvp, f, (x,), (x,)),
        """RuntimeError: numpy() was called on a tensor that is being differentiated, and NumPy would lose its derivative. Use torch operators, or tensor.detach().numpy() for a constant.""",
    )
    assert "NumPy would lose" in message_of(jacfwd(f), x)


def test_no_grad_does_not_stop_forward_mode():
    x = torch.randn(3)
    assert_close(jacfwd(torch.no_grad()(torch.sin))(x), x.cos().diag())


def test_tracing_inside_a_transform():
    def linearized(x):
        return torch.func.linearize(torch.sin, x)[1](torch.ones_like(x))

    assert_expected_inline(
        message_of(vmap(linearized), torch.ones(2, 3)),
        """RuntimeError: vmap: a function cannot be traced inside a transform, as make_fx and torch.func.linearize do. Trace the transformed function from outside, or use torchext.jvp in place of linearize.""",
    )

    def traced(x):
        return make_fx(lambda t: t.sin())(x)(x * 2).sum()

    for transform in (grad, jacfwd, functionalize):
        assert "cannot be traced inside" in message_of(transform(traced), torch.ones(3))


def into_a_literal(x):
    total = torch.tensor([0.0, 1.0, 2.0])
    total[1:] += x[1:] * 3
    return total.square().sum()


def under_no_grad(x):
    y = x * 2
    with torch.no_grad():
        y[1:].mul_(3)
    return y.square().sum()


def through_detach(x):
    y = x * 2
    y.detach()[1:].mul_(3)
    return y.square().sum()


def through_data(x):
    y = x * 2
    y.data.add_(x)
    return (y.square() * x.data).sum()


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def by_a_function(x):
    y = x * 2
    Triple.apply(y[1:])
    return y.square().sum()


class TestFunctionalize:
    @pytest.mark.parametrize("f", [into_a_literal, under_no_grad, through_detach, through_data])
    def test_writes_keep_the_history_that_they_keep_without_it(self, f):
        xs = torch.randn(2, 3)
        assert_close(grad(functionalize(f))(xs[0]), gradient(f)(xs[0]))
        assert_close(gradient(functionalize(f))(xs[0]), gradient(f)(xs[0]))
        assert_close(vmap(grad(functionalize(f)))(xs), loop(gradient(f))(xs))
        assert_close(jacfwd(functionalize(f))(xs[0]), jacfwd(f)(xs[0]))

    @pytest.mark.parametrize("f", [under_no_grad, through_detach])
    def test_keeping_it_leaves_no_write_in_a_trace(self, f):
        x = torch.randn(3, requires_grad=True)
        graph = make_fx(lambda x: functionalize(f)(x))(x)
        calls = [node.target for node in graph.graph.nodes if node.op == "call_function"]
        assert not any(op._schema.is_mutable for op in calls)
        assert_close(graph(x), f(x))
        assert_close(make_fx(lambda x: grad(functionalize(f))(x))(x)(x), gradient(f)(x))

    def test_a_function_that_writes_to_a_view(self):
        x, f = torch.randn(3), functionalize(by_a_function)
        assert_close(grad(f)(x), gradient(by_a_function)(x))
        assert_close(gradient(f)(x), gradient(by_a_function)(x))
        assert "Triple writes to a view" in message_of(jacfwd(f), x)

    def test_history_written_into_a_detached_tensor(self):
        def f(x):
            return (x * 2).detach().add_(x).sum()

        assert_expected_inline(
            message_of(grad(functionalize(f)), torch.ones(3)),
            """RuntimeError: functionalize: a value that is being differentiated was written into a result of detach() or .data, which cannot carry its derivative here. Write into a detach().clone(), or write a .detach()ed value.""",
        )

    def test_a_captured_alias_shows_the_writes_to_an_argument(self):
        def results(transform):
            whole = torch.arange(4.0)

            def f(part):
                seen = [whole * 1]
                for _ in range(2):
                    part.mul_(2)
                    seen.append(whole * 1)
                whole[:2].add_(1)
                return seen

            return transform(f)(whole[2:]), whole

        assert_close(results(functionalize), results(lambda f: f))

    def test_a_write_to_an_argument_and_then_to_its_captured_alias(self):
        x = torch.ones(3)
        f = functionalize(lambda t: (t.mul_(2), x.add_(1)))
        assert_expected_inline(
            message_of(f, x),
            """RuntimeError: functionalize: the function writes to an argument, and then aten::add_.Tensor writes to a captured tensor that shares its memory. Make both writes through the argument, or pass a clone().""",
        )

    def test_many_views_of_one_buffer(self):
        flat, f = torch.zeros(40), functionalize(lambda ts: [t.add_(1) for t in ts])
        f(flat.split(2))
        assert_close(flat, torch.ones(40))
        assert "shares memory" in message_of(f, [*flat.split(2), flat[7:8]])


class TestHooksInNestedDerivatives:
    @staticmethod
    def f(x):
        y = x.sin()
        y.register_hook(lambda grad: grad * 2)
        return y.pow(3).sum()

    def test_they_run_in_every_pass(self):
        x = torch.randn(3)

        def twice(outer, inner):
            return outer(lambda x: inner(self.f)(x).square().sum())

        expected = twice(gradient, gradient)(x)
        assert_close(twice(grad, grad)(x), expected)
        assert_close(twice(gradient, grad)(x), expected)
        assert_close(vmap(twice(grad, grad))(x[None])[0], expected)

    def test_before_a_write(self):
        def f(x):
            y = x.sin()
            y.register_hook(lambda grad: grad * 2)
            return y.mul_(3).pow(3).sum()

        twice, x = lambda of: of(lambda x: of(f)(x).sum()), torch.randn(3)
        assert_close(twice(grad)(x), twice(gradient)(x))


class TestCapturedTensorsInsideGrad:
    def test_backward_reaches_them(self):
        def results(transform):
            w = torch.arange(3.0).requires_grad_()

            def f(x):
                z = x.detach().requires_grad_()
                (z * w).sin().sum().backward()
                return (x * z.grad).sum()

            return transform(f)(torch.ones(3)), w.grad

        assert_close(results(grad), results(gradient))
        assert_close(results(lambda f: vmap(grad(f)))[1], results(lambda f: loop(gradient(f)))[1])
        assert_close(results(lambda f: grad(lambda x: grad(f)(x).sum()))[1], results(gradient)[1])

    def test_autograd_grad_refuses_them(self):
        w = torch.ones(3, requires_grad=True)

        def f(x):
            return torch.autograd.grad((x * w).sum(), w, materialize_grads=True)[0].sum()

        assert_expected_inline(
            message_of(grad(f), torch.ones(3)),
            """RuntimeError: grad: torch.autograd.grad, or a backward() with create_graph=True, reaches a tensor from outside the function, which is a constant inside it. Start a graph with `x = x.detach().requires_grad_()`, or nest another grad.""",
        )


class TestBackwardOnRowsWithHistory:
    """Large enough that one pass serves all the examples."""

    @staticmethod
    def inputs():
        torch.manual_seed(0)
        return torch.randn(200, 32).double(), torch.randn(32).double().requires_grad_()

    def test_leaves_get_the_sum(self):
        def f(row):
            (row * w).square().sum().backward()
            return row.detach()

        xs, w = self.inputs()
        vmap(f)((xs * w).sin())
        assert_close(w.grad, gradient(lambda w: ((xs * w).sin() * w).square().sum())(w))

    def test_a_leaf_shows_each_example_its_own(self):
        def f(row):
            row.square().sum().backward(retain_graph=True)
            return w.grad.clone()

        xs, w = self.inputs()
        expected = loop(lambda x: gradient(lambda w: (x * w).sin().square().sum())(w))(xs)
        assert_close(vmap(f)((xs * w).sin()), expected)
        assert_close(w.grad, expected.sum(0))

    def test_a_hook_on_the_way_sees_each_example(self):
        def total(mapping):
            xs, w = self.inputs()
            scale = w + 1
            scale.register_hook(lambda grad: grad.clamp(-1, 1))
            mapping(lambda row: (row.square().sum().backward(), row)[1])(xs + scale)
            return w.grad

        assert_close(total(vmap), total(loop))


class OpaqueProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return from_numpy(x.detach().cpu().numpy() * w.detach().cpu().numpy())

    @staticmethod
    def backward(ctx, gradient):
        return tuple(gradient * x for x in reversed(ctx.saved_tensors))


class AfterFrozenEmbedding(nn.Module):
    def __init__(self, call):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.call = nn.Embedding(9, 3).requires_grad_(False), call
        self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, tokens):
        return self.head(self.call(self.body, self.embed(tokens).requires_grad_())).sin().sum()


class TestReentrantCheckpoint:
    rows = torch.arange(8).view(4, 2)

    def loss_and_params(self, call):
        model = AfterFrozenEmbedding(call)
        params = {k: p.detach() for k, p in model.named_parameters() if p.requires_grad}
        return lambda p, row: torchext.functional_call(model, p, (row,)), params

    def test_under_derivatives(self, each_way):
        (loss, params), (plain, _) = map(self.loss_and_params, (reentrant, direct))
        want = loop(gradient(plain), (None, 0))(params, self.rows)
        assert_close(vmap(grad(loss), (None, 0))(params, self.rows), want)
        total = {name: each.sum(0) for name, each in want.items()}
        assert_close(torchext.clipped_grad(loss, 1e9, (None, 0))(params, self.rows), total)
        assert_close(grad(lambda p: vmap(loss, (None, 0))(p, self.rows).sum())(params), total)
        slope = torchext.jvp(lambda p: loss(p, self.rows[0]), (params,), (params,))[1]
        assert_close(slope, sum((want[name][0] * params[name]).sum() for name in params))

    @pytest.mark.parametrize("call", [reentrant, OwnCheckpoint.apply])
    @pytest.mark.parametrize("how", ["after", "inside", "ensemble"])
    def test_with_backward(self, call, how):
        model, plain = AfterFrozenEmbedding(call), AfterFrozenEmbedding(direct)
        loop(plain)(self.rows).sum().backward()
        if how == "after":
            vmap(model)(self.rows).sum().backward()
        elif how == "inside":
            vmap(lambda row: model(row).backward())(self.rows)
        else:
            (model := torchext.Ensemble([model] * 4, in_dims=0))(self.rows).sum().backward()
        got = model.body.weight.grad
        assert_close(got.sum(0) if how == "ensemble" else got, plain.body.weight.grad)

    @pytest.mark.parametrize("after_a_layer", [False, True])
    def test_another_librarys_under_a_derivative(self, after_a_layer):
        def call(body, x):
            return OwnCheckpoint.apply(body, body(x) if after_a_layer else x)

        loss, params = self.loss_and_params(call)
        for transform, rows in (
            (grad(loss), self.rows[0]),
            (vmap(grad(loss), (None, 0)), self.rows),
        ):
            with pytest.raises(RuntimeError, match="would be lost"):
                transform(params, rows)
        with pytest.raises(RuntimeError, match="would be lost"):
            torchext.jvp(lambda p: loss(p, self.rows[0]), (params,), (params,))

    @pytest.mark.parametrize("after_a_layer", [False, True])
    def test_another_librarys_that_is_not_given_the_module(self, after_a_layer):
        def call(body, x):
            class Closed(OwnCheckpoint):
                @staticmethod
                def forward(ctx, _, x):
                    return OwnCheckpoint.forward(ctx, body, x)

            return Closed.apply(None, body(x) if after_a_layer else x)

        loss, params = self.loss_and_params(call)
        with pytest.raises(RuntimeError, match="would be lost"):
            grad(loss)(params, self.rows[0])

    @pytest.mark.parametrize(
        "use",
        [
            lambda x, w: x * torch.zeros(3).index_put_((torch.arange(3),), w),
            lambda x, w: OpaqueProduct.apply(x, w),
            lambda x, w: (x * w).sin().cos(),
            lambda x, w: vmap(torch.mul)(x, w),
        ],
    )
    @pytest.mark.parametrize(
        "given", [lambda w: torch.ones(3, requires_grad=True), lambda w: w, lambda w: w[:]]
    )
    def test_another_librarys_however_it_reaches_the_tensor(self, use, given):
        with pytest.raises(RuntimeError, match="would be lost"):
            grad(lambda w: OwnCheckpoint.apply(lambda x: use(x, w), given(w)).sum())(torch.ones(3))

    @pytest.mark.parametrize(
        "start",
        [
            lambda x: x.clone().detach().requires_grad_(),
            lambda x: (x.detach() + torch.zeros_like(x) * x.new_ones(())).requires_grad_(),
            lambda x: (x.detach() * x.isfinite()).requires_grad_(),
        ],
    )
    def test_a_nested_pass_that_loses_nothing(self, start):
        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.sin() + torch.zeros_like(outer[-1])

            @staticmethod
            def backward(ctx, gradient):
                with torch.enable_grad():
                    (leaf := start(*ctx.saved_tensors)).sin().backward(gradient)
                return leaf.grad

        def func(x):
            outer.append(x * 2)
            return Sine.apply(x).sum()

        outer, x = [], torch.randn(4, 3)
        assert_close(grad(func)(x), x.cos())
        assert_close(vmap(grad(func))(x), x.cos())

    def test_another_librarys_that_captures_nothing(self):
        x = torch.randn(4, 3)
        assert_close(vmap(grad(lambda x: OwnCheckpoint.apply(torch.sin, x).sum()))(x), x.cos())

    @pytest.mark.parametrize("call", [reentrant, OwnCheckpoint.apply])
    def test_backward_from_the_value_of_a_derivative(self, call):
        model, plain = AfterFrozenEmbedding(call), AfterFrozenEmbedding(direct)
        plain(self.rows[0]).backward()
        torchext.vjp(lambda scale: model(self.rows[0]) * scale, torch.ones(()))[0].backward()
        assert_close(model.body.weight.grad, plain.body.weight.grad)


class Implicit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, root, residual):
        ctx.save_for_backward(root)
        return root.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None, -gradient / (2 * ctx.saved_tensors[0])


@torch.library.custom_op("lost_derivatives::implicit", mutates_args=())
def implicit(root: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return root.clone()


implicit.register_autograd(
    Implicit.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0])
)


class Dual(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = jvp = staticmethod(lambda ctx, x: x)


class TestRootUnderNoGrad:
    @staticmethod
    def root(a, hide=lambda x: x, in_place=False):
        x = a.detach() + 1
        with torch.no_grad():
            for _ in range(30):
                step = (x + a / x) / 2
                x = (x[:].copy_(step), x)[1] if in_place else step
        x = hide(x)
        return Implicit.apply(x.detach(), x * x - a)

    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
    @pytest.mark.parametrize("in_place", [False, True])
    def test_raises_until_it_is_detached(self, mode, in_place):
        a = torch.tensor([2.0, 3.0], dtype=torch.float64)
        assert_close(jacrev(self.root)(a).diag(), 0.5 / a.sqrt())
        with mode():
            with pytest.raises(RuntimeError, match="Detach what no_grad is to hide"):
                torchext.jacfwd(self.root)(a, lambda x: x, in_place)
            slopes = torchext.jacfwd(self.root)(a, torch.Tensor.detach, in_place)
        assert_close(slopes.diag(), 0.5 / a.sqrt())

    @pytest.mark.parametrize("between", [lambda x: x, Dual.apply, torch.no_grad()(Dual.apply)])
    @pytest.mark.parametrize("attach", [Implicit.apply, implicit])
    def test_by_any_route(self, between, attach):
        def root(a):
            x = between(torch.no_grad()(torch.sqrt)(a))
            return attach(x, x * x - a)

        a = torch.tensor([2.0, 3.0])
        with pytest.raises(RuntimeError, match="Detach what no_grad is to hide"):
            torchext.jvp(root, (a,), (a,))
        with pytest.raises(RuntimeError, match="Detach what no_grad is to hide"):
            torchext.jvp(lambda a: attach(a, torch.no_grad()(Dual.apply)(a)), (a,), (a,))

    def test_an_input_that_gets_no_gradient_may_come_from_it(self):
        def func(a):
            return Implicit.apply(torch.no_grad()(torch.sqrt)(a), -a)

        a = torch.tensor([2.0, 3.0])
        assert_close(torchext.jacfwd(func)(a).diag(), 0.5 / a.sqrt())

    def test_plain_forward_mode_needs_a_jvp_under_vmap_too(self):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has no jvp"):
            vmap(self.root)(forward_ad.make_dual(torch.ones(2), torch.ones(2)))

    def test_no_grad_elsewhere_is_harmless(self):
        def func(a):
            with torch.no_grad():
                other = a * 3
            return self.root(a, torch.Tensor.detach) + other

        a = torch.tensor([2.0, 3.0], dtype=torch.float64)
        assert_close(torchext.jacfwd(func)(a).diag(), 0.5 / a.sqrt() + 3)


def buffered_choice(x):
    factor = torch.tensor(0.5)
    if x > 0.5:
        factor = torch.tensor(2.0)
    buffer = torch.zeros(1, dtype=x.dtype)
    buffer[0] = x * factor
    return buffer[0]


class Choosing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * buffered_choice(*ctx.saved_tensors)


def with_a_hook(x):
    y = x * 3
    y.register_hook(lambda gradient: gradient * buffered_choice(x.detach()))
    return y


@pytest.mark.parametrize(
    "func",
    [
        Choosing.apply,
        lambda x: Choosing.apply(x * 2 if x > 0.2 else x),
        lambda x: checkpoint(lambda x: buffered_choice(x).sin(), x, use_reentrant=False),
        with_a_hook,
    ],
)
def test_a_backward_that_picks_a_constant_and_fills_a_buffer(func, no_loop):
    x = torch.linspace(0, 1, 16, dtype=torch.float64)
    want = loop(gradient(func))(x)
    assert_close(vmap(grad(func))(x), want)
    assert_close(vmap(gradient(func))(x), want)
    if func is not with_a_hook:  # Such a hook cannot branch after its vmap.
        assert_close(gradient(lambda x: vmap(func)(x).sum())(x), want)
