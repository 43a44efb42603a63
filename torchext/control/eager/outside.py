"""What a converted run leaves in objects that are older than it.

Each example has seen those as they were before the run, with only its own changes. In a loop it
would have seen the earlier examples' too. That makes no difference in three cases:

    a log       a list that is only appended to: it gets each example's entries in turn
    a total     a number that is only added to: it gets what each example has added
    scratch     a place that is overwritten before it is read: it gets the last example's value

Any other place that is left different in each example has the examples run alone.
"""

import gc
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from operator import is_
from types import CellType, FunctionType
from typing import Any

from torch import Tensor

from torchext.control.eager import per_example
from torchext.control.eager.changes import Change, Entry, Field, Tail
from torchext.control.eager.containers import RESET
from torchext.control.eager.merging import attributes_of, blank_like, state_of, widened
from torchext.control.eager.per_example import KINDS, SCALARS, PerExampleChoice, PerExampleScalar
from torchext.control.eager.run import Run
from torchext.core import frames
from torchext.core.containers import UNBOUND, contents, is_same, refill
from torchext.core.native import C

_ADVICE = "Return it, or append it to a list that the function does not read"


def final_values(run: Run, keeps_logs: bool, may_log: bool) -> Iterator[tuple[Change, Any]]:
    """What to set each place to, if the run is kept.

    With `keeps_logs`, it is a run of the whole mapped function. With `may_log`, its examples are
    the next in the loop's order.
    """
    columns, has_logged, has_counted = _Columns(run), False, False
    for key, change in run.sides[0].changes.items():
        now, how = change.get(), run.writes.get(key)
        if now is change.old:
            continue
        differs = holds_per_example(run, now)
        of_each = columns.of_items if type(change) is Tail else columns.of
        if keeps_logs and how is not RESET and (combine := _combination(run, key, change, now)):
            _check_may_log(run, may_log)
            has_logged = True
            yield change, combine(of_each(now)[run.repeats_first :])
        elif differs and keeps_logs and how is RESET and type(change) in (Tail, Entry, Field):
            _check_may_log(run, may_log)
            yield change, of_each(now)[-1]
        elif differs:
            run.level.split(
                "a Python value that differs is left in an object from outside", _ADVICE
            )
        elif keeps_logs and how is not RESET:
            if _may_be_log(run, change, now):
                run.level.split("a deque from outside, or a list that is put there, grows", _ADVICE)
            has_counted |= _is_counter(change, now)
    # A counter that moved once would not fit a log or a total that has all the examples.
    if has_counted and has_logged:
        run.level.split("the function reads a counter from outside that it changes", _ADVICE)


def _may_be_log(run: Run, change: Change, now: Any) -> bool:
    """A list that is put outside while empty may be a log, or a cache that one example fills."""
    if isinstance(change.owner, deque):
        return not is_same(now, change.old)
    return id(now) in run.stored_empty and bool(now) and type(change.old) is not list


def _is_counter(change: Change, now: Any) -> bool:
    pairs = zip(change.old, now) if type(change) is Tail else [(change.old, now)]
    return any(type(a) in (int, float) and type(b) in (int, float) and a != b for a, b in pairs)


def settle_shadows(run: Run) -> None:
    """Leaves one case of each `.grad` and generator that differs between this run's examples."""
    level, shadows = run.level, run.objects.shadows
    for key, (change, choice) in list(shadows.items()):
        owner = change.owner
        if run.outer and not level.peel(choice.which.tensor)[1]:
            continue
        if (
            C.level_of(owner) is level
            if isinstance(owner, Tensor)
            else run.is_newer(owner, run.sides[0])
        ):
            del shadows[key]
        else:
            _check_may_log(run, True)
            change.finish(choice)


def _combination(run: Run, key: Hashable, change: Change, now: Any) -> Callable[[Any], Any] | None:
    """For a log or a total: how to make it from what each example has left."""
    old = change.old
    if type(change) is Tail and len(now) > len(old) and all(map(is_, old, now)):
        if id(change.owner) in run.reads:
            run.level.split("the function reads a list from outside that it appends to", _ADVICE)
        return lambda each: [*old, *(entry for own in each for entry in own[len(old) :])]
    if type(how := run.writes.get(key)) is not tuple or not run.reads.isdisjoint((how[0], key[0])):  # type: ignore[index]
        return None
    start, options = how[1], now.options if type(now) is PerExampleChoice else [now]
    is_number = all(x is UNBOUND or type(x) in (int, float, PerExampleScalar) for x in options)
    if not (is_number and (type(start) is int or (type(start) is float and math.isfinite(start)))):
        return None
    return lambda each: sum((x - start for x in each if x is not UNBOUND), start)


def _check_may_log(run: Run, may_log: bool) -> None:
    # What is outside this vmap may belong to each example of an enclosing one.
    for level in frames.levels(C.VmapLevel):
        if level.id < run.level.id:
            level.split("an inner vmap changes a list or a number from outside it", "Return it")
    if not may_log:
        run.level.split("the function changes a list or a number from outside it", "Return it")


def holds_per_example(run: Run, value: Any) -> bool:
    """Looks into containers, and into the objects that the run has made."""
    waiting, seen = [value], {}
    while waiting:
        if type(value := waiting.pop()) in KINDS:
            return True
        if type(value) not in SCALARS and id(value) not in seen:
            seen[id(value)] = value
            waiting += per_example.members_of(value) or ()
            if type(value) is FunctionType:
                waiting += map(contents, value.__closure__ or ())
            elif run.is_newer(value, run.sides[0]) and type(value) is not CellType:
                waiting += (attributes_of(value) or {}).values()
                waiting += gc.get_referents(value) if per_example.has_slots(type(value)) else ()
    return False


class _Columns:
    """Takes a value apart into what it is in each example."""

    def __init__(self, run: Run) -> None:
        self._run, self._size = run, run.level.batch_size
        # By the value's id, so that an alias stays one. The value is kept alive beside it.
        self._known: dict[int, tuple[list[Any], Any]] = {}

    def of(self, value: Any) -> list[Any]:
        if id(value) not in self._known:
            self._known[id(value)] = self._taken_apart(value), value
        return self._known[id(value)][0]

    def _taken_apart(self, value: Any) -> list[Any]:
        kind, run = type(value), self._run
        if kind is PerExampleScalar:
            return widened(value).values()
        if kind is PerExampleChoice:
            options = list(map(self.of, value.options))
            return [options[which][i] for i, which in enumerate(self.of(value.which))]
        if issubclass(kind, Tensor):
            run.left_outside.append(widened_tensor := C.Fork.widen(value))
            rows, is_batched = run.level.peel(widened_tensor)
            below = C.current_frame().parent  # type: ignore[union-attr]
            if is_batched:
                return list(C.run_in_frame(below, rows.unbind, ()))
            is_new = rows is not value and C.is_fresh(value)
            return [
                C.run_in_frame(below, rows.clone, ()) if is_new else rows for _ in range(self._size)
            ]
        if issubclass(kind, tuple) and per_example.is_rebuilt(kind):
            return [per_example.like(value, items) for items in self.of_items(value)]
        # An older object is one and the same for all the examples.
        if (state := state_of(value)) is None or not run.is_newer(value, run.sides[0]):
            is_new = run.is_newer(value, run.sides[0])
            if (is_new or kind is FunctionType) and holds_per_example(run, value):
                run.level.split(f"a {kind.__name__} that differs is left outside", _ADVICE)
            return [set(value) if is_new and kind is set else value for _ in range(self._size)]
        self._known[id(value)] = (copies := [blank_like(value) for _ in range(self._size)]), value
        if isinstance(state, dict):
            columns = [(key, self.of(item)) for key, item in state.items()]
            each: Any = (
                {k: x[i] for k, x in columns if x[i] is not UNBOUND} for i in range(self._size)
            )
        else:
            each = self.of_items(state)
        for made, held in zip(copies, each):
            refill(state_of(made), held)
        return copies

    def of_items(self, items: Any) -> list[list[Any]]:
        entries = [list(map(self.of, x)) for x in per_example.entries_of(list(items))]
        return [[item[i] for has_it, item in entries if has_it[i]] for i in range(self._size)]
