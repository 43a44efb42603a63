"""Random small programs under the transforms, against loops and plain autograd.

    python -m programs FIRST COUNT

A seed gives a function, a nest of transforms and arguments. The function works on a few variables
that alias one another: it makes views, writes through them, reads values and branches on them.
"""

import collections
import linecache
import random
import string
import sys
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from devices import DEVICE
from torch.autograd import forward_ad

import torchext

SIZE = 4

# In a rule, `{grid}` is any expression of that kind, and `{GRID}` a variable of it. A grid is a
# square matrix, a line a vector, a point has no dimensions, and a place is an index.
VARIABLES = {
    "GRID": ["a", "b", "c"],
    "LINE": ["p", "q", "r"],
    "POINT": ["s", "t"],
    "PLACE": ["i", "j"],
}
GRAMMAR = {
    "grid": [
        "{GRID}",
        "{GRID}.mT",
        "{GRID}[:, :]",
        "{GRID}.unsqueeze(1).squeeze(1)",
        "{GRID}.detach()",
        "{grid} - {line}",
        "{grid} * {point}",
        "torch.sin({grid} @ {grid})",
        "{line}[:, None] * {line}",
        "{grid}.triu()",
        "{grid}.log_softmax(0).exp()",
        "{grid}.roll(int({place}), 1)",
        "{grid}.where({grid} < {number}, {point})",
        "torch.diag_embed({line})",
        "torch.ones(SIZE, SIZE)",
        "weight.cos()",
        "Softsign.apply({grid})",
    ],
    "line": [
        "{LINE}",
        "{LINE}[:]",
        "{GRID}[{place}]",
        "{GRID}[:, {place}]",
        "{GRID}[-1]",
        "{GRID}.diagonal()",
        "{GRID}[1:][1:].mT[:, 0]",
        "{line} + {line}",
        "{line} * {point}",
        "{line}.atan()",
        "{line}.cumsum(0)",
        "{grid}.mean(1)",
        "weight @ {line}",
        "torch.nn.functional.linear({line}, {grid}, {line})",
        "torch.cat([{LINE}[{PLACE} :], -{LINE}[:0], TILT])[:SIZE]",
        "({LINE}, {LINE}.neg())[{place} % 2]",
        "torch.zeros(SIZE)",
        "torch.tensor([0.5, -1.0, 2.0, 0.25])",
        "torch.tensor({line}.tolist())",
        "Softsign.apply({line})",
    ],
    "point": [
        "{POINT}",
        "{LINE}[{place}]",
        "{LINE}[2]",
        "{GRID}[{place}, {place}]",
        "{GRID}[{place}][{place}]",
        "{point} * {point}",
        "{point}.cos()",
        "{line}.dot({line})",
        "{grid}.mean()",
        "{LINE}[TILT * {place} > 0.1].sum()",
        "{line}[{place} :].sum()",
        "torch.tensor({number})",
    ],
    "place": [
        "{PLACE}",
        "({PLACE} + 3) % SIZE",
        "({line} + TILT).argmin()",
        "({line} < {number}).sum() % SIZE",
        "torch.tensor(2)",
    ],
    "test": [
        "{point} < {number}",
        "{place} != 2",
        "({line} < {number}).all()",
        "float({point}.detach()) > {number}",
    ],
    "number": ["-0.83", "-0.29", "0.17", "0.61", "1.31"],
    # The value that is written is a new tensor: writes that overlap their source are undefined.
    "statement": [
        "{GRID} = {grid}",
        "{LINE} = {line}",
        "{LINE} = {line}",
        "{POINT} = {point}",
        "{PLACE} = {place}",
        "{GRID} -= {line}.clone()",
        "{LINE} += {line}.clone()",
        "{POINT} += {point}.clone()",
        "{GRID}.mul_({number})",
        "{LINE}.clamp_(min={number})",
        "{LINE}.copy_({line}.clone())",
        "{GRID}[{place}] = {line}.clone()",
        "{GRID}[:, {place}] *= {number}",
        "{GRID}[{place}][{place}] = {point}.clone()",
        "{GRID}[{grid} < {number}] = {number}",
        "{GRID}.mT[2].add_({line}.clone())",
        "{LINE}[{place}] -= {point}.clone()",
        "{LINE}[{place} :] = {number}",
        "{LINE}[::2].fill_({point}.clone())",
        "Halve.apply({LINE})",
    ],
}
OPENING = [
    "a, b, c = grid * 1, weight * 1, torch.zeros(SIZE, SIZE)",
    "p, q, r = line * 1, b[1], torch.ones(SIZE)",
    "s, t = point * 1, torch.tensor(0.25)",
    "i, j = place, (place + 1) % SIZE",
]
RETURN = "return (a - b * 2 + c * 3) * TILT + p[:, None] + q - r * 2 + s, q * t"

# Innermost first. "autograd" is plain autograd on both sides.
NESTS = """vmap, vmap, vmap vmap, grad, jvp, jacrev, jacfwd, functionalize, grad vmap, vmap grad,
    jvp vmap, vmap jvp, grad grad, grad jvp, autograd vmap, vmap autograd, jacrev vmap,
    functionalize vmap, vmap functionalize, functionalize grad, grad functionalize,
    functionalize jvp, grad vmap grad, vmap grad vmap"""
# grid, line, point, place, weight
SHAPES = [(SIZE, SIZE), (SIZE,), (), (), (SIZE, SIZE)]
PLACE = 3


class Softsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x / (1 + x * x).sqrt()

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 + ctx.saved_tensors[0] ** 2) ** -1.5

    jvp = backward


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.div_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad / 2

    @staticmethod
    def jvp(ctx, tangent):
        return tangent.div_(2)


def expanded(rng, variables, rules_for, kind, depth):
    """A random phrase of that kind. `rules_for(kind, depth)` gives the rules to choose from."""
    if kind in variables:
        return rng.choice(variables[kind])
    if depth <= 0 and kind.upper() in variables:
        return rng.choice(variables[kind.upper()])
    text = ""
    for literal, hole, _, _ in string.Formatter().parse(rng.choice(rules_for(kind, depth))):
        part = expanded(rng, variables, rules_for, hole, depth - rng.randint(1, 2)) if hole else ""
        text += literal + (part if part.isidentifier() or not part else f"({part})")
    return text


class Writer:
    """Writes the source of a function."""

    def __init__(self, rng):
        self.rng = rng

    def phrase(self, kind, depth=3):
        return expanded(self.rng, VARIABLES, lambda kind, _: GRAMMAR[kind], kind, depth)

    def block(self, length, depth=0):
        return [line for _ in range(length) for line in self.statement(depth)]

    def statement(self, depth):
        forms = [self.branch, self.count, self.repeat, self.leave]
        if depth < 2 and self.rng.random() < 0.25:
            return self.rng.choices(forms, [4, 1, 1, 1])[0](depth)
        return [self.phrase("statement")]

    def body(self, depth):
        return indented(self.block(self.rng.randint(1, 2), depth + 1))

    def branch(self, depth):
        lines = [f"if {self.phrase('test', 2)}:", *self.body(depth)]
        return lines + (["else:", *self.body(depth)] if self.rng.random() < 0.5 else [])

    def count(self, depth):
        return [f"for _ in range({self.phrase('place', 1)}):", *self.body(depth)]

    def repeat(self, depth):
        stop = [f"if {self.phrase('test', 2)}:", "    break"]
        return ["for _ in range(3):", *indented(stop), *self.body(depth)]

    def leave(self, depth):
        return [f"if {self.phrase('test', 2)}:", *indented([RETURN])]

    def function(self):
        lines = [*OPENING, *self.block(self.rng.randint(2, 7)), RETURN]
        return "\n".join(["def f(grid, line, point, place, weight):", *indented(lines), ""])


def indented(lines):
    return ["    " + line for line in lines]


def _loop(func, in_dims, chunk_size=None):
    def mapped(*args):
        size = next(x.shape[dim] for x, dim in zip(args, in_dims) if dim is not None)
        results = [
            func(*(x if dim is None else x.select(dim, n) for x, dim in zip(args, in_dims)))
            for n in range(size)
        ]
        return tuple(map(torch.stack, zip(*results)))

    return mapped


def _gradient(func, argnums):
    def gradient(*args):
        args = [x.clone().requires_grad_() if n in argnums else x for n, x in enumerate(args)]
        chosen = [args[n] for n in argnums]
        # The second term gives the output a history, whatever the function does.
        output = func(*args) + sum(x.sum() for x in chosen) * 0
        return torch.autograd.grad(output, chosen, create_graph=True)

    return gradient


def _jvp(func, primals, tangents):
    with forward_ad.dual_level():
        outputs = func(*(forward_ad.make_dual(x.clone(), dx) for x, dx in zip(primals, tangents)))
        found = [forward_ad.unpack_dual(y).tangent for y in outputs]
    return None, tuple(torch.zeros_like(y) if dy is None else dy for y, dy in zip(outputs, found))


def _jacobian(func):
    return lambda x: torch.autograd.functional.jacobian(func, x)


PLAIN = SimpleNamespace(
    vmap=_loop,
    grad=_gradient,
    jvp=_jvp,
    jacrev=_jacobian,
    jacfwd=_jacobian,
    functionalize=lambda func: func,
)


def _weighted_sum(outputs):
    return sum((y.flatten() * torch.linspace(-1, 2, y.numel())).sum() for y in outputs)


def _apply(library, func, name, options):
    """Each transform gives a function of the same five arguments, which returns a tuple."""
    if name in ("grad", "autograd"):
        grad = library.grad if name == "grad" else _gradient
        return grad(lambda *args: _weighted_sum(func(*args)), (0, 1, 2, 4))
    if name == "jvp":
        return lambda grid, line, point, place, weight: library.jvp(
            lambda grid, line, weight: func(grid, line, point, place, weight),
            (grid, line, weight),
            (grid.sin(), line.sin(), weight.sin()),
        )[1]
    transform = getattr(library, name)
    if name in ("jacrev", "jacfwd"):
        return lambda grid, line, *rest: transform(lambda x: func(grid, x, *rest))(line)
    return transform(func, **options)


@dataclass
class Program:
    seed: int
    source: str
    # Each transform's name and options, innermost first.
    nest: list[tuple[str, dict]]
    shapes: list[tuple[int, ...]]

    @staticmethod
    def draw(seed):
        rng = random.Random(seed)
        nest, shapes = [], SHAPES
        for name in rng.choice(NESTS.split(",")).split():
            options = {}
            if name == "vmap":
                size = rng.choice([1, 2, 3] if shapes is not SHAPES else [1, 2, 5, 6, 11])
                mapped = [rng.random() < chance for chance in (0.7, 0.7, 0.7, 0.7, 0.15)]
                mapped[rng.randrange(4)] = True
                dims = [rng.randint(0, len(x)) if m else None for x, m in zip(shapes, mapped)]
                shapes = [x if d is None else (*x[:d], size, *x[d:]) for x, d in zip(shapes, dims)]
                options = {"in_dims": tuple(dims), "chunk_size": rng.choice([None, None, 4])}
            nest.append((name, options))
        return Program(seed, Writer(rng).function(), nest, shapes)

    def __str__(self):
        return f"# seed {self.seed}: {self.nest}\n{self.source}"

    def function(self):
        # With its source on record, as that of a function in a file is.
        name = f"<program {self.seed}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(True), name
        # `TILT` breaks ties, on which rounding would decide.
        tilt = torch.tensor([0.031, -0.173, 0.293, -0.067])
        scope = {"torch": torch, "SIZE": SIZE, "TILT": tilt, "Softsign": Softsign, "Halve": Halve}
        exec(compile(self.source, name, "exec"), scope)
        return scope["f"]

    def run(self, library):
        generator = torch.Generator(DEVICE).manual_seed(self.seed)
        args = [torch.randn(shape, generator=generator) for shape in self.shapes]
        args[PLACE] = torch.randint(SIZE, self.shapes[PLACE], generator=generator)
        func = self.function()
        for name, options in self.nest:
            func = _apply(library, func, name, options)
        return [*func(*args), *args]


def trial(seed):
    """Returns "equal", "differs", "refused" or "invalid" (the loop raises), and a description."""
    program, dtype = Program.draw(seed), torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings(action="ignore"), torchext.loop_fallback("allow"):
            verdict, reason = _compare(program)
    finally:
        torch.set_default_dtype(dtype)
    return verdict, f"{program}# {reason}"


def _compare(program):
    try:
        expected = program.run(PLAIN)
    except RuntimeError as error:
        return "invalid", error
    try:
        found = program.run(torchext)
    except RuntimeError as error:
        return "differs" if "INTERNAL ASSERT" in str(error) else "refused", error
    try:
        torch.testing.assert_close(found, expected, equal_nan=True)
    except AssertionError as error:
        return "differs", error
    return "equal", ""


def main(first, count):
    torch.set_num_threads(1)
    verdicts = collections.Counter()
    for seed in range(first, first + count):
        verdict, description = trial(seed)
        verdicts[verdict] += 1
        if verdict in ("differs", "refused"):
            print(f"# {verdict}\n{description}\n", flush=True)
    print(dict(verdicts))
    return verdicts["differs"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
