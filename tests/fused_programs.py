"""Random programs of loops and branches under `vmap(fuse=True)`, against a loop.

python -m fused_programs FIRST COUNT
"""

import collections
import linecache
import math
import random
import sys
import time

import torch
from devices import DEVICE
from programs import expanded, indented

import torchext

# As in `programs.py`. `store` is mostly written in place, and the other tensors mostly assigned.
VARIABLES = {"LINE": ["p", "q"], "POINT": ["s", "t"], "COUNT": ["i", "j"], "REAL": ["u", "v"]}
GRAMMAR = {
    "line": [
        *("{LINE}", "{line} - {line} / 2", "({line} * {point}).tanh()", "{line} * {real}"),
        *("weight @ {line}", "{line}.flip(0)", "{line}.softmax(0)", "store[{count} % 3] * 1"),
        *(
            "rows[{count} % 5]",
            "torch.stack([{point}, {point}, {point}])",
            "{line}.cumsum(0).sin()",
        ),
        *(
            "{line}.where({line} > {number}, {point})",
            "torch.full((3,), {real})",
            "store.sum(0).cos()",
        ),
        *("{line} if {test} else {line}", "slope({line})", "damped({line}, {count})"),
    ],
    "point": [
        *("{POINT}", "{line}.sum().atan()", "{line}[{count} % 3]", "{line}.norm()", "{line}.max()"),
        *("{point} * {real}", "{point}.cos()", "torch.tensor({real})", "max({point}, {point})"),
        *("store[{count} % 3, -1 - {count} % 2] + 0", "{line}.dot({line}).sigmoid()"),
    ],
    "count": [
        *(
            "{COUNT}",
            "{count} + 1",
            "({count} * 3 - 7) % 11",
            "{count} // 2",
            "2",
            "min({count}, 3)",
        ),
        *("int({point} * 2.3 + 0.377) % 5", "({line} + TILT).argmax().item()", "int({test})"),
    ],
    "real": [
        *("{REAL}", "{number}", "{real} / 2 + {count} / 7", "float({point})", "math.sin({real})"),
        *("abs({real}) ** 0.5", "{real} if {test} else {real}", "-{real}"),
    ],
    "test": [
        *("{point} < {number}", "{count} % 2 == 0", "{real} > {number}", "not {test}"),
        *("{test} and {test}", "{test} or {test}", "any(x > {number} for x in {line})"),
        *("0 < {count} < 3", "({line} < {number}).all()"),
    ],
    "number": ["-0.831", "-0.293", "0.173", "0.613", "1.317"],
    "statement": [
        *("{LINE} = {line}", "{LINE} = {line}", "{POINT} = {point}", "{COUNT} = {count}"),
        *("{REAL} = {real}", "{COUNT} += 1", "p, q = q, {line}", "s, t, i, j = t, s, j, i"),
        *("store[{count} % 3] = {line}", "store[{count} % 3, 1] += {point}", "store *= 0.9"),
        *("store[0][{count} % 2] = {real}", "store[store > {number}] = 0.25"),
    ],
    # What a join cannot follow, and what raises.
    "hazard": [
        *(
            "{LINE} = store[{count} % 3]",
            "{LINE} += 0.1",
            "{POINT} = store[1, 1]",
            "{LINE} = rows[{count}]",
        ),
        *(
            "assert {test} or {test} or {test}",
            "{COUNT} = 7 // {count}",
            "{REAL} = {count}",
            "{LINE}[0] = 1",
        ),
    ],
}
OPENING = [
    "p, q, store = line * 1, torch.ones(3), torch.zeros(3, 3)",
    "s, t, i, j, u, v = line[0] * 1, torch.tensor(0.25), int(start), 1, 0.5, line[1].item()",
]
RETURN = "return p - q * 2 + store, s + t * 3 + u - v * 2, torch.tensor(i * 100 + j)"
HELPERS = """
def slope(x):
    return torchext.grad(lambda x: (x.sin() * x.flip(0)).sum())(x)

def damped(x, times):
    for _ in range(times % 3):
        if x.sum() < -0.517:
            return -x
        x = x / 2
    return x
"""


def rules_for(kind, depth):
    """The first three tests hold no other, so they end the recursion."""
    return GRAMMAR[kind][: 3 if kind == "test" and depth <= 0 else None]


class Writer:
    def __init__(self, rng):
        self.rng = rng

    def phrase(self, kind, depth=2):
        return expanded(self.rng, VARIABLES, rules_for, kind, depth)

    def block(self, depth, in_loop):
        count = self.rng.randint(1, 3)
        return indented([x for _ in range(count) for x in self.statement(depth, in_loop)])

    def statement(self, depth, in_loop):
        chance = self.rng.random()
        if depth < 3 and chance < 0.2:
            return self.loop(depth)
        if depth < 3 and chance < 0.45:
            return self.branch(depth, in_loop)
        return [self.phrase("hazard" if chance > 0.96 else "statement")]

    def branch(self, depth, in_loop):
        exits = [RETURN, *["break", "continue"] * (2 * in_loop)]
        lines = [f"if {self.phrase('test')}:"]
        if self.rng.random() < 0.4:
            before = self.block(3, in_loop) if self.rng.random() < 0.3 else []
            return [*lines, *before, *indented([self.rng.choice(exits)])]
        lines += self.block(depth + 1, in_loop)
        return lines + (["else:", *self.block(depth + 1, in_loop)] * (self.rng.random() < 0.5))

    def loop(self, depth):
        left = f"left{depth}"
        head = self.rng.choice(
            [
                [f"for j in range(({self.phrase('count', 1)}) % 4):"],
                ["for i, q in enumerate(rows):"],
                ["for v in (0.25, -0.75):"],
                ["for _ in range(4):"],
                [
                    f"{left} = 4",
                    f"while {left} and ({self.phrase('test', 1)}):",
                    f"    {left} -= 1",
                ],
            ]
        )
        ending = ["else:", *self.block(3, False)] if self.rng.random() < 0.15 else []
        return [*head, *self.block(depth + 1, True), *ending]

    def function(self):
        body = [
            *OPENING,
            # No kernel reads a clock, so then each loop is fused by itself.
            *["time.perf_counter()"] * (self.rng.random() < 0.4),
            *self.statement(2, False),
            *self.loop(1),
            *self.statement(2, False),
            RETURN,
        ]
        return "\n".join([HELPERS, "def f(line, rows, start):", *indented(body), ""])


def _outcome(compute):
    try:
        return compute()
    except (IndexError, ZeroDivisionError, AssertionError, TypeError, RuntimeError) as error:
        return type(error)


def trial(seed):
    """Returns "differs", or else how it ran, and a description."""
    source, name = Writer(random.Random(seed)).function(), f"<fused program {seed}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return _compare(seed, compile(source, name, "exec")), f"# seed {seed}\n{source}"
    finally:
        torch.set_default_dtype(dtype)


def _compare(seed, code):
    options = {"generator": torch.Generator(DEVICE).manual_seed(seed)}
    scope = {
        "torch": torch,
        "torchext": torchext,
        "math": math,
        "time": time,
        "TILT": torch.tensor([0.031, -0.173, 0.293]),
    }
    exec(code, scope := scope | {"weight": torch.randn(3, 3, **options) / 2})
    batch = torch.randn(7, 3, **options), torch.randn(7, 5, 3, **options), torch.arange(7) % 4
    own, theirs = ([x.clone() for x in batch] for _ in range(2))
    expected = _outcome(lambda: [*map(torch.stack, zip(*map(scope["f"], *theirs))), *theirs])
    report = _outcome(lambda: torchext.explain(torchext.vmap(scope["f"], fuse=True))(*own))
    if isinstance(expected, type) or isinstance(report, type):
        return "raises" if report is expected else "differs"
    if _outcome(lambda: torch.testing.assert_close([*report.result, *own], expected)):
        return "differs"
    if all(report.fused.values()):
        return "unfused"
    return (
        "loops fused"
        if "time" in scope["f"].__code__.co_names or any(report.fused.values())
        else "fused"
    )


def main(first, count):
    torch.set_num_threads(1)
    verdicts = collections.Counter()
    for seed in range(first, first + count):
        verdict, description = trial(seed)
        verdicts[verdict] += 1
        if verdict == "differs":
            print(description, flush=True)
    print(dict(verdicts))
    return verdicts["differs"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
