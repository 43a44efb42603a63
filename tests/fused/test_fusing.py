"""`vmap(fuse=True)` gives a loop's results, as one kernel where it says so."""

import collections
import ctypes
import dataclasses
import functools
import math
import os
import signal
import threading
import types
from importlib import metadata

import fused_programs
import numpy
import pytest
import torch
import torch.nn.functional as F
from devices import only_on_the_cpu
from expecttest import assert_expected_inline
from fused_checks import halving, points, reasons_of
from oracles import loop, message_of
from torch import nn
from torch.testing import assert_close

import torchext
from torchext import cond, explain, grad, jacfwd, jvp, vmap, while_loop
from torchext.control.fused import cpu, cuda, entry

WEIGHT = torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3).sin()
POLICY = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3)).double()
POLICY.requires_grad_(False)
HALF = numpy.float64(0.5)
LAYERS = [WEIGHT, WEIGHT.T, -WEIGHT]


def exits(x):
    total = 0.0
    for i in range(9):
        if x[i % 3] > 2.5:
            break
        if i % 4 == 1:
            continue
        while total < i:
            total += abs(x[0].item()) + 0.5
            if total > 6:
                return x * i
    else:
        return -x
    return x * total


def a_number_becomes_a_tensor(x):
    total, change = 0, math.inf
    while change > 0.01:
        x = x / 3
        total, change = total + x, x.abs().max()
    return total


def assigned_in_the_loop(x):
    while x.abs().sum() > 1e-3:
        last, x = x, x / 2
    return last


def swaps(x):
    a, b = x[0], x[1]
    for _ in range(int(x[2].abs() * 3)):
        a, b = b, a + b / 2
    return torch.stack([a, b])


def writes(x):
    table, y = torch.zeros(4, 3, dtype=x.dtype), x.clone()
    row = table[int(x[0] > 0) - 1]
    for i, a in enumerate(reversed(x)):
        table[i] += table.sum() + a
        y[y < a] = 0.5
        y += y[0].clone()
        row[i] *= 2
    return table + y


def a_constant_is_made_anew(x):
    for a in x:
        scratch = torch.ones(3, dtype=x.dtype)
        scratch[0] += a
        x = x + scratch
    return x


def unrolled(x):
    outputs = []
    for i in range(len(LAYERS)):
        x = (LAYERS[i] @ x).tanh() if x[i] > 0 else x - 1
        outputs.append(x)
    return torch.stack(outputs)


def newton(x):
    def energy(y):
        return (y**4).sum() + (y - x).square().sum()

    y = torch.zeros_like(x)
    while (slope := grad(energy)(y)).norm() > 1e-8:
        y = y - slope / jacfwd(grad(energy))(y).diagonal()
    return y + jvp(torch.sin, (y,), (x,))[1]


def solves(x):
    while x.norm() > 0.5:
        matrix = x.flip(0).diag().flip(0) + WEIGHT / 9 + 3 * x.outer(x)
        step = (
            torch.linalg.solve(matrix, x)
            + matrix.inverse()[0]
            + torch.linalg.solve(matrix, WEIGHT)[1]
        )
        x = x * HALF + step.tanh() / 9
    return x


def by_plain_autograd(x):
    for _ in range(5):
        y = x.detach().requires_grad_()
        x = x - 0.1 * torch.autograd.grad(POLICY(y).square().sum(), y)[0]
    return x


def explicit(x):
    def body(n, x):
        return n + 1, cond(x[0] > 0, torch.cos, lambda x: x / 2 + 0.3, (x,))

    n, x = while_loop(lambda n, x: (x.max() > 0.8) & (n < 9), body, (torch.tensor(0), x))
    return x * n


def around_unfused_operators(x):
    x = torch.linalg.eigvalsh(WEIGHT @ WEIGHT.T + x.diag())
    while x.sum() > 1:
        x = x - 0.7
    return x.sort().values, torch.linalg.inv(WEIGHT + x.diag())


State = collections.namedtuple("State", "x count")


@dataclasses.dataclass
class Settings:
    rate: float

    @property
    def floor(self):
        return self.rate / 4


def structures(x):
    state, settings, seen = State(x, 0), Settings(0.6), {"best": x[0]}
    while state.x.abs().max() > settings.floor:
        state = State(state.x * settings.rate, state.count + 1)
        seen = {"best": min(seen["best"], *state.x)}
    return {"x": state.x, "count": torch.tensor([state.count, 2]), **seen}


def python_numbers(x):
    n, found = round(x[0].item() * 10), 0.0
    for k in range(n, n + 9, 4):
        whole, rest = divmod(k, -7)
        found += math.sqrt(abs(whole)) + (rest << 2) + (k >> 1) / 3 + 0.5**k % 0.3 + (k & 5)
        found -= math.floor(x[1]) + (k in (2, 3)) + sum(a for a in x).item() + k**2
    return torch.tensor(found, dtype=torch.float64)


def checks_that_pass(x):
    while x.norm() > 1:
        assert x.isfinite().all(), f"{x} has diverged"
        if x.sum() > 1e9:
            raise ValueError("too large")
        x = x / 2
    return x


def single_precision(x):
    x, rate = x.float(), 1.0
    while x.abs().max() > 0.5:
        rate *= 0.9
        x = (x * rate).tanh() - torch.where(x > 9, rate, x / 9)
    return x


FUSED = [
    *(halving, exits, a_number_becomes_a_tensor, assigned_in_the_loop, swaps, writes, unrolled),
    *(a_constant_is_made_anew, newton, by_plain_autograd, explicit, around_unfused_operators),
    *(structures, python_numbers, checks_that_pass, single_precision, solves),
]


@pytest.mark.parametrize("func", FUSED)
def test_it_is_fused(func):
    assert reasons_of(func, points()) == []
    # Now by the plan of the first call.
    assert reasons_of(func, points(20)) == []


def test_under_inference_mode():
    with torch.inference_mode():
        assert reasons_of(writes, points()) == []


def an_alias_is_written(x):
    y = best = x.clone()
    for _ in range(3):
        y += 1
        if y[0] > 1:
            best = y * 2
    return best


def a_choice_is_written(x):
    a, b = x.clone(), -x
    (a if x[0] > 0 else b).zero_()
    return a + b


def a_history(x):
    seen = [x]
    while seen[-1].norm() > 1:
        seen.append(seen[-1] / 2)
    return sum(seen)


def an_argument_is_written(x):
    while x[0] < 3:
        x += 1
    return x * 1


def a_shape_changes(x):
    while x.sum() > 0 and len(x) > 1:
        x = x[1:]
    return x.sum()


def a_large_product(x):
    x = x.repeat(100)
    while x.norm() > 1:
        x = torch.eye(300, dtype=x.dtype) @ x / 2
    return x


def a_wide_integer(x):
    n = int(x[0].abs()) + 2
    for _ in range(7):
        n *= n
    return x * (n % 10)


def a_caught_error(x):
    for i in range(2):
        try:
            x = x + x[int(x[i] * 2)]
        except IndexError:
            x = -x
    return x


def a_branching_generator(x):
    return torch.stack([x[0], *(a for a in x if a > 0)]).sum()


UNFUSED = [
    *(an_alias_is_written, a_choice_is_written, a_history, an_argument_is_written, a_shape_changes),
    *(a_large_product, a_wide_integer, a_caught_error, a_branching_generator),
]


def test_what_is_not_fused_is_right_and_says_why():
    x = points()
    lines = [
        f"{func.__name__}: {reasons_of(func, x.clone())[0].split(', at /')[0]}" for func in UNFUSED
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
an_alias_is_written: a tensor that a loop writes in place is also chosen or carried
a_choice_is_written: it writes in place to a tensor that a branch chooses or a loop carries
a_history: it changes a list that is older than its loop or branch
an_argument_is_written: it writes to an argument, or to a tensor from outside
a_shape_changes: `x` is a float64 tensor of shape [3] or a float64 tensor of shape [2] or a float64 tensor of shape [1], depending on the path
a_large_product: aten::mv is too large to gain
a_wide_integer: it is too short to gain, or the same for all examples
a_caught_error: it is too short to gain, or the same for all examples
a_branching_generator: a generator branches""",
    )


def test_an_effect_on_the_outside_happens_as_without_fusing():
    def run(fuse):
        log, total = [], torch.zeros((), dtype=torch.float64)

        def func(x):
            while x.norm() > 1:
                log.append(x[0].item())
                x = x / 2
            total.add_(1)
            return x

        return explain(vmap(func, fuse=fuse))(x).result, log, total

    x = points()
    assert_close(run(True), run(False))


def test_a_derivative_from_outside():
    x = points().requires_grad_()
    assert reasons_of(halving, x)[0].startswith("a derivative is needed through it")
    got, want = (f(x).sum() for f in (vmap(halving, fuse=True), loop(halving)))
    assert_close(torch.autograd.grad(got, x), torch.autograd.grad(want, x))
    assert_close(
        grad(lambda x: vmap(halving, fuse=True)(x).sum())(x),
        torch.autograd.grad(loop(halving)(x).sum(), x)[0],
    )
    with torch.no_grad():
        assert reasons_of(halving, x) == []


def test_dimensions_and_keywords():
    def func(pair, scale, *, shift):
        return halving(pair[0] * scale + pair[1] + shift), "label"

    x, y = points().T, points()[0]
    got = vmap(func, ((1, None), None), (1, None), fuse=True)((x, y), 3.0, shift=y.flip(0))
    assert got[1] == "label"
    assert_close(got[0].T, loop(halving)(x.T * 3 + y + y.flip(0)))
    mapped = explain(vmap(lambda *xs: func(xs, 3.0, shift=1)[0], (1, None), 1, fuse=True))(x, y)
    assert not any(mapped.fused.values())
    assert_close(mapped.result.T, loop(halving)(x.T * 3 + y + 1))
    assert vmap(halving, fuse=True)(points(0)).shape == (0, 3)


def test_new_values_are_read_and_compile_nothing():
    def func(x):
        for _ in range(settings.steps):
            x = (x @ settings.weight * settings.rate).tanh()
        return x

    settings = types.SimpleNamespace(steps=70, rate=0.5, weight=WEIGHT.clone())
    assert reasons_of(func, points()) == []
    compiled = entry._kernels.cache_info().misses
    settings.steps, settings.rate = 3, 0.25
    settings.weight.neg_()
    assert reasons_of(func, points(33)) == []
    settings.weight = torch.stack(LAYERS)[2]
    assert reasons_of(func, points(1)) == []
    assert entry._kernels.cache_info().misses == compiled


def past_the_end(x):
    i = 0
    while x[i] < 9:
        i += 1
    return x[i]


def by_zero(x):
    n = (x[0] > 0).long()
    while n < 5:
        n = n + 7 // n
    return n


def asserts(x):
    for a in x:
        assert a < 2, f"{a:.1f} is too large"
    return x


def out_of_the_domain(x):
    return x * sum([math.log(a) for a in x])


def singular(x):
    for _ in range(3):
        x = torch.linalg.solve(x.relu().diag(), x)
    return x


def a_negative_index_to_add_at(x):
    for a in x:
        x = x.index_add(0, -(a > 0).long()[None], a[None])
    return x


def too_large_to_store(x):
    counts = torch.zeros(3, dtype=torch.int32)
    for i in range(3):
        counts[i] = int(x[i] * 1e12)
    return counts


RAISING = [past_the_end, by_zero, asserts, out_of_the_domain, singular]
RAISING += [a_negative_index_to_add_at, too_large_to_store]


@pytest.mark.parametrize("func", RAISING)
def test_an_error_is_the_loops(func):
    x = points()
    assert message_of(vmap(func, fuse=True), x) == message_of(loop(func), x)


def test_a_check_that_no_longer_applies():
    def func(x):
        for _ in range(3):
            if torch.rand(()) < 0.5:
                if is_strict:
                    raise KeyError("unlucky")
                x = x * 1
        return x

    mapped, x, is_strict = vmap(func, randomness="different", fuse=True), points(), True
    assert message_of(mapped, x) == "KeyError: 'unlucky'"
    is_strict = False
    assert_close(mapped(x), x)


DRAWS = {
    "rand": (lambda x: torch.rand(()), 0.5, 1 / 12),
    "randn": (torch.randn_like, 0, 1),
    "normal": (lambda x: torch.normal(x + 2, 3.0), 2, 9),
    "randint": (lambda x: torch.randint(2, 5, ()), 3, 2 / 3),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.2), 0.2, 0.16),
    "exponential": (lambda x: torch.empty(()).exponential_(4), 0.25, 1 / 16),
    "dropout": (lambda x: F.dropout(x + 1, 0.5), 1, 1),
}


def test_draws():
    def func(x):
        totals = torch.zeros(len(DRAWS))
        for _ in range(10):
            totals += torch.stack([draw(x).float() for draw, _, _ in DRAWS.values()])
        return totals

    def run(randomness, seed):
        torch.manual_seed(seed)
        report = explain(vmap(func, randomness=randomness, fuse=True))(torch.zeros(20_000))
        assert not any(report.fused.values())
        return report.result

    totals = run("different", 0)
    means, variances = torch.tensor([each[1:] for each in DRAWS.values()]).T * 10
    # Five standard errors of each estimate.
    assert ((totals.mean(0) - means).abs() < 5 * (variances / 20_000).sqrt()).all()
    assert_close(totals.var(0), variances, rtol=0.06, atol=0)
    assert (totals.T.corrcoef() - torch.eye(len(DRAWS))).abs().max() < 0.036
    assert totals.equal(run("different", 0)) and not totals.equal(run("different", 1))
    assert run("same", 0).diff(dim=0).eq(0).all()
    assert "draws random numbers" in message_of(vmap(func, fuse=True), torch.zeros(2))


@only_on_the_cpu("a GPU's kernel cannot be stopped")
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_an_endless_loop(threads, request):
    if request.config.getoption("--device-threads"):
        pytest.skip("only Python's main thread takes a signal")

    def func(x):
        while x > 0:
            x = x * 1
        return x

    torch.set_num_threads(threads)
    mapped = vmap(func, fuse=True)
    mapped(-torch.ones(2))
    # A shell's background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        mapped(torch.arange(-98.0, 2))


@pytest.fixture
def sources(monkeypatch):
    seen, lay_out = [], entry.source.lay_out
    entry._kernels.cache_clear()
    monkeypatch.setattr(
        entry.source, "lay_out", lambda *x: (seen.append((y := lay_out(*x)).source), y)[1]
    )
    return seen


def test_no_text_of_the_users_is_compiled(sources):
    def marker_function(marker):
        while marker.sum() > 12345.678:
            assert marker[0] != 7, "marker */"
            marker = torch.div(marker, 98765, rounding_mode="floor")
        return marker

    assert reasons_of(marker_function, points()) == []
    assert not any(word in sources[0] for word in ("marker", "12345", "98765"))


def test_nvrtc_takes_the_same_source(sources):
    files = [file for each in metadata.distributions() for file in each.files or ()]
    if not (paths := [file.locate() for file in files if file.name.startswith("libnvrtc.so")]):
        pytest.skip("NVRTC comes with torch's builds for CUDA")
    for func in FUSED:
        vmap(func, fuse=True)(points())
    nvrtc = ctypes.CDLL(str(paths[0]))
    assert all(cuda.compiled(nvrtc, x, "sm_90").startswith(b"\x7fELF") for x in sources)


@only_on_the_cpu("a GPU needs no C++ compiler")
def test_without_a_compiler_only_a_cached_kernel_runs(monkeypatch, tmp_path):
    vmap(halving, fuse=True)(points())
    entry._kernels.cache_clear()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert reasons_of(halving, points()) == []
    entry._kernels.cache_clear()
    monkeypatch.setattr(cpu.fingerprint, "cache_root", lambda: tmp_path)
    assert "CXX=no-such-compiler is not a program" in reasons_of(halving, points())[0]


def test_explain():
    def both(x):
        return vmap(halving, fuse=True)(x), vmap(a_history, fuse=True)(x)

    lines = repr(explain(both)(points())).splitlines()[-2:]
    first, second = (f.__code__.co_firstlineno for f in (halving, a_history))
    assert lines == [
        f"  {halving.__code__.co_filename}:{first + 1}: fused",
        f"  {__file__}:{second + 2}: not fused, because it changes a list that is older than its loop or branch, at {__file__}:{second + 3}",
    ]
    assert_expected_inline(
        message_of(functools.partial(torchext.vmap, fuse=1), halving),
        """TypeError: vmap: fuse must be True or False, not 1""",
    )


@pytest.mark.parametrize("first", range(0, 24, 8))
def test_random_programs(first):
    trials = [fused_programs.trial(seed) for seed in range(first, first + 8)]
    assert [description for verdict, description in trials if verdict == "differs"] == []
    assert sum(verdict in ("fused", "loops fused") for verdict, _ in trials) >= 3
