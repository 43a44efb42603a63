"""Loops that the examples leave at different iterations. See Note [Rejoining]."""

import operator
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torchext.control.eager import iteration
from torchext.control.eager.branches import BranchScope, cells_of, truth
from torchext.control.eager.changes import Contents
from torchext.control.eager.per_example import OptionalItems, is_ragged
from torchext.control.eager.run import Run, Side, active
from torchext.core.containers import UNBOUND
from torchext.core.native import C

# Each open subset keeps an iteration's variables alive, so a loop has at most this many.
_MAX_DEPTH = 8


class Range(NamedTuple):
    """A `range` whose bounds differ."""

    start: Any
    stop: Any
    step: int


def start(flag: str | None, state: FunctionType, live: Any, carried: Any) -> Any:
    fuser = active().fuser
    return (fuser and fuser.loop(sys._getframe(1), state, live)) or Loop(flag, state, live, carried)


class Loop:
    """A running loop. Whenever some examples leave it, a subset opens inside the last one.

    `control/convert/` explains the arguments.
    """

    # The scopes that last until the loop ends, and until this iteration does.
    _scopes: Sequence[BranchScope] = ()
    _iteration: Sequence[BranchScope] = ()
    # Whether this iteration runs inside a branch of the generator that gave its item.
    _is_inside_generator = False

    def __init__(
        self,
        flag: str | None,
        state: FunctionType,
        live: Sequence[str] = (),
        carried: Sequence[str] = (),
        explicit: bool = False,
    ) -> None:
        self._state, self._explicit = state, explicit
        self._flag = flag and state.__closure__[state.__code__.co_freevars.index(flag)]  # type: ignore[index]
        self._live, self._carried = live, carried

    def _cells(self, names: Sequence[str]) -> Any:
        return cells_of(self._state, names)

    def resumes(self) -> bool:
        """Ends an iteration, and returns whether any example starts another."""
        while self._iteration:
            *self._iteration, scope = self._iteration
            scope.join()
        if len(self._scopes) >= _MAX_DEPTH and not self._is_inside_generator:
            self._collapse()
        if not self._flag or (is_running := self._flag.cell_contents) is True:
            return True
        if self._is_inside_generator and truth(is_running) is not True:
            reason = "a loop is left while its generator is inside a branch"
            active().regroup(reason, "Collect its items in a list first")
        return self.keeps(is_running)

    def keeps(self, test: Any) -> bool:
        """Narrows to the examples for which `test` holds, and returns whether there are any."""
        if type(test) is bool:
            return test
        if self._iteration or self._is_inside_generator:
            return self.goes_on(test)
        if type(fork := test if type(test) is C.Fork else truth(test)) is bool:
            return fork
        if self._scopes:
            self._scopes[-1].fork.forget_narrowed()
        scope = BranchScope(fork, *self._cells(self._live), explicit=self._explicit)  # type: ignore[misc]
        self._scopes = [*self._scopes, scope]
        return True

    def goes_on(self, test: Any) -> bool:
        """The same, but only for the rest of this iteration."""
        if type(fork := test is True or truth(test)) is bool:
            return fork
        scope = BranchScope(fork, *self._cells([*self._live, *self._carried]))
        self._iteration = [*self._iteration, scope]
        return True

    def _collapse(self) -> None:
        """Joins all open subsets, so that later iterations need only one."""
        continues, carried = True, self._cells(self._carried)[1]
        sides = {scope.side for scope in self._scopes}
        while self._scopes:
            *self._scopes, scope = self._scopes
            continues = scope.pick(continues, False, carried)
        self.keeps(continues)
        # The examples that go on have advanced whatever any of those subsets did.
        advanced = active().objects.advanced
        advanced |= {
            key: self._scopes[0].side for key, side in advanced.copy().items() if side in sides
        }

    def join(self) -> None:
        self._items = None
        while self._scopes:
            *self._scopes, scope = self._scopes
            scope.join()

    # ---- `for`

    def over(self, items: Any) -> Iterator[Any]:
        if (kind := type(items)) is list:
            return self._over_sequence(C.note_read(items))
        if kind is tuple or kind is range:
            return self._over_sequence(items)
        if kind is Range:
            return self._over_range(*items)
        # A view counts as in use for as long as it is held.
        source, self._items = iteration.started(items), items
        # Nothing else can advance an iterator that was made for this loop.
        is_sequence = type(source) is list or kind in iteration.COLLECTIONS
        return self._over_sequence(source) if is_sequence else self._over_iterator(source)

    def _over_range(self, index: Any, stop: Any, step: int) -> Iterator[Any]:
        is_short_of = operator.lt if step > 0 else operator.gt
        while self.resumes() and self.keeps(is_short_of(index, stop)):
            item, index = index, index + step
            yield item

    def _over_sequence(self, items: Sequence[Any]) -> Iterator[Any]:
        rest = iter(items)
        # Only a loop with a flag, or one whose iteration has narrowed, has anything to resume.
        while not (self._flag or self._iteration) or self.resumes():
            if type(item := next(rest, UNBOUND)) is OptionalItems:
                for has_it, each in item.entries:
                    if self.goes_on(has_it):
                        yield each
                    if not self.resumes():
                        return
                is_intact = type(items) is list and items and items[-1] is item
            elif item is UNBOUND:
                is_intact = not is_ragged(items)
            else:
                yield item
                continue
            if not is_intact:
                reason = "a list whose length differs is changed by the loop over it"
                active().regroup(reason, "Loop over a copy")
            return

    def _over_iterator(self, iterator: Any) -> Iterator[Any]:
        iterator, own_next = iteration.unwrapped(iterator)
        while not (self._flag or self._iteration) or self.resumes():
            run = active()
            if not self._is_inside_generator:
                own = run.sides[-1]
                if own_next is None:
                    run.will_advance(iterator)
            item = (iteration.advanced if own_next else next)(iterator, UNBOUND)
            self._is_inside_generator = run.sides[-1] is not own
            if item is UNBOUND:
                return run.check_is_innermost(own)
            if not self._is_inside_generator:
                yield item
                continue
            self._lend_variables(run, own)
            run.objects.suspended.add(id(iterator))
            yield item
            run.objects.suspended.discard(id(iterator))

    def _lend_variables(self, run: Run, own: Side) -> None:
        """The body is about to run in a generator's branch, whose join must merge its variables."""
        first = run.sides[run.sides.index(own) + 1]
        for cell in self._cells(())[0]:
            run.objects.created_at[id(cell)] = first.started
            run.record(Contents(cell))
