"""Random programs that keep their state in Python, against a loop.

`python -m stateful_programs FIRST COUNT` runs many seeds, with rejoining and without.
"""

import collections
import contextlib
import dataclasses
import linecache
import math
import random
import re
import sys
import types

import torch
from devices import DEVICE
from oracles import gradient, loop
from torch.testing import assert_close

import torchext
from torchext import _shortcuts

# V: a vector, T: a tensor with no dimensions, N: a Python number, C: a condition, K: a constant.
# Lower-case v, t and n stand for a place that holds one of the first three kinds.
GRAMMAR = {
    "V": """v; v; V * T; V + V; V.sin(); V * N; w * K; torch.ones(3); v.clone(); (V if C else V);
        v.flip(0); pick(V, V, T); torch.where(V > K, V, N * 1.0); torchext.cond(T > K, torch.cos, lambda a: a * t, (V,));
        act(V); x[1]; torch.cat([v, v])[index() : index() + 3]; box.scaled; Cube.apply(V);
        torch.tensor([N * 1.0, K, N * 0.5]); [v, v * 2, w * 1][index()]; table[index()]; maybe if maybe is not None else w * 1""",
    "T": """t; t; V.sum(); v[0]; v[index()]; T * T; T.tanh(); T + N; torch.tensor(K); max(T, T); min(T, T, T);
        (T if C else T); shrink(T); (T * 1 or T); sum([T, T]); x[2, 1]; torch.as_tensor(N * 1.0)""",
    "N": """n; n; K; 1; 2; T.item(); N + N; N * K; abs(N); math.tanh(N); min(N, N); int(T.tanh() * 3); len(seen);
        float(T); (N if C else K); next(tokens, 0); bump(); queue[0]; sum(seen); bool(C) + 0; round(math.tanh(N) * 3)""",
    "C": """T > K; T > K; T < K; N > K; (V > K).any(); C and C; C or C; not (C); K < T < 0.9; maybe is None;
        any(a > K for a in v); isinstance(n, int); torch.equal(V > 0, V > K); index() in (0, 2)""",
    "K": "0.37; -0.53; 1.13; -0.11; 0.79",
    "S": """v = V; v = V; t = T; t = T; n = N; n = N; v += V * 1; t = t + T; n += 1; v[0] = T * 1; v.mul_(K);
        v[index()] = N * 1.0; v, v = V, V; t, n = T, N; pair = Pair(V, T); record = Record(V, N); maybe = V;
        maybe = None; act = torch.tanh; act = torch.neg; seen.append(1); queue.rotate(); bump(); box.grow(T);
        items = [V, V]; other = items; other[0] = V; state = {"v": V, "n": N}; log.append(N * 1.0);
        record = dataclasses.replace(record, n=N); setattr(box, "t", T); assert T.isfinite(); v[1:].zero_();
        (v,) = torchext.while_loop(lambda a: a.abs().max() > 0.8, lambda a: (a * 0.5,), (V.tanh() * 2,))""",
}
GRAMMAR = {kind: [" ".join(x.split()) for x in text.split(";")] for kind, text in GRAMMAR.items()}
PLACES = {
    "v": ["v0", "v1", "v0", "v1", "box.v", 'state["v"]', "items[0]", "items[1]", "record.v"],
    "t": ["t0", "t1", "t0", "t1", "box.t"],
    "n": ["n0", "n1", "n0", "box.n", 'state["n"]', "record.n"],
}
START = """\
v0, v1, t0, t1, n0, n1 = x[0] * 1, torch.zeros(3), x[1, 0] * 1, torch.tensor(0.5), 0, 0.25
box, state, items = Box(x[1] * 1), {"v": x[2] * 1, "n": 1}, [v0, w * 1]
pair, record, other, maybe, act = Pair(v1, t0), Record(x[0] + 1, 2), [v1, v1], None, torch.sin
seen, queue, tokens, count, table = [], collections.deque([1, 2, 3]), iter(range(5)), 0, x * 1
def bump():
    nonlocal count
    count += 1
    return count
index = lambda: int(t0 > 0) + int(t1 > 0.3)"""
RESULT = (
    "return (v0 + v1 * 2 - box.v + state['v'] * 3 + items[0] - items[1] * 2 + other[0] + pair.v"
    " + record.v) * (t0 - t1 * 2 + box.t + pair.t + 3) + (n0 + n1 * 2 + box.n + state['n'] * 3"
    " + record.n + count + len(seen) + queue[0])"
)

Pair = collections.namedtuple("Pair", "v t")


@dataclasses.dataclass
class Record:
    v: torch.Tensor
    n: float


class Box:
    def __init__(self, v):
        self.v, self.t, self.n, self.__reads = v, v.sum(), 0, 0

    @property
    def scaled(self):
        self.__reads += 1
        return self.v * self.__reads

    def grow(self, t):
        if t > 0:
            self.n += 1
            return
        self.t = self.t + t


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x.tanh() ** 3

    @staticmethod
    def backward(ctx, grad):
        squared = ctx.saved_tensors[0].tanh() ** 2
        return grad * 3 * squared * (1 - squared)

    jvp = backward


def pick(a, b, t):
    if t > 0.2:
        return a
    for _ in range(2):
        if b.sum() < t:
            return b * 2
        b = b - 0.5
    return b


def shrink(t):
    t = t.tanh() * 4
    while t.abs() > 1:
        t = t * 0.6
    return t


def expand(rng, kind, depth):
    if depth <= 0 and kind in "VTN":
        return rng.choice(PLACES[kind.lower()])
    rules = GRAMMAR[kind][:4] if depth <= 0 else GRAMMAR[kind]

    def fill(match):
        if match[0] in PLACES:
            return rng.choice(PLACES[match[0]])
        text = expand(rng, match[0], depth - rng.choice([1, 1, 2]))
        return f"({text})" if " " in text else text

    return re.sub(r"""(?<![.\w"])[VTNCKvtn]\b(?!=)""", fill, rng.choice(rules))


def block(rng, count, depth=0, looping=False):
    lines = []
    for _ in range(count):

        def inner(in_loop=looping):
            return ["    " + x for x in block(rng, rng.randint(1, 2), depth + 1, in_loop)]

        roll, condition, i = rng.random() if depth < 3 else 1, expand(rng, "C", 2), f"i{depth}"
        if roll < 0.2:
            lines += [f"if {condition}:", *inner(), *["else:", *inner()] * rng.randint(0, 1)]
        elif roll < 0.25:
            lines += [
                f"{i} = 0",
                f"while {i} < 3 and ({condition}):",
                f"    {i} += 1",
                *inner(True),
            ]
            lines += ["else:", *inner()] * (rng.random() < 0.3)
        elif roll < 0.31:
            over = rng.choice(["range(3)", "range(index())", "tokens", "enumerate([1, 2])"])
            lines += [
                f"for {i} in {over}:",
                *inner(True),
                *["else:", *inner()] * (rng.random() < 0.3),
            ]
        elif roll < (0.55 if looping else 0.35):
            leave = rng.choice(["break", "break", "continue", RESULT]) if looping else RESULT
            lines += [f"if {condition}:", *inner() * (rng.random() < 0.3), f"    {leave}"]
        elif 0.6 < roll < 0.62:
            lines += ["try:", *inner(), f"    if {condition}:", "        raise KeyError", *inner()]
            lines += rng.choice(
                [
                    ["except KeyError:", *inner()],
                    ["except KeyError:", "    pass", "finally:", "    n1 += 1"],
                ]
            )
        elif 0.62 < roll < 0.64:
            lines += [
                rng.choice(["with torch.no_grad():", "with contextlib.suppress(KeyError):"]),
                *inner(),
            ]
        else:
            lines.append(expand(rng, "S", 3))
    return lines


def total(f):
    return lambda w, x: (f(w, x) * torch.tensor([1.0, -2.0, 0.5])).sum()


def after(mapped):
    """A backward pass that comes after the mapping."""

    def run(w, x):
        w, x = w.clone().requires_grad_(), x.clone().requires_grad_()
        return torch.autograd.grad(
            mapped(w, x).sin().sum() + w.sum() * 0, (w, x), materialize_grads=True
        )

    return run


def tangent(f):
    def run(w, x):
        with torch.autograd.forward_ad.dual_level():
            y = f(w, torch.autograd.forward_ad.make_dual(x.clone(), x.cos()))
            found = torch.autograd.forward_ad.unpack_dual(y).tangent
            return torch.zeros_like(y) if found is None else found

    return run


OURS = types.SimpleNamespace(
    vmap=torchext.vmap,
    grad=torchext.grad,
    jvp=lambda f: lambda w, x: torchext.jvp(lambda x: f(w, x), (x.clone(),), (x.cos(),))[1],
)
PLAIN = types.SimpleNamespace(vmap=loop, grad=gradient, jvp=tangent)
DIMS = None, 0
NESTS = {
    "vmap": lambda fx, f: fx.vmap(f, DIMS),
    "vmap(vmap)": lambda fx, f: (
        lambda w, x: fx.vmap(fx.vmap(f, DIMS), DIMS)(w, x.unflatten(0, (3, -1)))
    ),
    "vmap(grad)": lambda fx, f: fx.vmap(fx.grad(total(f)), DIMS),
    "vmap(vmap(grad))": lambda fx, f: NESTS["vmap(vmap)"](fx, fx.grad(total(f))),
    "grad(vmap)": lambda fx, f: fx.grad(lambda w, x: fx.vmap(f, DIMS)(w, x).sin().sum()),
    "vmap(jvp)": lambda fx, f: fx.vmap(fx.jvp(f), DIMS),
    "jvp(vmap)": lambda fx, f: fx.jvp(fx.vmap(f, DIMS)),
    "backward": lambda fx, f: after(fx.vmap(f, DIMS)),
}


def build(seed):
    """The program's text, the function, its log and the transforms around it."""
    rng = random.Random(seed)
    steps = block(rng, rng.randint(2, 6))
    last = RESULT + " + next(tokens, 7)" * ("tokens" in "".join(steps))
    body = [*START.splitlines(), *steps, last]
    text = "def f(w, x):\n" + "".join(f"    {line}\n" for line in body)
    name, scope = f"<program {seed}>", dict(globals(), log=[])
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), scope)
    return text, scope["f"], scope["log"], rng.choice(["vmap", "vmap", *NESTS])


def trial(seed, rejoining=True):
    """Asserts that they agree. Returns "invalid", "refused", "regrouped" or "whole"."""
    text, func, log, nest = build(seed)
    generator = torch.Generator(DEVICE).manual_seed(seed)
    w, x = (torch.randn(shape, generator=generator) for shape in ((3,), (12, 3, 3)))
    given = w.clone(), x.clone()  # A program may write to its arguments.
    try:
        want = NESTS[nest](PLAIN, func)(*given)
    except (RuntimeError, NotImplementedError, AssertionError, ValueError, OverflowError):
        return "invalid"
    logged, log[:] = sorted(log), []
    with contextlib.nullcontext() if rejoining else _shortcuts.without_rejoining():
        try:
            report = torchext.explain(NESTS[nest](OURS, func))(w, x)
        except Exception as error:
            if isinstance(error, RuntimeError) and "cannot be undone" in str(error):
                return "refused"
            raise AssertionError(f"seed {seed}, {nest}: {error!r}\n{text}") from error
    assert_close(
        (report.result, w, x),
        (want, *given),
        rtol=1e-7,
        atol=1e-7,
        equal_nan=True,
        msg=lambda m: f"seed {seed}, {nest}: {m}\n{text}",
    )
    # Where Python ran once for several examples, it logged once for them.
    assert all(any(math.isclose(a, b, abs_tol=1e-9) for b in log) for a in logged), (
        f"seed {seed}\n{text}"
    )
    return "whole" if all(finding.rejoined for finding in report.findings) else "regrouped"


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def main(first, count):
    torch.set_num_threads(1)
    verdicts = collections.Counter()
    for seed in range(first, first + count):
        for rejoining in (True, False):
            try:
                with in_float64():
                    verdicts[rejoining, trial(seed, rejoining)] += 1
            except AssertionError as error:
                verdicts[rejoining, "wrong"] += 1
                print(f"{'with' if rejoining else 'without'} rejoining:", error, flush=True)
    print(*sorted(verdicts.items()), sep="\n")
    return any(verdict == "wrong" for _, verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
