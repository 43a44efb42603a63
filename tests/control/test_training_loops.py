"""Optimizers, backward passes and seeded generators inside loops that the examples leave in turn."""

import copy

import numpy as np
import pytest
import torch
from devices import DEVICE, from_numpy
from oracles import check_map, loop
from torch import nn
from torch.testing import assert_close

from torchext import explain, loop_fallback, vmap

pytestmark = pytest.mark.usefixtures("no_loop")

D = torch.float64


def targets():
    return torch.randn(14, 2, dtype=D) * 2


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
def test_early_stopping(kind, set_to_none, each_way):
    def fit(target):
        weight = torch.zeros(2, dtype=D, requires_grad=True)
        optimizer = kind([weight], lr=0.2)
        for step in range(25):  # noqa: B007 (it is returned)
            optimizer.zero_grad(set_to_none)
            loss = (weight - target).square().sum()
            if loss < 0.3:
                break
            loss.backward()
            optimizer.step()
        return weight.detach(), torch.tensor(step), torch.tensor(weight.grad is None)

    check_map(fit, targets())


def test_a_line_search():
    def fit(target):
        x = torch.zeros(2, dtype=D, requires_grad=True)
        optimizer = torch.optim.LBFGS([x], history_size=3, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := (x - target).cosh().sum() + x.prod().square()).backward()
            return loss

        optimizer.step(closure)
        return x.detach()

    x = targets()
    # Each step magnifies the rounding of the one before.
    assert_close(vmap(fit)(x), loop(fit)(x), rtol=1e-5, atol=1e-6)


def test_gradients_add_up_across_branches():
    def func(target):
        a, b = (torch.ones(2, dtype=D, requires_grad=True) for _ in range(2))
        loss = (a * target).sin().sum()
        for entry in target:
            if entry > 0:
                (loss * entry + b.sum()).backward(retain_graph=True)
            else:
                loss.backward(retain_graph=True)
        return a.grad + (7 if b.grad is None else b.grad)

    check_map(func, targets())
    assert_close(vmap(vmap(func))(x := targets().view(2, 7, 2)), loop(loop(func))(x))


def test_an_attack_on_a_model_from_outside():
    def run(mapping):
        torch.manual_seed(0)
        net = nn.Linear(2, 1).double()

        def attack(x):
            while net(x) < 1:
                x = x.detach().requires_grad_()
                net(x).sum().backward()
                x = x + x.grad
            return x.detach()

        return mapping(attack)(targets()), net.weight.grad

    assert_close(run(vmap), run(loop))


def test_a_deep_copy_with_batch_norm():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).double()
    model.register_buffer("first_mean", model[1].running_mean[:1])
    model.register_buffer("whole", torch.zeros(4, dtype=D))
    model.register_buffer("part", model.whole[1:3])

    def adapt(x):
        own = copy.deepcopy(model)
        own.whole += x.sum()
        return own.part, copy.deepcopy(model[1])(own[0](x)).detach()

    check_map(adapt, torch.randn(5, 4, 2, dtype=D))


class TestSharedDraws:
    def rejecting(self, generator, bound):
        while torch.rand((), generator=generator) > bound:
            pass
        return torch.rand(2, generator=generator)

    def test_a_generator_of_its_own(self):
        def func(bound):
            return self.rejecting(torch.Generator(DEVICE).manual_seed(3), bound)

        check_map(func, torch.rand(12) * 0.8 + 0.1, randomness="different")

    def test_the_global_generator_ends_as_in_a_loop(self):
        def func(bound):
            torch.manual_seed(3)
            return self.rejecting(None, bound)

        bounds = torch.rand(12) * 0.8 + 0.1
        ours = vmap(func, randomness="different")(bounds), torch.rand(3)
        assert_close(ours, (loop(func)(bounds), torch.rand(3)))

    def test_the_same_numbers_for_all(self):
        def seeded(bound):
            torch.manual_seed(3)
            return self.rejecting(None, bound)

        bounds = torch.rand(12) * 0.8 + 0.1
        torch.manual_seed(3)
        got = vmap(lambda bound: self.rejecting(None, bound), randomness="same")(bounds)
        assert_close(got, loop(seeded)(bounds))


def by_series(gradient, ratio):
    terms = [gradient]
    while terms[-1].abs().max() > 1e-9:
        terms.append(terms[-1] * ratio)
    return sum(terms)


def by_mask(gradient, ratio):
    return gradient * gradient[gradient > ratio].sum()


def by_catching(gradient, ratio):
    try:
        assert ratio > 0.4
    except AssertionError:
        return -gradient
    return gradient


def by_numpy(gradient, ratio):
    return from_numpy(np.cumsum(gradient.cpu().numpy())) * ratio


@pytest.mark.parametrize("as_hook", [False, True])
@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("rule", [by_series, by_mask, by_catching, by_numpy])
def test_a_backward_pass_after_vmap(rule, in_branch, as_hook):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, ratio):
            ctx.ratio = ratio
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return rule(gradient, ctx.ratio), None

    def hooked(x, ratio):
        (y := x * 1).register_hook(lambda gradient: rule(gradient, ratio))
        return y

    def func(x, ratio):
        apply = hooked if as_hook else Custom.apply
        return x if in_branch and x[0] < -1 else apply(x, ratio).sin()

    x, ratio = targets().requires_grad_(), torch.rand(14, dtype=D) * 0.8
    ours, want = (torch.autograd.grad(m(func)(x, ratio).sum(), x) for m in (vmap, loop))
    assert_close(ours, want)


class TestCost:
    @staticmethod
    def make():
        def scattered(x):
            kept = x[x > 0]
            for _ in range(30):
                kept = kept.sin() + 1
            return kept.sum()

        # Each example keeps another number of elements.
        return scattered, torch.ones(24, 24).tril() - 0.5

    def test_explain_names_the_line_and_later_calls_loop(self):
        func, x = self.make()
        first, second = (explain(vmap(func))(x) for _ in range(2))
        for report, alone in ((first, 0), (second, 24)):
            assert_close(report.result, loop(func)(x))
            (finding,) = [x for x in report.findings if not x.rejoined]
            assert "a loop is faster" in finding.cause and finding.alone == alone
            assert finding.line == func.__code__.co_firstlineno + 3 and finding.seconds > 0

    def test_it_stays_batched_if_loops_are_errors_or_the_examples_agree(self):
        func, x = self.make()
        with loop_fallback("allow"):
            vmap(func)(x)
        check_map(func, x)
        assert explain(vmap(func))(x.abs()).findings == []
