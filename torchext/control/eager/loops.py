"""Loops that the examples leave in different rounds. See Note [Rejoining]."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchext.control.eager.branches import BranchScope, Thunk, cells_of, truth
from torchext.control.eager.calls import iterable
from torchext.control.eager.per_example import PerExampleScalar
from torchext.core.containers import UNBOUND
from torchext.core.native import C

# A loop's open subsets each hold a round's variables, so there are at most this many.
_DEEPEST = 8


class Steps(NamedTuple):
    """A `range` whose bounds differ."""

    start: Any
    stop: Any
    step: int


def while_stmt(
    guard: Thunk | None, test: Thunk, body: Thunk | None, *variables: Any, explicit: bool = False
) -> None:
    """`control/convert/` explains the arguments."""
    with _Loop(guard, variables, explicit=explicit) as loop:
        while loop.is_running() and loop.keeps(test()):
            if body:
                body()


def for_stmt(guard: Thunk | None, items: Any, body: Callable[[Any], None], *variables: Any) -> None:
    items = items if type(items) is Steps else iterable(items)
    # These could keep a value that belongs to one of our subsets.
    can_fold = not isinstance(items, Iterator) and type(getattr(items, "start", 0)) is int
    with _Loop(guard, variables, can_fold=can_fold) as loop:
        if type(items) is Steps:
            index, stop, step = items
            is_short_of = operator.lt if step > 0 else operator.gt
            while loop.is_running() and loop.keeps(is_short_of(index, stop)):
                item, index = index, index + step
                body(item)
        else:
            rest = iter(items)
            while loop.is_running() and (item := next(rest, UNBOUND)) is not UNBOUND:
                body(item)


class _Loop:
    """Each round may leave some examples behind, which opens one more subset inside the last."""

    def __init__(
        self, guard: Thunk | None, variables: Any, *, explicit: bool = False, can_fold: bool = True
    ) -> None:
        state, live, carried = variables
        self._cells, self._live = cells_of(state, live)
        self._carried = cells_of(state, carried)[1]
        self._guard, self._explicit, self._can_fold = guard, explicit, can_fold
        self._scopes: list[BranchScope] = []

    def is_running(self) -> bool:
        return self._guard is None or self.keeps(self._guard())

    def keeps(self, test: Any) -> bool:
        """Narrows to the examples for which `test` holds, and returns whether there are any."""
        fork = test if isinstance(test, bool | C.Fork) else truth(test)
        if isinstance(fork, bool):
            return fork
        if len(self._scopes) == _DEEPEST and self._can_fold:
            return self.keeps(self._fold(PerExampleScalar(fork.mask)))
        if self._scopes:
            self._scopes[-1].fork.forget_narrowed()
        self._scopes.append(BranchScope(fork, self._cells, self._explicit))
        self._scopes[-1].open(True)
        return True

    def _fold(self, goes_on: Any) -> Any:
        """Joins all the rounds so far, so that those to come need one subset. Returns its mask."""
        while self._scopes:
            self._scopes[-1].close()
            goes_on = self._scopes.pop().join(self._live, self._carried).merge(goes_on, False)
        return goes_on

    def __enter__(self) -> "_Loop":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            while self._scopes and failure is None:
                self._scopes[-1].close()
                self._scopes.pop().join(self._live)
        finally:
            while self._scopes:
                self._scopes.pop().abort()
