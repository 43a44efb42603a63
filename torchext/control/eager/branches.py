"""Branches whose condition may differ between the examples. See Note [Rejoining]."""

import contextvars
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, FunctionType
from typing import Any

from torch import Tensor

from torchext.control.eager import per_example
from torchext.control.eager.changes import in_order
from torchext.control.eager.merging import Join
from torchext.control.eager.per_example import KINDS, PerExampleChoice, PerExampleScalar
from torchext.control.eager.run import Run, Side, active, thread
from torchext.control.eager.trust import special_method
from torchext.core import call_site, errors, frames
from torchext.core.containers import UNBOUND
from torchext.core.native import C

Thunk = Callable[[], Any]


def _modes() -> tuple[Any, ...]:
    return C.thread_modes(), list(map(id, contextvars.copy_context().values()))


class BranchScope:
    """A fork, from the opening of its true side to its join. `if_stmt` returns one."""

    taken = True
    # Whether its sides give the cases of one value, which other places may well hold.
    is_lookup = False

    def __init__(
        self,
        fork: C.Fork,
        cells: tuple[CellType, ...] = (),
        live: Sequence[bool] = (),
        explicit: bool = False,
    ) -> None:
        self._run = run = active()
        self.fork, self._cells, self._live = fork, cells, live
        outer = run.innermost_branch()
        self._explicit = explicit and (outer is None or outer.explicit)
        self._before = C.cell_contents(cells, UNBOUND)
        self._modes = _modes()
        # For each side that has run: the side, and the final contents of the cells.
        self._ran: list[tuple[Side, list[Any]]] = []
        run.has_forked = True
        if outer is None:
            run.last_fork = fork
        run.cost.note_fork()
        self._site = None if run.cost.rejoined is None else call_site.find()
        self._open(True)

    def _open(self, taken: bool) -> None:
        self.side = Side(self.fork, next(Run.clock), self._explicit)
        self._run.sides.append(self.side)
        self.fork.open(taken)

    def _close(self) -> None:
        """Keeps the side's state for the join, and puts back the one from before it."""
        self._run.check_is_innermost(side := self.side)
        self._run.sides.pop().is_open = False
        self.fork.close()
        self._ran.append((side, C.cell_contents(self._cells, UNBOUND)))
        if side.changes:
            side.undo()
        C.fill_cells(self._cells, self._before, UNBOUND)
        if _modes() != self._modes:
            reason = "a branch leaves one of torch's modes or a context variable changed"
            self.fork.split(reason, "Use a `with` block")

    def orelse(self) -> bool:
        self._close()
        self._open(False)
        return True

    def join(self) -> None:
        self.pick(None, None)

    def pick(self, if_true: Any, if_false: Any, carried: Sequence[bool] = ()) -> Any:
        """Merges those two, the state, and the live cells. A side that has not run did nothing.

        The cells that are `carried` will be read only by the true side's examples.
        """
        self._close()
        started = time.perf_counter()
        (first, values), *rest = self._ran
        theirs, their_values = (rest[0][0].changes, rest[0][1]) if rest else ({}, self._before)
        join = Join(self._run, self.fork, first)
        for key, change in in_order(theirs | first.changes):
            if key in theirs:
                theirs[key].cover(change)
                change.cover(theirs[key])
            pair = (x[key].left if key in x else change.old for x in (first.changes, theirs))
            join.merge_into(change, *pair)
        for i, (is_live, their_value) in enumerate(zip(self._live, their_values)):
            if not (is_live or (carried and carried[i])):
                values[i] = UNBOUND
            elif is_live and values[i] is not their_value:
                values[i] = join.merge(values[i], their_value)
        C.fill_cells(self._cells, values, UNBOUND)
        # A variable of converted code holds this scope, which must keep no value alive.
        self._ran, self._before, self._cells, first.changes = [], [], (), {}
        self.side.changes = {}
        join.keeps_objects = self.is_lookup
        merged = join.merge(if_true, if_false)
        self._run.objects.aliases.sweep_if_due()
        if self._site and (rejoined := self._run.cost.rejoined) is not None:
            count, seconds = rejoined.get(self._site, (0, 0.0))
            rejoined[self._site] = count + 1, seconds + time.perf_counter() - started
        return merged


class Agreed:
    """Stands for a `BranchScope` where all the examples take one side. Its methods are C's."""

    __slots__ = ("join", "orelse", "pick", "taken")

    def __init__(self, taken: bool) -> None:
        # The cheapest calls there are: `bool()` is false, and `object()` is true.
        self.taken, self.orelse, self.join = taken, bool if taken else object, bool
        self.pick = C.first if taken else C.second


ALWAYS, NEVER = Agreed(True), Agreed(False)


def to_bool(value: Any) -> Any:
    """`bool(value)`, as a bool or a `PerExampleScalar`."""
    kind = type(value)
    if kind is bool or (kind is PerExampleScalar and value.kind is bool):
        return value
    if kind is PerExampleScalar:
        return per_example.apply(bool, value)
    if kind is PerExampleChoice:
        return specialize(to_bool, value)
    if kind in per_example.SCALARS or kind is tuple:
        return bool(value)
    if kind not in per_example.TENSORS and (method := special_method(value, "__bool__")):
        return _checked_truth(method())
    if issubclass(kind, Tensor):
        fork = C.fork_on(value) if active().level else bool(value)
        return fork if isinstance(fork, bool) else PerExampleScalar(fork.mask)
    if hasattr(kind, "__len__") and not hasattr(kind, "__bool__"):
        return to_bool(C.callee(len)(value))
    return bool(value)


def _checked_truth(result: Any) -> Any:
    if type(result) is bool or (type(result) is PerExampleScalar and result.kind is bool):
        return result
    raise TypeError(f"__bool__ should return bool, returned {type(result).__name__}")


def not_(value: Any) -> Any:
    if value is True or value is False or type(value := to_bool(value)) is bool:
        return not value
    return PerExampleScalar(value.tensor.logical_not())


def truth(value: Any) -> bool | C.Fork:
    """`bool(value)` if the examples agree, and otherwise the fork between them."""
    if type(value) not in per_example.TENSORS:
        value = C.to_bool(value)
        if type(value) is bool:
            return value
        value = value.tensor
    return C.fork_on(value) if active().level else bool(value)


def cells_of(
    variables: FunctionType, live: Sequence[str]
) -> tuple[tuple[CellType, ...], list[bool]]:
    return variables.__closure__ or (), [name in live for name in variables.__code__.co_freevars]


def if_stmt(test: Any, *state: Any) -> BranchScope | Agreed:
    """`control/convert/` explains the arguments."""
    if type(fork := truth(test)) is bool:
        return ALWAYS if fork else NEVER
    return BranchScope(fork, *cells_of(*state)) if state else BranchScope(fork)


def if_exp(test: Any, if_true: Thunk, if_false: Thunk, explicit: bool = False) -> Any:
    fork = test if type(test) is C.Fork else truth(test)
    if isinstance(fork, bool):
        return if_true() if fork else if_false()
    scope = BranchScope(fork, explicit=explicit)
    return scope.pick(if_true(), scope.orelse() and if_false())


# ---- Running something once for each case


def by_cases(which: Any, cases: Sequence[Any], use: Callable[[Any], Any], start: int = 0) -> Any:
    """Calls `use(cases[which - start])`, in a subset for each case."""
    if len(cases) == 1:
        return use(cases[0])
    # By halves, so that no example is merged more than a few times.
    half = len(cases) // 2
    lower = partial(by_cases, which, cases[:half], use, start)
    upper = partial(by_cases, which, cases[half:], use, start + half)
    if type(fork := truth(which.tensor < start + half)) is bool:
        return lower() if fork else upper()
    (scope := BranchScope(fork)).is_lookup = True
    return scope.pick(lower(), scope.orelse() and upper())


def _first_of(kinds: Any, values: Sequence[Any]) -> Any:
    for value in values:
        if type(value) in kinds:
            return value
    return None


def specialize(function: Callable[..., Any], *args: Any, kinds: Any = KINDS) -> Any:
    """Calls `function` on the concrete values of the per-example ones of those `kinds`."""
    if (chosen := _first_of(kinds, args)) is None:
        return function(*args)

    def given(value: Any) -> Any:
        own = (per_example.bound(value) if x is chosen else x for x in args)
        return specialize(function, *own, kinds=kinds)

    return by_cases(*per_example.cases_of(chosen), given)


def specialize_choice(function: Callable[..., Any], *args: Any) -> Any:
    """Like `specialize`, but scalars stay batched."""
    return specialize(function, *args, kinds=(PerExampleChoice,))


def specialize_deep(function: Callable[..., Any], *args: Any, kinds: Any = KINDS) -> Any:
    """Like `specialize`, but also on those inside an argument, of which it then gets a copy."""
    if (chosen := _first_of(kinds, per_example.leaves_of(args))) is None:
        return function(*args)

    def given(value: Any) -> Any:
        own = per_example.substituted(args, lambda x: value if x is chosen else x)
        return specialize_deep(function, *own, kinds=kinds)

    return by_cases(*per_example.cases_of(chosen), given)


def retry(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Repeats a call that has split the batch, for each group that agrees. See `C.retried`."""
    for level in frames.levels(C.VmapLevel) if thread.run else ():
        if (keys := level.take_local_split()) is not None:
            examples = C.examples_of([keys])
            flat, width = examples.read(0), keys.numel()
            rows = [repr(flat[i : i + width]) for i in range(0, len(flat), width)]
            which, cases = per_example.numbered(examples, rows)
            # Not even NaN agrees with itself.
            if len(cases) == 1:
                which, cases = per_example.indices(examples), rows
            return by_cases(which, cases, lambda _: C.retried(function, *args, **kwargs))
    raise errors.AbandonRun
