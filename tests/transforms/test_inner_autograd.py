"""Ordinary autograd inside and after a transform."""

import pytest
import torch
import torch.nn.functional as F
from devices import from_numpy, peak_bytes
from oracles import check_map, gradient, jacobian, loop, message_of
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from torchext import (
    autograd_fallback_mode,
    debug,
    functional_call,
    grad,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    loop_fallback,
    vmap,
)

pytestmark = pytest.mark.usefixtures("no_loop")


def grads_after(mapper, func, net, *args):
    net.zero_grad()
    mapper(func)(*args).sin().sum().backward()
    return [p.grad for p in net.parameters()]


class LargestResult(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.numel = max(self.numel, result.numel())
        return result


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 2


@pytest.mark.parametrize(
    "use",
    [
        lambda net, x: net(x),
        lambda net, x: net.weight @ x + net.bias,
        lambda net, x: net.weight @ torch.stack([x, x], 1) + net.bias[0],
        lambda net, x: Doubled.apply(net(x)),
    ],
)
def test_backward_afterwards_builds_no_per_example_weight_gradient(use):
    net, x = nn.Linear(20, 20), torch.randn(8, 20)
    with LargestResult() as largest:
        got = grads_after(vmap, lambda row: use(net, row), net, x)
    assert_close(got, grads_after(loop, lambda row: use(net, row), net, x))
    assert largest.numel == 20 * 20


def test_a_leaf_made_inside():
    def saliency(x):
        leaf = x.clone().requires_grad_()
        leaf.sin().sum().backward()
        leaf.square().sum().backward()
        return leaf.grad

    check_map(saliency, torch.randn(3, 2))
    check_map(vmap(saliency), torch.randn(2, 3, 2))


def test_a_parameter_made_inside_is_trained_by_a_later_backward():
    made, x = [], torch.randn(3, 2)
    vmap(lambda row: made.append(nn.Parameter(torch.ones(2))) or row * made[0])(x).sum().backward()
    assert_close(made[0].grad, x.sum(0))


def test_a_lazy_module_first_called_inside():
    net, x = nn.LazyLinear(3), torch.randn(4, 2)
    vmap(net, randomness="same")(x).sum().backward()
    assert_close(net.weight.grad, x.sum(0).expand(3, 2))


def test_a_shared_leaf_made_inside_gets_each_examples_gradient():
    def descend(x):
        w = torch.zeros(2, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1, momentum=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            (w - x).square().sum().backward()
            optimizer.step()
        return w.detach()

    check_map(descend, torch.randn(3, 2))


def test_gradients_of_captured_parameters_come_out_per_example():
    net, x = nn.Linear(2, 3), torch.randn(4, 2)
    check_map(lambda row: torch.autograd.grad(net(row).sin().sum(), list(net.parameters())), x)
    assert net.weight.grad is None


@pytest.mark.parametrize(
    "mapper",
    [
        vmap,
        lambda f: vmap(f, chunk_size=3),
        lambda f: lambda x: vmap(vmap(f))(x.view(2, 2, 2)).flatten(0, 1),
    ],
)
@pytest.mark.parametrize("earlier", [None, 1.0])
def test_backward_inside_gives_each_its_own_grad_and_leaves_the_sum(mapper, earlier):
    net, x = nn.Linear(2, 3), torch.randn(4, 2)
    want = loop(lambda row: torch.autograd.grad(net(row).sin().sum(), net.weight)[0])(x)
    net.weight.grad = earlier and torch.full((3, 2), earlier)

    def step(row):
        (net(row).sin().sum() + net.bias.sum() * 0).backward()
        return net.weight.grad

    assert_close(mapper(step)(x), want)
    assert_close(net.weight.grad, want.sum(0) + (earlier or 0))


def test_a_gradient_that_all_examples_share_is_counted_for_each():
    w = torch.ones(2, requires_grad=True)
    vmap(lambda x: w.sum().backward())(torch.ones(5))
    assert_close(w.grad, torch.full((2,), 5.0))


def test_grad_is_put_back_after_an_exception():
    w = torch.ones(2, requires_grad=True)
    w.grad = before = torch.ones(2)
    with pytest.raises(ZeroDivisionError):
        vmap(lambda x: (w * x).sum().backward() or 1 / 0)(torch.ones(3, 2))
    assert w.grad is before and before.tolist() == [1, 1]


@pytest.mark.parametrize("in_dim", [0, 1])
def test_backward_inside_reaches_a_mapped_input(in_dim):
    x = torch.randn(3, 4, requires_grad=True)
    inside = vmap(lambda r: r.sin().sum().backward() or r.grad, in_dim, in_dim)(x)
    assert_close((inside, x.grad), (x.cos(), x.cos()))


def test_a_parameter_that_also_made_the_mapped_input():
    w = torch.randn(2, requires_grad=True)
    x = torch.randn(3, 2) * w

    def func(row):
        return torch.autograd.grad((row * w).sin().sum(), w, retain_graph=True)[0]

    assert_close(vmap(func)(x), loop(func)(x))


def test_forces_inside_can_be_trained_outside():
    net, x = (
        nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1, bias=False)),
        torch.randn(3, 2),
    )

    def force(position):
        position = position.detach().requires_grad_()
        return torch.autograd.grad(net(position).sum(), position, create_graph=True)[0]

    assert_close(grads_after(vmap, force, net, x), grads_after(loop, force, net, x))


@pytest.mark.parametrize("mapped", [False, True])
def test_forces_on_an_argument_that_grad_does_not_differentiate(mapped):
    def loss(weight, position):
        position = position.detach().requires_grad_()
        energy = (position @ weight).tanh().sum()
        return torch.autograd.grad(energy, position, create_graph=True)[0].square().sum()

    args = torch.randn(3, 2), torch.randn(4, 3)
    ours, expected = grad(loss), gradient(loss)
    if mapped:
        ours, expected = vmap(ours, (None, 0)), loop(expected, (None, 0))
    assert_close(ours(*args), expected(*args))


def test_forces_on_a_captured_tensor_under_jvp():
    captured, one = torch.tensor(2.0), torch.tensor(1.0)

    def force(a):
        y = captured.detach().requires_grad_()
        return torch.autograd.grad((y * a) ** 2, y, create_graph=True)[0]

    # 2 y a^2, and its derivative by a.
    assert jvp(force, (one,), (one,)) == (4, 8)


def test_an_outsider_detached_in_grad_stays_its_plain_alias():
    outside, kept = torch.zeros(3), []

    def loss(x):
        kept.append(outside.detach().add_(1))
        return (x * outside).sum()

    assert_close(grad(loss)(torch.randn(3)), torch.ones(3))
    assert debug.level_of(kept[0]) is None and kept[0].data_ptr() == outside.data_ptr()


def test_an_operator_with_no_derivative_but_a_kernel_of_torch_operators(define):
    op = define("wave(Tensor x) -> Tensor", torch.sin)

    def slope(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(op(x) + x, x)[0]

    with autograd_fallback_mode("nothing"):
        check_map(slope, torch.randn(3))


def test_vmap_over_a_graph_recorded_earlier():
    x = torch.randn(3, requires_grad=True)
    y = F.layer_norm(x.cumsum(0), (3,))[1:].exp()
    check_map(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0], torch.randn(4, 2))


class TestHooks:
    @staticmethod
    def clipping(net, seen):
        def func(x):
            hidden = net(x) * 1
            hidden.register_hook(lambda g: seen.append(g.shape) or g / (1 + g.norm()))
            return hidden.relu_() * 2 + 1

        return func

    def test_inside(self):
        net, seen = nn.Linear(2, 5), []
        func = self.clipping(net, seen)
        check_map(lambda x: torch.autograd.grad(func(x).sum(), net.weight)[0], torch.randn(3, 2))
        assert seen == [(5,)] * 4

    def test_afterwards(self):
        net, x, seen = nn.Linear(2, 5), torch.randn(3, 2), []
        func = self.clipping(net, seen)
        assert_close(grads_after(vmap, func, net, x), grads_after(loop, func, net, x))
        assert seen == [(5,)] * 4

    def test_on_a_mapped_leaf(self):
        x = torch.ones(2, requires_grad=True)
        vmap(lambda r: r.register_hook(lambda g: g * 3) and r * 1)(x).sum().backward()
        assert x.grad.tolist() == [3, 3]

    def test_one_that_cannot_run_afterwards_says_so(self):
        net = nn.Linear(2, 2)
        net.register_full_backward_hook(lambda *_: None)
        output = vmap(net)(torch.ones(3, 2, requires_grad=True))
        assert "cannot run in a backward pass outside it" in message_of(output.sum().backward)


class TestCheckpoints:
    @pytest.mark.parametrize("reentrant", [False, True])
    @pytest.mark.parametrize("depth", [1, 2])
    def test_inside_vmap_with_backward_afterwards(self, reentrant, depth):
        net, x = nn.Linear(2, 2), torch.randn(3, 4, 2, requires_grad=True)
        calls = []

        def block(h):
            calls.append(None)
            scratch = torch.zeros(2)
            scratch += net(h).tanh()
            return scratch.sin()

        def mapper(func):
            return vmap(func) if depth == 1 else vmap(vmap(func))

        def saving(row):
            return checkpoint(block, row.sum(0) if depth == 1 else row, use_reentrant=reentrant)

        got = grads_after(mapper, saving, net, x)
        assert len(calls) == 2
        plain = loop(lambda row: block(row.sum(0))) if depth == 1 else loop(loop(block))
        assert_close(got, grads_after(lambda _: plain, None, net, x))

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_recomputation_draws_the_same_numbers(self, reentrant):
        def noisy(h):
            return F.dropout(h, 0.5) * torch.rand(16).exp()

        x = torch.ones(3, 16, requires_grad=True)
        output = vmap(
            lambda r: checkpoint(noisy, r, use_reentrant=reentrant), randomness="different"
        )(x)
        output.sum().backward()
        assert_close(x.grad, output.detach())

    @pytest.mark.parametrize(
        "second", [hessian, lambda f: jacrev(jacrev(f)), lambda f: jacrev(jacfwd(f))]
    )
    def test_second_derivatives(self, second):
        def block(h):
            return h.sin().exp() * h

        x = torch.randn(2, 3, dtype=torch.float64)
        got = vmap(second(lambda t: checkpoint(block, t * 2, use_reentrant=False).sum()))(x)
        assert_close(got, loop(jacobian(gradient(lambda t: block(t * 2).sum())))(x))

    @pytest.mark.parametrize("live", [False, True])
    def test_inside_a_module_whose_parameters_were_swapped(self, live):
        class Net(nn.Linear):
            saves_memory = True

            def forward(self, x):
                def block(h):
                    return nn.Linear.forward(self, h).sin()

                return checkpoint(block, x, use_reentrant=False) if self.saves_memory else block(x)

        def loss(params, x):
            return functional_call(net, params, (x,)).sum()

        net, x = Net(2, 2), torch.randn(3, 2)
        params = {
            name: torch.randn_like(p, requires_grad=live) for name, p in net.named_parameters()
        }
        got = vmap(grad(loss), (None, 0))(params, x)
        net.saves_memory = False
        assert_close(got, loop(gradient(loss), (None, 0))(params, x))

    def test_the_same_draws_in_every_chunk(self):
        def func(row):
            return checkpoint(lambda h: F.dropout(h, 0.5), row, use_reentrant=False)

        x = torch.ones(4, 16, requires_grad=True)
        output = vmap(func, randomness="same", chunk_size=2)(x)
        assert_close(torch.autograd.grad(output.sum(), x)[0], output.detach())

    def test_around_a_vmap_that_splits_and_a_draw(self, may_loop):
        def region(x):
            return F.dropout(vmap(lambda r: r * r if r[0] > 0 else -r * r)(x), 0.5)

        x = torch.tensor([[1.0] * 8] * 4 + [[-1.0] * 8] * 4, requires_grad=True)
        output = checkpoint(region, x, use_reentrant=False)
        assert_close(torch.autograd.grad(output.sum(), x)[0], 2 * output.detach() / x.detach())

    def test_hooks_that_serialize(self):
        def func(x):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t: t.detach().cpu().numpy().copy(), from_numpy
            ):
                return x.sin().exp().sum()

        x = torch.randn(2, 3)
        assert_close(
            vmap(jacrev(grad(func)))(x), loop(jacobian(gradient(lambda t: t.sin().exp().sum())))(x)
        )


def test_a_split_does_not_accumulate_twice():
    w, x = torch.ones(1, requires_grad=True), torch.arange(-4.0, 6.0)

    def func(row):
        (w * row).sum().backward()
        return row if row > 0 else -row

    with loop_fallback("allow"):
        assert_close(vmap(func)(x), x.abs())
    assert_close(w.grad, x.sum()[None])


@pytest.mark.parametrize("prepare", [lambda x: x + 1, lambda x: (x + 1).view(800, 8, 8)])
def test_a_pass_through_an_argument_with_history_takes_linear_memory(prepare):
    def step(row):
        row.square().sum().backward()
        return row.detach()

    x = torch.ones(800, 64, requires_grad=True)
    peak = peak_bytes(lambda: vmap(step)(prepare(x)))
    assert_close(x.grad, torch.full_like(x, 4))
    assert peak < 50 * x.nbytes
