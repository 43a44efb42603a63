"""Branches and loops whose condition may differ between the examples. See Note [Rejoining]."""

import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any

import torch

from torchext import _call_site
from torchext._native import C
from torchext.transforms.rejoining import logs, varying
from torchext.transforms.rejoining.merging import Join
from torchext.transforms.rejoining.run import NOTHING, UNBOUND, Run, Side, contents, refill, thread
from torchext.transforms.rejoining.varying import TENSORS, Differing, Either, Varying

Thunk = Callable[[], Any]

# A call that needs real values is made for at most this many of them.
_MOST_CASES = 8
# A loop's open regions each hold a round's variables, so there are at most this many.
_DEEPEST = 8


def _modes() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch._C._dispatch_tls_local_exclude_set().raw_repr()


class Parting:
    """A fork, from the opening of its first side to its join."""

    def __init__(
        self, fork: C.Fork, cells: Sequence[CellType] = (), explicit: bool = False
    ) -> None:
        assert thread.run
        self._run: Run = thread.run
        self._fork, self._cells = fork, cells
        region = self._run.region()
        self._explicit = explicit and (region is None or region.explicit)
        self._before = list(map(contents, cells))
        self._modes = _modes()
        # For each side that has run: it, what its holders then held, and what the cells did.
        self._ran: dict[bool, tuple[Side, dict[int, Any], list[Any]]] = {}
        self._open: Side | None = None
        self._run.has_forked = True
        if region is None:
            self._run.last_fork = fork
        if self._run.rejoined is not None:
            self._site = _call_site.find()

    def open(self, taken: bool) -> None:
        self._taken = taken
        self._open = Side(self._fork, next(Run.clock), self._explicit)
        self._run.sides.append(self._open)
        self._fork.open(taken)

    def _leave(self) -> Side:
        side, self._open = self._run.sides.pop(), None
        side.is_open = False
        self._fork.close()
        return side

    def close(self) -> None:
        """Keeps the side's state for the join, and puts back the one from before it."""
        side = self._leave()
        held = {key: contents(change.holder) for key, change in side.changes.items()}
        self._ran[self._taken] = side, held, list(map(contents, self._cells))
        side.undo()
        for cell, old in zip(self._cells, self._before):
            refill(cell, old)
        if _modes() != self._modes:
            self._fork.split(
                "a branch switches autograd or autocast, and does not switch back",
                "Use a `with` block",
            )

    def abort(self) -> None:
        """An exception is leaving the side. If it is caught, it is caught for too many examples."""
        if self._open and self._open is self._run.sides[-1]:
            self._run.adopt(self._leave())
            self._fork.note_error()

    def forget_narrowed(self) -> None:
        self._fork.forget_narrowed()

    def join(self, live: Sequence[bool] = (), carried: Sequence[bool] = ()) -> Join:
        """Merges the state, and the cells that are `live`. A side that has not run did nothing.

        The cells that are `carried` will be read only by the true side's examples.
        """
        started = time.perf_counter()
        first, held, values = self._ran[True]
        second, their_held, their_values = self._ran.get(False) or (first, {}, self._before)
        join = Join(self._run, self._fork, first)
        for key, (holder, owner, old) in (second.changes | first.changes).items():
            pair = held.get(key, old), their_held.get(key, old)
            merged = (
                join.merge(*pair) if type(holder) is CellType else join.merge_contents(*pair, owner)
            )
            self._run.will_change(holder, owner)
            refill(holder, merged)
        for i, cell in enumerate(self._cells):
            if live[i] or (carried and carried[i]):
                refill(cell, join.merge(values[i], their_values[i] if live[i] else NOTHING))
            else:
                refill(cell, UNBOUND)
        if self._run.rejoined is not None:
            count, seconds = self._run.rejoined.get(self._site, (0, 0.0))
            self._run.rejoined[self._site] = count + 1, seconds + time.perf_counter() - started
        return join


def _plain_truth(value: Any) -> bool:
    if (run := thread.run) and value is not None:
        logs.check_unread(run, value, deep=False)
        asked = getattr(type(value), "__bool__", None) or getattr(type(value), "__len__", None)
        if type(asked) is FunctionType and not asked.__module__.startswith(("torch.", "enum")):
            run.doubt(f"asks for the truth of a {type(value).__name__}")
    return bool(value)


def flag(value: Any) -> Any:
    """`bool(value)`, as a bool or a `Varying`."""
    kind = type(value)
    if kind is bool or (kind is Varying and value.kind is bool):
        return value
    if kind in TENSORS:
        if value.numel() != 1 or not thread.run or not C.varies(value):
            return bool(value)
        return Varying((value.reshape(()) if value.dim() else value).ne(0).cpu())
    if kind is Varying:
        return varying.each(bool, value)
    return with_values(flag, value) if kind is Either else _plain_truth(value)


def negated(value: Any) -> Any:
    value = flag(value)
    return not value if type(value) is bool else Varying(value.tensor.logical_not())


def truth(value: Any) -> bool | C.Fork:
    if type(value) not in TENSORS:
        value = flag(value)
        if type(value) is bool:
            return value
        value = value.tensor
    return C.fork_on(value) if thread.run else bool(value)


def _cells_of(
    variables: FunctionType, live: Sequence[str]
) -> tuple[Sequence[CellType], list[bool]]:
    return variables.__closure__ or (), [name in live for name in variables.__code__.co_freevars]


def sides(test: Any, variables: FunctionType, live: Sequence[str]) -> Iterable[bool]:
    """The sides of an `if` that are to run. `syntax.py` explains the arguments."""
    fork = truth(test)
    return (fork,) if isinstance(fork, bool) else _both_sides(fork, *_cells_of(variables, live))


def _both_sides(fork: C.Fork, cells: Sequence[CellType], live: list[bool]) -> Iterator[bool]:
    parting = Parting(fork, cells)
    try:
        for taken in (True, False):
            parting.open(taken)
            yield taken
            parting.close()
    finally:
        parting.abort()
    parting.join(live)


def choose(test: Any, if_true: Thunk, if_false: Thunk, explicit: bool = False) -> Any:
    fork = test if isinstance(test, C.Fork) else truth(test)
    if isinstance(fork, bool):
        return if_true() if fork else if_false()
    parting, results = Parting(fork, (), explicit), []
    try:
        for taken, thunk in ((True, if_true), (False, if_false)):
            parting.open(taken)
            results.append(thunk())
            parting.close()
    finally:
        parting.abort()
    return parting.join().merge(*results)


def all_of(test: Any, *rest: Thunk) -> Any:
    """`and`, where only the truth of the result matters."""
    return choose(test, lambda: flag(all_of(rest[0](), *rest[1:])), lambda: False) if rest else test


def any_of(test: Any, *rest: Thunk) -> Any:
    return choose(test, lambda: True, lambda: flag(any_of(rest[0](), *rest[1:]))) if rest else test


def first_that_is(wanted: bool, value: Any, *rest: Thunk) -> Any:
    """`or` if `wanted` is true, and `and` if it is false."""
    if not rest:
        return value
    thunks = lambda: value, lambda: first_that_is(wanted, rest[0](), *rest[1:])
    return choose(value, thunks[not wanted], thunks[wanted])


def with_values(function: Callable[..., Any], *args: Any, deep: bool = False) -> Any:
    """Calls `function` with a real value for each `Differing` argument, once for each that occurs.

    With `deep`, also for each that is inside an argument.
    """
    found = varying.differing_in(args) if deep else (x for x in args if isinstance(x, Differing))
    if (chosen := next(found, None)) is None:
        return function(*args)

    def given(value: Any) -> Any:
        if value is UNBOUND:
            assert thread.run
            thread.run.regroup(
                "a variable is read that only some examples have assigned",
                "Assign it before the branch",
            )
        if not deep:
            return with_values(function, *(value if x is chosen else x for x in args))
        replaced = varying.substituted(args, lambda x: value if x is chosen else x)
        return with_values(function, *replaced, deep=True)

    return by_cases(chosen, given)


def by_cases(value: Any, use: Callable[[Any], Any]) -> Any:
    """`use` of each of the options of an `Either`, or of the values of a `Varying`."""
    if type(value) is Either:
        return by_cases(value.which, lambda i: use(value.options[i]))
    if type(value) is not Varying:
        return use(value)
    if is_exact := value.kind in (int, bool):
        cases = list(dict.fromkeys(value.values()))
    else:
        cases = list({varying.identity(x): x for x in value.values()}.values())
    if len(cases) > _MOST_CASES or not thread.run:
        return use(value.only())

    def from_case(i: int) -> Any:
        if i == len(cases) - 1:
            return use(cases[i])
        if is_exact:
            is_it = value.tensor.eq(cases[i])
        else:
            is_it = varying.each(lambda x: varying.identity(x) == varying.identity(cases[i]), value)
        return choose(is_it, lambda: use(cases[i]), lambda: from_case(i + 1))

    return from_case(0)


class Steps:
    """A `range` whose bounds differ."""

    def __init__(self, start: Any, stop: Any, step: int) -> None:
        self.start, self.stop, self.step = start, stop, step


class Loop:
    """Each round may leave some examples behind, which opens one more region inside the last."""

    def __init__(
        self, variables: Any, live: Sequence[str], carried: Sequence[str], explicit: bool = False
    ) -> None:
        """`live` are the variables that are read after the loop, and `carried` in a later round."""
        self._cells, self._live = _cells_of(variables, live)
        self._carried = _cells_of(variables, carried)[1]
        self._explicit = explicit
        self._partings: list[Parting] = []
        self._done = False
        self._items: Any = None
        self._can_fold = True

    def take_from(self, items: Any) -> None:
        """For a `for` loop."""
        # These could keep a value that belongs to one of our regions.
        self._can_fold = not isinstance(items, Iterator) and type(getattr(items, "start", 0)) is int
        self._items = items if type(items) is Steps else iter(items)

    def keeps(self, test: Any) -> bool:
        """Narrows to the examples for which `test` holds, and returns whether there are any."""
        fork = test if isinstance(test, bool | C.Fork) else truth(test)
        if isinstance(fork, bool):
            self._done = not fork
            return fork
        if len(self._partings) == _DEEPEST and self._can_fold:
            return self.keeps(self._fold(Varying(fork.mask)))
        if self._partings:
            self._partings[-1].forget_narrowed()
        self._partings.append(Parting(fork, self._cells, self._explicit))
        self._partings[-1].open(True)
        return True

    def _fold(self, goes_on: Any) -> Any:
        """Joins all the rounds so far, so that those to come need one region. Returns its mask."""
        while self._partings:
            self._partings[-1].close()
            goes_on = self._partings.pop().join(self._live, self._carried).merge(goes_on, False)
        return goes_on

    def advances(self) -> bool:
        if isinstance(steps := self._items, Steps):
            self._item, steps.start = steps.start, steps.start + steps.step
            is_short_of = operator.lt if steps.step > 0 else operator.gt
            return self.keeps(is_short_of(self._item, steps.stop))
        self._item = next(self._items, UNBOUND)
        return self.keeps(self._item is not UNBOUND)

    def take(self) -> Any:
        item, self._item = self._item, None
        return item

    def rounds(self) -> Iterator["Loop"]:
        try:
            while not self._done:
                yield self
            while self._partings:
                self._partings[-1].close()
                self._partings.pop().join(self._live)
        finally:
            while self._partings:
                self._partings.pop().abort()
