"""Plain Python whose examples part ways. Unless a test allows it, nothing may regroup."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import logging
import math
import traceback
import types
from unittest import mock

import pytest
import stateful_programs
import torch
from devices import DEVICE
from oracles import check_gradients, check_map, gradient, loop, parameters_of
from torch import nn
from torch.testing import assert_close

import torchext
from torchext import _shortcuts, explain, grad, vmap
from torchext.control.eager.calls import converter

pytestmark = pytest.mark.usefixtures("no_loop")

Pair = collections.namedtuple("Pair", "left right")
COUNTER = 0


def rows(count=16):
    return torch.randn(count, 3, dtype=torch.float64)


def elifs(x):
    if x[0] > 1:
        y = x.log().nan_to_num() if x.min() > 0 else x
    elif x[0] > 0 and (x[1] > 0 or not x[2] > 0):
        y = x[0].sqrt() * x
    else:
        y = -x
    return y * (x[1].relu() or x[2]) * (x[0].relu() and x[1]).cos()


def exits(x):
    total = 0.0
    for i in range(6):
        if x[i % 3] > 1.2:
            break
        if x[(i + 1) % 3] < 0:
            continue
        while total < i:
            total = total + x.abs().sum()
            if total > 5:
                return x * i
    else:
        x = x * 2
    return x + total


def recursion(x):
    return x if x.norm() < 0.3 else recursion(x / 2).sin()


def extremes(x):
    return x * max(x[0], x[1], 0.1) + min([x[1], x[2]], key=abs) + min(max(x[0].item(), -1), 1)


def quantifiers(x):
    return x + any(a > 1 for a in x) - 2 * all([x[0] > 0, -1 < x[1] < 1])


def best_so_far(x):
    best = None
    for a in x:
        if a > 0 and (best is None or a > best):
            best = a
    return x if best is None else x * best


def other_kinds(x):
    y, act = (x[:2], torch.sin) if x[0] > 0 else (x.float(), torch.cos)
    return act(y).sum().double() + x * y.element_size()


@dataclasses.dataclass
class State:
    value: torch.Tensor
    steps: int = 0


class Base:
    def damping(self, x):
        return 0.5 if x[0] > 0 else 0.7


class Solver(Base):
    def __init__(self, x):
        self.state, self.__table = State(x), {"pair": Pair(x, [x[0], 1])}

    @property
    def done(self):
        if self.state.steps > 4:
            return True
        return self.state.value.norm() < 0.4

    def damping(self, x):
        return x[1] > 0 and super().damping(x) or 0.6  # noqa: RUF021

    def __call__(self):
        while not self.done:
            value = self.state.value * self.damping(self.state.value)
            self.state = dataclasses.replace(self.state, value=value, steps=self.state.steps + 1)
            self.__table["pair"] = Pair(value.sin(), [value[2], self.state.steps])
        left, (a, b) = self.__table["pair"]
        return left * a + b


def closures(x):
    count = 0

    def note(amount):
        nonlocal count
        count += amount

    for a in x:
        if a > 0:
            functools.partial(note, 2)()
    return x * count


def generators(x):
    def powers():
        for k in itertools.count(1):
            yield x**k / k

    with torch.no_grad():
        limit = x.abs().max() if x[0] > 0 else x.abs().min()
    for k, term in enumerate(powers()):
        if k == 4 or term.norm() < limit:
            return term


def numbers(x):
    size, whole = float(x.norm()), int(x[0] * 3)
    text = f"{size:.1f}" + str(whole)
    quotient, rest = divmod(whole, 2)
    big = (whole * 10**30) // 10**29
    parts = [math.exp(-size), size**0.5, len(text), quotient, rest, big, round(size), [2, 3][rest]]
    return x * sum(parts) + torch.tensor([size, whole, 1.0], dtype=x.dtype) + x[rest]


def numbers_in_torch(x):
    rate = x[0].item()
    y = x * (x[0].float() * rate).element_size()
    y = y.add(y, alpha=rate).clamp(min=-abs(rate), max=2) * rate
    y[0] = rate
    y -= rate
    return (y + torch.full_like(y, rate) + torch.where(y > rate, y, rate)).detach() + x


def counted_loop(x):
    for _ in range((x > 0).sum()):
        x = x.roll(1) * 1.5
    return x.roll(sum((x > 0).tolist()))


def windows(x):
    y, start = torch.cat([x, x.sin()]), x.argmax()
    y[start : start + 2] = y[-3 - start : 5 - start] * 2
    y[None, int(start) : int(start) + 4 : 2] = 0.5
    return y + y.narrow(0, start, 1)


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.steps = 0
        while x.abs().max() < 3:
            x, ctx.steps = x * 3, ctx.steps + 1
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * 3**ctx.steps * (2 if grad[0] > 0 else 1)


def functions(x):
    return Tripled.apply(x).sin() if x[0] > 0 else Tripled.apply(x + 1)


def inner_transforms(x):
    slope = grad(lambda y: recursion(y).sum())
    return slope(x) if x[0] > 0 else vmap(lambda a: a.exp() if a > x[1] else -a)(x)


TOGETHER = [
    *(
        elifs,
        exits,
        recursion,
        extremes,
        quantifiers,
        best_so_far,
        other_kinds,
        closures,
        generators,
    ),
    *(numbers, numbers_in_torch, counted_loop, windows, functions, lambda x: Solver(x)()),
    inner_transforms,
]


@pytest.mark.parametrize("func", TOGETHER)
def test_rejoins(func):
    x = rows()
    check_map(func, x)
    check_map(func, x, chunk_size=7)
    check_gradients(func, x)
    assert_close(vmap(vmap(func))(x.view(4, 4, 3)), loop(func)(x).unflatten(0, (4, 4)))


@pytest.mark.parametrize("func", TOGETHER)
def test_regroups_to_the_same(func, may_loop):
    with _shortcuts.without_rejoining():
        check_map(func, rows())


def aliased_after(x):
    y = x * 1
    z = y if x[0] > 0 else y.clone()
    z.add_(1)
    return y


def aliased_lists(x):
    first = [x]
    second = first if x[0] > 0 else [x * 2]
    second[0] = x + 5
    return first[0]


def identity_after(x):
    y = x if x[0] > 0 else x * 1
    return x * (y is x)


def iterator_outlives(x):
    items = iter([1, 2, 3, 4])
    for item in enumerate(items):
        if x[item[0]] > 0:
            break
        if item[0] == 2:
            break
    return x * next(items)


def unseen_change(x):
    buffer = bytearray(1)
    if x[0] > 0:
        buffer.reverse() or buffer.append(3)
    return x * len(buffer)


def raising(x):
    try:
        if x[0] > 0:
            raise KeyError
        y = x * 2
    except KeyError:
        y = x * 3
    with contextlib.suppress(ZeroDivisionError):
        y = y * (1 / int(x[1]))
    return y


def switching(x):
    if x[0] > 0:
        torch.set_grad_enabled(False)
    y = x * 2
    torch.set_grad_enabled(True)
    return y + x


def hooked_before(x):
    y = x * 1
    if x[0] > 0 and y.requires_grad:
        y.register_hook(lambda g: g * 2)
    return y if x[1] > 0 or x[0] > 0 else [y, y.t_()][0]


@pytest.mark.parametrize(
    "func",
    [
        *(aliased_after, aliased_lists, identity_after, iterator_outlives, unseen_change),
        *(raising, switching, hooked_before),
    ],
)
def test_what_cannot_be_merged_regroups(func, may_loop):
    check_map(func, rows(24))
    check_gradients(func, rows(24))
    assert not all(finding.rejoined for finding in explain(vmap(func))(rows(24)).findings)


@pytest.mark.parametrize("rejoining", [True, False])
def test_random_programs(rejoining):
    with stateful_programs.in_float64():
        verdicts = collections.Counter(
            stateful_programs.trial(seed, rejoining) for seed in range(80)
        )
    assert verdicts["invalid"] < 8 and (verdicts["whole"] > 40) == rejoining


def test_modules_and_functional_call():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(3, 2)
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2)
            )

        def forward(self, x):
            return self.experts[int(self.gate(x).argmax())](x)

    model, x = nn.Sequential(Routed(), Routed()).double(), rows(32) * 4
    model[0].register_forward_hook(lambda module, args, y: y if y[0] > 0 else y * 2)
    model[1].register_forward_pre_hook(lambda module, args: None)
    check_gradients(model, x)
    for call in (torchext.functional_call, torch.func.functional_call):

        def loss(params, row, call=call):
            return call(model, params, (row,)).sum()

        want = loop(gradient(loss), (None, 0))(parameters_of(model), x)
        assert_close(vmap(grad(loss), (None, 0))(parameters_of(model), x), want)


def test_an_unmodified_solver():
    from torchdiffeq import odeint

    def solve(rate):
        times = torch.tensor([0.0, 0.5, 1.0], dtype=torch.float64)
        return odeint(lambda _, y: rate[0] * y.flip(0).sin() - y, rate[1:], times, rtol=1e-4)

    check_gradients(solve, rows(4) * 2)


def test_it_is_remembered_and_forgotten():
    runs = itertools.count()

    def func(x):
        next(runs)
        return x if x > 0 else -x

    for batch, expected in [([1.0, -1.0], 2), ([1.0, -1.0], 1), ([1.0, 2.0], 1), ([1.0, -1.0], 2)]:
        before = next(runs)
        vmap(func)(torch.tensor(batch))
        assert next(runs) - before - 1 == expected


def test_source_that_has_changed_is_not_used(tmp_path, may_loop):
    path = tmp_path / "edited.py"
    path.write_text("def func(x):\n    return x * 2 if x > 0 else x\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text("def func(x):\n    return x * 3 if x > 0 else x\n")
    check_map(module.func, torch.tensor([1.0, -1.0]))


def test_an_error_is_the_loops_and_names_the_users_line():
    def func(x):
        if x > 0:
            assert x < 2, f"{x.item()} is too large"
        return x

    with pytest.raises(AssertionError, match=r"3\.0 is too large") as caught:
        vmap(func)(torch.tensor([1.0, -1.0, 3.0]))
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.filename, last.lineno) == (__file__, func.__code__.co_firstlineno + 2)


class TestOutsideState:
    def test_a_log_gets_every_examples_entries(self):
        history = ["earlier"]

        def func(x):
            while x.norm() > 0.5:
                x = x / 2
                history.append((len(x), f"{x[0]:.3f}", x[1].item()))
                x = x * (1 if history[-1][2] > 0 else 0.9)
            return x

        x = rows()
        loop(func)(x)
        want, history[1:] = list(history), []
        vmap(func)(x)
        assert history == want

    def test_print_and_loggers(self, capsys, caplog):
        def func(x):
            print("x", x.item())
            if x > 0:
                logging.getLogger("solver").warning("%.1f", float(x))
            return x

        vmap(func)(torch.tensor([1.0, -1.0, 2.0]))
        assert capsys.readouterr().out == "x 1.0\nx -1.0\nx 2.0\n"
        assert caplog.messages == ["1.0", "2.0"]

    def test_what_adds_up_over_the_examples_runs_them_alone(self, may_loop):
        box = types.SimpleNamespace(total=0.0)

        def func(x):
            global COUNTER
            box.total += x.item()
            COUNTER += int(x)
            return x

        before = COUNTER
        vmap(func)(torch.arange(6.0))
        assert (box.total, COUNTER - before) == (15.0, 15)


class TestAbandonedRuns:
    def test_an_argument_is_written_once(self):
        def newton(x, a):
            while (x * x - a).abs() > 1e-9:
                x -= (x * x - a) / (2 * x)
            return x * 1

        a = torch.linspace(2, 90, 8, dtype=torch.float64)
        check_map(newton, torch.ones_like(a), a)

    def test_an_arguments_history_is_put_back(self):
        def run(mapping):
            leaf = torch.tensor([1.0, -2.0], requires_grad=True)
            x = leaf * 1
            y = mapping(lambda a: a * 2 if a.mul_(3) > 0 else a * 5)(x)
            return y, torch.autograd.grad((x + y).sum(), leaf)

        assert_close(run(vmap), run(loop))

    def test_batch_norm_before_a_branch(self):
        def func(x, mean, variance):
            y = nn.functional.batch_norm(x, mean, variance, training=True)
            return y if x.sum() > 0 else -y

        check_map(func, torch.randn(6, 4, 2), torch.zeros(6, 2), torch.ones(6, 2))

    def test_the_first_call_draws_what_later_ones_do(self):
        def func(x):
            noise = torch.rand(())
            return noise + torch.rand(()) if x > 0 else noise

        def run():
            torch.manual_seed(1)
            return vmap(func, randomness="different")(torch.tensor([1.0, -1.0]))

        assert_close(run(), run())


class TestDraws:
    def test_a_guard_after_dropout(self):
        def func(x):
            y = nn.functional.dropout(x)
            assert y.isfinite().all()
            return y

        assert abs(vmap(func, randomness="different")(torch.ones(400, 10)).mean() - 1) < 0.07

    def test_rejection_sampling(self):
        def func(x):
            while (draw := torch.rand(())) < x:
                pass
            return draw

        draws = vmap(func, randomness="different")(torch.full((4000,), 0.6))
        assert draws.min() >= 0.6 and abs(draws.mean() - 0.8) < 0.008  # Four standard errors.

    def test_regrouping_keeps_each_examples_draws(self, may_loop):
        def func(x):
            kept = []
            for _ in range(2):
                if torch.rand(()) < 0.2:
                    kept.append(torch.empty(()).bernoulli_(0.5))
            return x + len(kept)

        counts = torch.cat([vmap(func, randomness="different")(torch.zeros(2)) for _ in range(500)])
        # Four standard errors. Drawing anew after a split would give about 0.25.
        assert abs(counts.mean() - 0.4) < 0.072

    @pytest.mark.parametrize("seeds", [[0, 1, 2], [0] * 4 + [1] * 4, [3] * 2])
    def test_a_generator_seeded_for_each_example(self, seeds, may_loop):
        def func(seed):
            return torch.randn(3, generator=torch.Generator(DEVICE).manual_seed(int(seed)))

        check_map(func, torch.tensor(seeds), randomness="different")

    def test_an_outer_vmaps_same_numbers(self, may_loop):
        def func(x):
            kept = [torch.rand(())]
            if x > 0:
                kept.append(kept[0])
            return kept[-1] + torch.rand(())

        x = torch.tensor([1.0, -1.0] * 4)
        got = vmap(vmap(func, randomness="different"), randomness="same")(torch.stack([x, -x]))
        assert_close(got[0], got[1])


class TestAlone:
    def test_a_captured_grad_is_the_examples_own(self, may_loop):
        w = torch.ones((), requires_grad=True)
        w.grad = torch.tensor(10.0)

        def func(x):
            (w * float(x.cpu().numpy())).backward()
            return w.grad.clone()

        x = torch.tensor([1.0, 2.0, 4.0])
        assert_close(vmap(func)(x), x)
        assert_close(vmap(vmap(func))(x.expand(2, 3)), x.expand(2, 3))
        assert w.grad == 10 + 7 * 3

    def test_any_generator_is_refused(self, may_loop):
        generator = torch.Generator(DEVICE)
        with pytest.raises(RuntimeError, match='randomness="error"'):
            vmap(lambda x: float(x.cpu().numpy()) * torch.rand((), generator=generator))(
                torch.ones(2)
            )


def kinds_of_value(count):
    options = [None, (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)]

    def func(i):
        value = options[0]
        for j in range(1, count):
            if i == j:
                value = options[j]
        return i * (0 if value is None else len(value))

    return func, torch.arange(count).repeat(4)


def values_of_an_argument(count):
    def func(i):
        shift = i.item()
        return torch.arange(9.0).roll(shift)

    return func, torch.arange(count).repeat(4)


def listed_elements(count):
    return lambda x: x[0] * x.tolist()[-1], torch.randn(4, count)


@pytest.mark.parametrize(
    "case, count", [(kinds_of_value, 5), (values_of_an_argument, 9), (listed_elements, 257)]
)
def test_any_number_of_cases_rejoins(case, count):
    check_map(*case(count))


def test_only_disagreement_converts_and_the_function_stays_as_it_is():
    def func(x):
        return x if x > 0 else -x

    with mock.patch.object(converter, "converted", wraps=converter.converted) as convert:
        code = func.__code__
        vmap(func)(torch.tensor([1.0, 2.0]))
        assert not convert.called
        vmap(func)(torch.tensor([1.0, -2.0]))
        assert convert.called and func.__code__ is code
