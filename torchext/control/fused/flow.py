"""Branches and loops as blocks of steps, and the joins after them. See Note [Fusing]."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CellType, CodeType
from typing import Any, NamedTuple

from torch import Tensor

from torchext.control.eager import per_example
from torchext.control.fused import numbers, operators
from torchext.control.fused.numbers import Number, Real, kind_of
from torchext.control.fused.program import (
    UNSURE,
    Compute,
    Control,
    LoopPlan,
    Plan,
    Replan,
    Unfusable,
)
from torchext.control.fused.recording import Recording, thread, traced
from torchext.core import call_site
from torchext.core.containers import UNBOUND, contents, refill
from torchext.core.native import C
from torchext.core.transformed import describe

# The value of a variable that nothing will read.
DEAD = object()
_MOST_UNROLLED, _MOST_PEELED = 64, 2


class Flow(Recording):
    def __init__(self, plan: Plan, may_draw: bool) -> None:
        super().__init__(plan, may_draw)
        self.branch_count = 0
        self.loops: list[call_site.CallSite] = []
        # In order of their codes: what the branches that were left out would raise.
        self.errors: list[Exception] = []
        self.is_raising = self.has_handlers = False
        # Text has been made of a value, which only an exception may use.
        self.has_blanks = False
        # The most iterations that any loop may have.
        self.longest: float = 0

    @property
    def site(self) -> call_site.CallSite:
        own = (x for x in reversed(self.loops) if not call_site.is_in_library(x[0]))
        return next(own, None) or call_site.find()

    def met(self, value: Any, name: str = "") -> Any:
        """What stands for a value from outside. `name` is the attribute that it was read as."""
        return value

    def adapted(self, function: Any) -> Any:
        """A function, with what stands for the values that it has captured."""
        return function


def flow() -> Flow:
    return thread.recording  # type: ignore[return-value]


def new(value: Any) -> Any:
    flow().made[id(value)] = value, flow().scope
    return value


def truth(value: Any) -> bool | Number:
    if isinstance(value, Tensor):
        value = numbers.read(value) if value.numel() == 1 else bool(value)
    if type(value) is Number:
        return value if value.kind is bool else numbers.computed(bool, "{0} != 0", value)
    if inspect.isfunction(C.on_class(type(value), "__bool__")):
        raise Unfusable(f"it tests an object of type {type(value).__name__}")
    return bool(value)


def cells_by_name(state: Any) -> dict[str, CellType]:
    return dict(zip(state.__code__.co_freevars, state.__closure__ or ())) if state else {}


def _check_may_fork(code: CodeType) -> None:
    if code.co_flags & inspect.CO_GENERATOR:
        raise Unfusable("a generator branches")
    if C.current_frame():
        raise Unfusable("it branches inside another transform")


# ---- Joins


class _Mismatch(Exception):
    """Two values cannot be held in one place."""


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))


def _parts(value: Any) -> list[Any] | None:
    if type(value) is dict:
        return list(value.values())
    return list(value) if type(value) is list or isinstance(value, tuple) else None


def _rebuilt(like: Any, parts: list[Any]) -> Any:
    return dict(zip(like, parts)) if type(like) is dict else per_example.like(like, parts)


def _place_for(values: Sequence[Any], keeps: bool = True) -> Any:
    """A value like all of these, in new buffers. With `keeps`, but for what they share."""
    first, *others = values
    if keeps and all(_is_same(first, x) for x in others):
        return first
    if all(kinds := {*map(kind_of, values)}) and (len(kinds) == 1 or bool not in kinds):
        return Number(kinds.pop() if len(kinds) == 1 else Real)
    if all(isinstance(x, Tensor) for x in values):
        return traced(flow().new(first.dtype, tuple(first.shape)), first.device)
    columns = [*map(_parts, values)]
    if None in columns or len({(type(x), len(x)) for x in values}) > 1:
        return first
    return _rebuilt(first, [_place_for(column, keeps) for column in zip(*columns)])


def _moves(place: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """The pairs of views whose copies make `place` hold `value`."""
    if _is_same(place, value):
        return
    if type(place) is Number and kind_of(value) in (
        (int, float, Real) if place.kind is Real else (place.kind,)
    ):
        yield place.place, numbers.view_of(value)
    elif isinstance(place, Tensor) and isinstance(value, Tensor):
        if value.requires_grad or C.level_of(value):
            raise Unfusable("a derivative is needed through it")
        if (place.dtype, place.shape, place.device) != (value.dtype, value.shape, value.device):
            raise _Mismatch
        flow().will_join(*(views := (flow().view_of(place), flow().view_of(value))))
        yield views
    elif type(place) is type(value) and (parts := _parts(place)) is not None:
        if len(place) != len(value) or (type(place) is dict and list(place) != list(value)):
            raise _Mismatch
        # A change would reach only one of the two.
        flow().made.pop(id(value), None)
        for pair in zip(parts, _parts(value)):  # type: ignore[arg-type]
            yield from _moves(*pair)
    else:
        raise _Mismatch


def _copies(moves: Any) -> list[Compute]:
    return [
        Compute(operators.copy if a.dtype is b.dtype else numbers.as_real, (a,), (b,))
        for a, b in moves
    ]


def _joined(name: str, values: Sequence[Any], blocks: Sequence[list[Any]]) -> Any:
    """One value for those that the paths have left, with a copy at the end of each one's block."""
    live = [(value, block) for value, block in zip(values, blocks) if value is not DEAD]
    if not live or any(value is UNBOUND for value in values):
        return UNBOUND if live else DEAD
    place = _place_for([value for value, _ in live])
    try:
        for value, block in live:
            block += _copies(_moves(place, value))
    except _Mismatch:
        called = "a result" if name.startswith(".") else f"`{name}`"
        kinds = " or ".join(dict.fromkeys(_described(value) for value, _ in live))
        raise Unfusable(f"{called} is {kinds}, depending on the path") from None
    return place


def _described(value: Any) -> str:
    return "a Python number" if kind_of(value) else describe(value)


# ---- Branches


class Decided(NamedTuple):
    taken: bool

    def orelse(self) -> bool:
        return not self.taken

    def join(self) -> None:
        pass

    def pick(self, if_true: Any, if_false: Any) -> Any:
        return if_true if self.taken else if_false


_DECIDED = Decided(False), Decided(True)


def if_stmt(test: Any, state: Any = None, live: Sequence[str] = ()) -> Any:
    if type(test := truth(test)) is bool:
        return _DECIDED[test]
    _check_may_fork(sys._getframe(1).f_code)
    now = flow()
    now.branch_count += 1
    if (raising := now.plan.raising.get(now.branch_count)) is None:
        return Branch(test, cells_by_name(state), live, now.branch_count)
    side, error = raising
    now.errors.append(error)
    check = f"if ({{}} == {int(side)}) return bad ? bad : {UNSURE + len(now.errors)};"
    now.add(Control(check, (test.place,)))
    return _DECIDED[not side]


class Branch:
    taken = side = True

    def __init__(
        self, test: Number, cells: dict[str, CellType], live: Any, number: int = 0
    ) -> None:
        self._flow = now = flow()
        self._cells, self._live, self.number = cells, live, number
        self._outer, self._blocks = (now.block, now.scope), (list[Any](), list[Any]())
        self._before = self._values = {name: contents(cell) for name, cell in cells.items()}
        self._test = test.place
        now.add(Control("if ({})", (test.place,)))
        now.block += self._blocks[0], Control("else"), self._blocks[1]
        now.open.append(self)
        now.block, now.scope = self._blocks[0], object()

    def orelse(self) -> bool:
        self._values = {name: contents(cell) for name, cell in self._cells.items()}
        for name, cell in self._cells.items():
            refill(cell, self._before[name])
        self.side, self._flow.block, self._flow.scope = False, self._blocks[1], object()
        return True

    def join(self) -> None:
        self.pick(None, None)

    def pick(self, if_true: Any, if_false: Any) -> Any:
        self.side and self.orelse()
        _close(self)
        self._flow.block, self._flow.scope = self._outer
        for name, cell in self._cells.items():
            pair = self._values[name], contents(cell)
            refill(cell, _joined(name, pair, self._blocks) if name in self._live else UNBOUND)
        return _joined(".", (if_true, if_false), self._blocks)


def _close(construct: Any) -> None:
    if flow().open.pop() is not construct:
        raise Unfusable("a loop or a branch is left by an exception, or from a generator")


# ---- Loops


@dataclass(eq=False)
class Indexed:
    """A sequence whose items can be found from an index that differs."""

    length: Any
    at: Callable[[Any], Any]


class Loop:
    """Runs any iterations that are peeled, and then one that stands for all the rest."""

    def __init__(self, flag: str | None, state: Any, live: Any = (), carried: Any = ()) -> None:
        self._flow = now = flow()
        self._code = (frame := sys._getframe(1)).f_code
        self._cells, self._flag, self._live = cells_by_name(state), flag, live
        self._kept = [name for name in self._cells if name in live or name in carried]
        self.plan = now.plan.loops.setdefault((frame.f_code, frame.f_lasti), LoopPlan())
        self._outer, self._label = (now.block, now.scope), f"end{len(now.loops)}"
        now.loops.append((frame.f_code.co_filename, frame.f_lineno))
        self._may_roll = not (frame.f_code.co_flags & inspect.CO_GENERATOR or C.current_frame())
        # Whether Python could count its iterations.
        self.may_unroll = self._is_while = True
        self._is_at_head = self._has_repeated = False
        self._rounds = 0
        self._head: dict[str, Any] | None = None
        self._counter: Number | None = None
        self._branches: list[Branch] = []
        # For each way out: the live variables, and the block that leads there.
        self._exits: list[tuple[dict[str, Any], list[Any]]] = []

    def resumes(self) -> bool:
        while self._branches:
            self._branches.pop().join()
        if self._flag:
            if not self.keeps(contents(self._cells[self._flag]), is_head=False):
                return False
            refill(self._cells[self._flag], True)
        if self._head is not None:
            return self._repeat()
        self._rounds += 1
        if self._may_roll and not self.plan.is_unrolled and self._rounds > self.plan.peeled:
            self._roll()
        elif self._is_while and self._rounds > _MOST_UNROLLED:
            raise Unfusable("a loop that must be unrolled is too long")
        self._is_at_head = True
        return True

    def keeps(self, test: Any, is_head: bool = True) -> bool:
        is_head, self._is_at_head = is_head and self._is_at_head, False
        if self._branches or type(test := truth(test)) is bool:
            return self.goes_on(test)
        _check_may_fork(self._code)
        if is_head and self._is_while and self.plan.is_unrolled:
            raise Unfusable("a loop that must be unrolled has a length that differs")
        self._enter()
        self._exit(Control("if (!{})", (test.place,)))
        self._flow.scope = object()
        return True

    def goes_on(self, test: Any) -> bool:
        if type(test := truth(test)) is bool:
            return test
        _check_may_fork(self._code)
        self._branches.append(Branch(test, self._cells, self._kept))
        return True

    def _enter(self) -> None:
        if self not in self._flow.open:
            self._flow.open.append(self)

    def _exit(self, condition: Control) -> None:
        block: list[Any] = []
        self._exits.append(({name: contents(self._cells[name]) for name in self._live}, block))
        self._flow.block += condition, [block, Control(f"goto {self._label};")]

    def _roll(self) -> None:
        now = self._flow
        self._enter()
        now.longest = math.inf if self._is_while else now.longest
        self._head = {name: contents(self._cells[name]) for name in self._kept}
        for name in sorted(self.plan.carried & self._head.keys()):
            place = _place_for([self._head[name]], keeps=False)
            now.block += _copies(_moves(place, self._head[name]))
            self._head[name] = place
            refill(self._cells[name], place)
        self._counter = numbers.computed(int, "{0}", self._rounds - 1)
        body: list[Any] = []
        now.block += Control("for (;;)"), body
        now.block, now.scope = body, object()
        now.rolled.append(self)

    def _repeat(self) -> bool:
        """Ends the body with the copies for its next iteration."""
        assert self._head is not None and self._counter is not None
        now, plan = self._flow, self.plan
        # The converter's flags are as they were at the start, for whoever goes on.
        ends = {x: contents(self._cells[x]) for x in self._kept if not x.startswith(".")}
        if changed := {
            x for x in ends.keys() - plan.carried if not _is_same(ends[x], self._head[x])
        }:
            plan.carried |= changed
            now.plan.raising.clear()
            raise Replan
        moves: list[Any] = []
        for name in sorted(plan.carried & ends.keys()):
            try:
                moves += _moves(self._head[name], ends[name])
            except _Mismatch:
                if plan.peeled == _MOST_PEELED:
                    raise Unfusable(f"`{name}` changes its type, dtype or shape") from None
                plan.peeled, plan.carried = plan.peeled + 1, set()
                now.plan.raising.clear()
                raise Replan from None
        # A value may be in a place that an earlier copy has overwritten.
        places = {place.buffer for place, _ in moves}
        is_exposed = lambda view: view.buffer in places or view.shifts  # noqa: E731
        now.block += _copies([(a, now.copy_of(b) if is_exposed(b) else b) for a, b in moves])
        now.block.append(Control("++{};", (self._counter.place,)))
        now.block.append(Control(f"if (bad || watch.stops(e)) return bad ? bad : {UNSURE};"))
        self._has_repeated = True
        return False

    def join(self) -> None:
        now = self._flow
        if self not in now.open:
            return
        if not self._has_repeated:
            self._exit(Control(""))
        elif not self._exits:
            raise Unfusable("a loop never ends")
        _close(self)
        if self._head is not None:
            now.rolled.pop()
        now.block, now.scope = self._outer
        now.block.append(Control(f"{self._label}:;"))
        # A variable that some of the paths leave unassigned would raise, if it is read.
        bound = {
            x for values, _ in self._exits for x, value in values.items() if value is not UNBOUND
        }
        exits = []
        for values, block in self._exits:
            if any(values[name] is UNBOUND for name in bound):
                block.append(Control(f"return bad ? bad : {UNSURE};"))
            else:
                exits.append((values, block))
        for name, cell in self._cells.items():
            column = [values.get(name, UNBOUND) for values, _ in exits]
            refill(cell, _joined(name, column, [block for _, block in exits]))

    def over(self, items: Any) -> Iterator[Any]:
        self._is_while = False
        if type(items := sequence(items)) is not Indexed:
            self._may_roll, rest = False, iter(items)
            while self.resumes() and (item := next(rest, UNBOUND)) is not UNBOUND:
                yield item
            return
        length = items.length
        self._flow.longest = max(self._flow.longest, length if type(length) is int else math.inf)
        self.may_unroll = type(length) is int and length <= _MOST_UNROLLED
        self.plan.is_unrolled &= self.may_unroll
        if type(length) is Number and not self._may_roll:
            raise Unfusable("a loop whose length differs is in a generator or a transform")
        self._may_roll &= type(length) is Number or length > 1
        while self.resumes():
            index = self._rounds - 1 if self._counter is None else self._counter
            is_known = type(index) is type(length) is int
            if not self.keeps(index < length if is_known else numbers.binary("lt", index, length)):
                return
            yield items.at(index)


# Filled in by `calls`: what a loop over an object iterates, as an `Indexed` if it can.
sequence: Callable[[Any], Any] = NotImplemented
