"""A record as C++: a function of one example for each stretch between unfused operators."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchext.control.fused import program
from torchext.control.fused.prelude import PRELUDE
from torchext.control.fused.program import C_TYPES, Compute, Control, Kind, Unfusable, Unfused, View

# Of one example's variables, on a thread's stack.
_MOST_BYTES = 1 << 18
_CODES = "".join(
    f"#define {name} {getattr(program, name)}\n" for name in ("OUT_OF_RANGE", "BY_ZERO", "UNSURE")
)


def element(view: View, cast: torch.dtype | None = None, more: str = "") -> str:
    """Its element at the indices `i0`, `i1` and so on. `more` is added to the offset."""
    terms = [f"i{d} * {n}" for d, n in enumerate(view.strides) if n and view.shape[d] != 1]
    terms += [f"b{buffer}[0] * {stride}" for buffer, stride in view.shifts]
    place = f"b{view.buffer}[{' + '.join([str(view.offset), *terms])}{more}]"
    return place if cast in (None, view.dtype) else f"{C_TYPES[cast]}({place})"


def loops(shape: Sequence[int], body: str, dims: Any = None) -> str:
    """Runs `body` at each index of the dimensions `dims`, or of all."""
    chosen = (d for d in (range(len(shape)) if dims is None else dims) if shape[d] != 1)
    heads = (f"for (Int i{d} = 0; i{d} < {shape[d]}; ++i{d}) " for d in chosen)
    return f"{''.join(heads)}{{ {body} }}"


def views_in(value: Any) -> Iterator[View]:
    if type(value) is View:
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from views_in(each)


def _buffers_in(value: Any) -> set[int]:
    return {n for view in views_in(value) for n in (view.buffer, *(x for x, _ in view.shifts))}


def sources(steps: list[Any]) -> dict[int, set[int]]:
    """For each buffer: those that its values are computed from, at any remove."""
    found: dict[int, set[int]] = defaultdict(set)
    pairs = [(_buffers_in(x.outputs), _buffers_in(x[2:])) for x in _computations(steps)]
    # A loop's later steps feed its earlier ones.
    before = -1
    while before < (before := sum(map(len, found.values()))):
        for outputs, inputs in pairs:
            for output in outputs:
                found[output].update(inputs, *(found[x] for x in inputs))
    return found


def _computations(steps: list[Any]) -> Iterator[Compute]:
    for step in steps:
        yield from _computations(step) if type(step) is list else [step] * (type(step) is Compute)


class Layout(NamedTuple):
    """The kernel's words are the seed's address, whether examples draw apart, and then `passed`."""

    source: str
    # A kernel's name and the buffers that it is passed, or an operator.
    stages: list[tuple[str, list[int]] | Unfused]
    # The buffers that pass between stages, and so need a row for each example.
    spilled: list[int]


def lay_out(steps: tuple[Any, ...], buffers: Sequence[tuple[Kind, torch.dtype, int]]) -> Layout:
    stretches: list[Any] = [()]
    for step in steps:
        stretches[-1:] = (
            [stretches[-1], step, ()] if type(step) is Unfused else [(*stretches[-1], step)]
        )
    used = list(map(_buffers_in, stretches))
    outside = set().union(*(x for x, each in zip(used, stretches) if type(each) is Unfused))
    spilled = [
        n
        for n, (kind, _, _) in enumerate(buffers)
        if kind in ("local", "copied") and (n in outside or sum(n in x for x in used) > 1)
    ]
    parts, stages = [_CODES, PRELUDE], list[Any]()
    for number, (stretch, own) in enumerate(zip(stretches, used)):
        if type(stretch) is Unfused:
            stages.append(stretch)
        elif stretch:
            declarations, passed = _declarations(sorted(own), buffers, spilled)
            parts.append(_function(number, [*declarations, *_statements(stretch, buffers)]))
            parts.append(f"KERNEL(kernel{number}, example{number}, {len(passed) + 2})")
            stages.append((f"kernel{number}", passed))
    return Layout("\n".join(parts), stages, spilled)


def _declarations(used: list[int], buffers: Any, spilled: list[int]) -> tuple[list[str], list[int]]:
    """A negative number among those passed is `~n`, for the rows of the spilled buffer `n`."""
    lines, passed, local_bytes = [], list[int](), 0

    def word(n: int) -> str:
        passed.append(n)
        return f"words[{len(passed) + 1}]"

    for n in used:
        kind, dtype, size = buffers[n]
        name = C_TYPES[dtype]
        if kind == "number":
            field = "real" if dtype.is_floating_point else "integer"
            lines.append(f"const {name} b{n}[1] = {{{name}({word(n)}.{field})}};")
        elif kind in ("shared", "copied"):
            pointer = f"const {name}* __restrict__ {'b' if kind == 'shared' else 'start'}{n}"
            lines.append(f"{pointer} = (const {name}*){word(n)}.pointer;")
        if kind == "mapped" or n in spilled:
            rows = word(n if kind == "mapped" else ~n)
            lines.append(f"{name}* __restrict__ b{n} = ({name}*){rows}.pointer + e * {size};")
        elif kind in ("local", "copied"):
            lines.append(f"{name} b{n}[{max(size, 1)}];")
            local_bytes += size * dtype.itemsize
    if local_bytes > _MOST_BYTES:
        raise Unfusable(f"each example's tensors take {local_bytes:,} bytes, too many to gain")
    return lines, passed


def _function(number: int, lines: list[str]) -> str:
    head = f"INLINE int example{number}(const Word* __restrict__ words, Int e, Watch& watch) {{"
    seed = "words[0].pointer ? *(const Bits*)words[0].pointer : 0"
    draws = f"Draws draws{{{seed}, Bits(e * words[1].integer), {number}ull << 48}};"
    return "\n  ".join([head, "int bad = 0;", draws, *lines, "return bad;"]) + "\n}"


def _statements(steps: tuple[Any, ...], buffers: Any) -> Iterator[str]:
    for step in steps:
        if type(step) is Control:
            yield step.line.format(*map(element, step.args))
        elif type(step) is not Compute:
            yield from ("{", *(f"  {line}" for line in _statements(step, buffers)), "}")
        elif step.lower is not restart or buffers[step.outputs[0].buffer][0] == "copied":
            yield step.lower(*step.outputs, *step.args, **dict(step.kwargs))


def restart(whole: View) -> str:
    """Gives a constant its first value again. It is left out unless something writes to that."""
    return loops(
        whole.shape,
        f"{element(whole)} = start{whole.buffer}[{'i0' if math.prod(whole.shape) > 1 else 0}];",
    )
