"""Loops that the examples leave at different iterations. See Note [Rejoining]."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchext.control.eager.branches import BranchScope, Thunk, cells_of, truth
from torchext.control.eager.calls import iterable
from torchext.control.eager.per_example import PerExampleScalar
from torchext.core.containers import UNBOUND
from torchext.core.native import C

# Each open subset keeps an iteration's variables alive, so a loop has at most this many.
_MAX_DEPTH = 8


class Range(NamedTuple):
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
    items = items if type(items) is Range else iterable(items)
    # An iterator or a per-example counter could keep a value from a subset that is collapsed.
    can_collapse = not isinstance(items, Iterator) and type(getattr(items, "start", 0)) is int
    with _Loop(guard, variables, can_collapse=can_collapse) as loop:
        if type(items) is Range:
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
    """A running loop. Whenever some examples leave it, a subset opens inside the last one."""

    def __init__(
        self, guard: Thunk | None, variables: Any, explicit: bool = False, can_collapse: bool = True
    ) -> None:
        state, live, carried = variables
        self._cells, self._live = cells_of(state, live)
        self._carried = cells_of(state, carried)[1]
        self._guard, self._explicit, self._can_collapse = guard, explicit, can_collapse
        self._scopes: list[BranchScope] = []

    def is_running(self) -> bool:
        return self._guard is None or self.keeps(self._guard())

    def keeps(self, test: Any) -> bool:
        """Narrows to the examples for which `test` holds, and returns whether there are any."""
        fork = test if isinstance(test, bool | C.Fork) else truth(test)
        if isinstance(fork, bool):
            return fork
        if len(self._scopes) == _MAX_DEPTH and self._can_collapse:
            return self.keeps(self._collapse(PerExampleScalar(fork.mask)))
        if self._scopes:
            self._scopes[-1].fork.forget_narrowed()
        self._scopes.append(BranchScope(fork, self._cells, self._explicit))
        self._scopes[-1].open(True)
        return True

    def _collapse(self, continues: Any) -> Any:
        """Joins all open subsets, so that later iterations need only one. Returns its mask."""
        while self._scopes:
            self._scopes[-1].close()
            continues = self._scopes.pop().join(self._live, self._carried).merge(continues, False)
        return continues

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
