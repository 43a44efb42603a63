"""One loop as a kernel, in a function that the eager back end runs. See Note [Fusing].

The loop is recorded outside all levels. Whatever it meets of the batch gets a stand-in, and the
kernel takes the rows of the open subset. If it is refused, or an example stops it, nothing has
changed, and the eager back end runs the loop.
"""

import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor

from torchext._context import setting
from torchext.control.eager import calls as eager_calls
from torchext.control.eager import per_example
from torchext.control.eager import run as eager
from torchext.control.eager.merging import note_sources
from torchext.control.eager.per_example import PerExampleScalar
from torchext.control.fused import calls, entry, program, py_builtins, source
from torchext.control.fused.flow import cells_by_name
from torchext.control.fused.numbers import Number
from torchext.control.fused.program import Plan
from torchext.control.fused.recording import in_memory
from torchext.control.fused.stand_ins import Output, Part
from torchext.core import call_site, frames
from torchext.core.containers import UNBOUND, contents, refill
from torchext.core.native import C

# For one loop in one call, which may meet other shapes at each start.
_MOST_KERNELS = 4

# By a converted function's code and a line: the loop that starts there.
_codes: weakref.WeakKeyDictionary[CodeType, dict[int, Any]] = weakref.WeakKeyDictionary()


def _launched(run: eager.Run, body: Callable[[Part], Sequence[Any]], plan: Plan) -> list[Any]:
    """The values that `body` gives, in the examples of the open subset."""

    def start() -> Part:
        # What a refused recording has read must not count.
        C.record_reads((part := Part(run, plan)).reads)
        return part

    def record(part: Part) -> list[Any]:
        outputs = [*map(part.stored, body(part))]
        part.check()
        return outputs

    reads = C.record_reads(None)
    try:
        with setting(eager.thread, None):
            part, outputs = C.run_in_frame(None, entry.record, (start, record))
    finally:
        C.record_reads(reads)
    try:
        values = [*map(_Launch(part).real, outputs)]
    finally:
        part.release()
    # What a loop would cost is no longer known.
    run.cost.size = 0
    run.reads.update(part.reads)
    return values


class _Launch:
    """Runs a part's kernel on the open subset, and turns its rows into eager values."""

    def __init__(self, part: Part) -> None:
        self._part, self._examples = part, (examples := C.examples_of([*part.inputs.values()]))
        if examples.padded or not examples.count:
            raise entry.Refusal("the inner batch is empty for some examples", part.site)
        self._sources, self._groups = source.sources(part.steps), part.joined_groups()
        self._made: dict[int, Any] = {}
        # By a group of buffers: the tensors that a loop might have in one memory.
        self._related: dict[int, list[Tensor]] = defaultdict(list)
        for number, buffer in enumerate(part.buffers):
            if number in part.inputs or buffer.kind == "shared":
                tensor = part.inputs.get(number, part.originals.get(id(buffer.data), buffer.data))
                self._related[self._groups[number]].append(tensor)
        for i, number in enumerate(part.inputs):
            part.buffers[number].data = C.run_in_frame(None, in_memory, (examples.rows(i),))
        C.run_in_frame(None, entry.run, (part, examples.count))

    def real(self, output: Any) -> Any:
        if type(output) is not Output:
            return per_example.like(output, [*map(self.real, output)])
        if output.place and id(output.value) not in self._made:
            self._made[id(output.value)] = self._of_rows(output.value, output.place)
        return self._made.get(id(output.value), output.value)

    def _of_rows(self, value: Any, place: program.View) -> Any:
        part, is_number = self._part, type(value) is Number
        given = part, place, "cpu" if is_number else value.device
        rows = C.run_in_frame(None, entry.rows_of, given)
        used = [x for number, x in part.inputs.items() if number in self._sources[place.buffer]]
        # As on the eager back end, a value differs only if it must.
        bits = rows[..., None].view(torch.uint8)
        if (is_number or not used) and (bits == bits[0]).all():
            tensor = rows[0].clone()
            if is_number:
                return tensor.item()
        elif used and C.examples_of(used).depth < self._examples.depth:
            raise entry.Refusal("it leaves a value that only an outer vmap maps", part.site)
        else:
            tensor = self._examples.wrap_rows(rows)
        if is_number:
            return PerExampleScalar(tensor)
        related = self._related[self._groups[value.place.buffer]]
        if any(map(per_example.is_borrowed, related)):
            raise entry.Refusal("it may leave a tensor that shares an array's memory", part.site)
        if related:
            note_sources(part.run, tensor, related)
        for other in related:
            self._examples.note_copy(tensor, other)
        related.append(tensor)
        return tensor


class Fuser:
    """For one call of a function that is not fused as a whole."""

    def __init__(self) -> None:
        # By a loop's line: why it was not fused, or "" if it was.
        self.reasons: dict[call_site.CallSite, str] = {}
        self._kernels: Counter[call_site.CallSite] = Counter()

    def _tried(self, site: call_site.CallSite, key: Any, body: Any) -> list[Any] | None:
        levels, before = frames.levels(C.Level), entry.kernel_count()
        try:
            if reason := entry.obstacle(any(type(x) is not C.VmapLevel for x in levels)):
                raise entry.Refusal(reason, site)
            values = entry.planned(key, partial(_launched, eager.active(), body))
        except entry.Refusal as refusal:
            values, reason = None, refusal.reason
            if refusal.site != site and not call_site.is_in_library(refusal.site[0]):
                reason += ", at {}:{}".format(*refusal.site)
        except entry.Failure:
            values, reason = None, "an example raises, or has a number that only Python can"
        self._kernels[site] += entry.kernel_count() - before
        is_restless = self._kernels[site] >= _MOST_KERNELS
        self.reasons[site] = reason or ("it needs another kernel each time" if is_restless else "")
        return values

    def loop(self, frame: FrameType, state: Any, live: Sequence[str]) -> "Finished | None":
        """For the loop that `frame` starts. `state` has the variables that it assigns."""
        site = frame.f_code.co_filename, (line := state.__code__.co_firstlineno)
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if self.reasons.get(site) or is_generator or call_site.is_in_library(site[0]):
            return None
        if line not in (known := _codes.setdefault(frame.f_code, {})):
            known[line] = eager_calls.converter.loop_at(frame, line, calls.BACK_END)
        if (code := known[line]) is None:
            return None
        cells = cells_by_name(state)
        before = {name: contents(cell) for name, cell in cells.items()}
        variables = dict(snapshot := frame.f_locals)
        # Before Python 3.13 it is a copy, which would keep the variables' old values alive.
        if type(snapshot) is dict:
            snapshot.clear()

        def body(part: Part) -> list[Any]:
            # A closure that the loop calls may share the cells that it assigns.
            closure = [cells.get(name) or CellType() for name in code.co_freevars]
            try:
                given = part.given_at_first(variables.get(x, UNBOUND) for x in code.co_freevars)
                for cell, value in zip(closure, given):
                    refill(cell, value)
                with part:
                    part.adapted(FunctionType(code, frame.f_globals, None, None, (*closure,)))()
                return [contents(cells[name]) for name in live]
            finally:
                for name, cell in cells.items():
                    refill(cell, before[name])

        values = self._tried(site, code, body)
        return None if values is None else Finished(cells, dict(zip(live, values)))

    def while_loop(self, cond_fn: Any, body_fn: Any, state: tuple[Any, ...]) -> Any:
        def body(part: Part) -> Any:
            given = part.given_at_first((cond_fn, body_fn, state))
            with part:
                return calls.converted(py_builtins.while_loop)(*given)

        site, key = call_site.find(), getattr(body_fn, "__code__", type(body_fn))
        values = None if self.reasons.get(site) else self._tried(site, key, body)
        return values and tuple(values)


class Finished:
    """Stands for a loop that has run."""

    def __init__(self, cells: dict[str, CellType], values: dict[str, Any]) -> None:
        self._cells, self._values = cells, values

    def resumes(self) -> bool:
        return False

    def over(self, _: Any) -> tuple[()]:
        return ()

    def join(self) -> None:
        for name, cell in self._cells.items():
            refill(cell, self._values.pop(name, UNBOUND))
