"""Branches whose condition may differ between the examples. See Note [Rejoining]."""

import time
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

import torch

from torchext import _torch
from torchext.control.eager import logs, per_example
from torchext.control.eager.merging import Join
from torchext.control.eager.per_example import PerExampleChoice, PerExampleScalar, PerExampleValue
from torchext.control.eager.run import DEAD, Run, Side, thread
from torchext.core import call_site
from torchext.core.containers import UNBOUND, contents, refill
from torchext.core.native import C

Thunk = Callable[[], Any]

# A call that needs concrete values is specialized for at most this many.
_MAX_CASES = 8


def _modes() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), _torch.excluded_keys().raw_repr()


class BranchScope:
    """A fork, from the opening of its first side to its join."""

    def __init__(self, fork: C.Fork, cells: Sequence[CellType], explicit: bool = False) -> None:
        assert thread.run
        self._run: Run = thread.run
        self.fork, self._cells = fork, cells
        outer = self._run.innermost_branch()
        self._explicit = explicit and (outer is None or outer.explicit)
        self._before = list(map(contents, cells))
        self._modes = _modes()
        # For each side that has run: the side, and the final contents of its containers and cells.
        self._ran: dict[bool, tuple[Side, dict[int, Any], list[Any]]] = {}
        self._open: Side | None = None
        self._run.has_forked = True
        if outer is None:
            self._run.last_fork = fork
        if self._run.rejoined is not None:
            self._site = call_site.find()

    def open(self, taken: bool) -> None:
        self._taken = taken
        self._open = Side(self.fork, next(Run.clock), self._explicit)
        self._run.sides.append(self._open)
        self.fork.open(taken)

    def _leave(self) -> Side:
        side, self._open = self._run.sides.pop(), None
        side.is_open = False
        self.fork.close()
        return side

    def close(self) -> None:
        """Keeps the side's state for the join, and puts back the one from before it."""
        side = self._leave()
        held = {key: contents(change.container) for key, change in side.changes.items()}
        self._ran[self._taken] = side, held, list(map(contents, self._cells))
        side.undo()
        for cell, old in zip(self._cells, self._before):
            refill(cell, old)
        if _modes() != self._modes:
            reason = "a branch switches autograd or autocast, and does not switch back"
            self.fork.split(reason, "Use a `with` block")

    def abort(self) -> None:
        """Closes the side on an exception. A handler would run for too many examples."""
        if self._open and self._open is self._run.sides[-1]:
            self._run.adopt(self._leave())
            self.fork.note_error()

    def join(self, live: Sequence[bool] = (), carried: Sequence[bool] = ()) -> Join:
        """Merges the state, and the cells that are `live`. A side that has not run did nothing.

        The cells that are `carried` will be read only by the true side's examples.
        """
        started = time.perf_counter()
        first, held, values = self._ran[True]
        second, their_held, their_values = self._ran.get(False) or (first, {}, self._before)
        join = Join(self._run, self.fork, first)
        for key, (container, owner, old) in (second.changes | first.changes).items():
            pair = held.get(key, old), their_held.get(key, old)
            is_cell = type(container) is CellType
            merged = join.merge(*pair) if is_cell else join.merge_contents(*pair, owner)
            self._run.will_change(container, owner)
            refill(container, merged)
        for i, cell in enumerate(self._cells):
            if live[i] or (carried and carried[i]):
                refill(cell, join.merge(values[i], their_values[i] if live[i] else DEAD))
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
            run.abandon_if_in_branch(f"asks for the truth of a {type(value).__name__}")
    return bool(value)


def to_bool(value: Any) -> Any:
    """`bool(value)`, as a bool or a `PerExampleScalar`."""
    kind = type(value)
    if kind is bool or (kind is PerExampleScalar and value.kind is bool):
        return value
    if kind in per_example.TENSORS:
        if value.numel() != 1 or not thread.run or not C.varies(value):
            return bool(value)
        return PerExampleScalar((value.reshape(()) if value.dim() else value).ne(0).cpu())
    if kind is PerExampleScalar:
        return per_example.apply(bool, value)
    return specialize(to_bool, value) if kind is PerExampleChoice else _plain_truth(value)


def not_(value: Any) -> Any:
    value = to_bool(value)
    return not value if type(value) is bool else PerExampleScalar(value.tensor.logical_not())


def truth(value: Any) -> bool | C.Fork:
    """`bool(value)` if the examples agree, and otherwise the fork between them."""
    if type(value) not in per_example.TENSORS:
        value = to_bool(value)
        if type(value) is bool:
            return value
        value = value.tensor
    return C.fork_on(value) if thread.run else bool(value)


def cells_of(variables: FunctionType, live: Sequence[str]) -> tuple[Sequence[CellType], list[bool]]:
    return variables.__closure__ or (), [name in live for name in variables.__code__.co_freevars]


def _run_both(scope: BranchScope, if_true: Thunk | None, if_false: Thunk | None) -> list[Any]:
    results = []
    try:
        for taken, side in ((True, if_true), (False, if_false)):
            scope.open(taken)
            results.append(side and side())
            scope.close()
    finally:
        scope.abort()
    return results


def if_stmt(
    test: Any, body: Thunk | None, orelse: Thunk | None, state: Any, live: Sequence[str]
) -> None:
    """`control/convert/` explains the arguments."""
    if not isinstance(fork := truth(test), bool):
        cells, is_live = cells_of(state, live)
        _run_both(scope := BranchScope(fork, cells), body, orelse)
        scope.join(is_live)
    elif taken := body if fork else orelse:
        taken()


def if_exp(test: Any, if_true: Thunk, if_false: Thunk, explicit: bool = False) -> Any:
    fork = test if isinstance(test, C.Fork) else truth(test)
    if isinstance(fork, bool):
        return if_true() if fork else if_false()
    results = _run_both(scope := BranchScope(fork, (), explicit), if_true, if_false)
    return scope.join().merge(*results)


def all_of(test: Any, *rest: Thunk) -> Any:
    """`and`, where only the truth of the result matters."""
    if not rest:
        return test
    return if_exp(test, lambda: to_bool(all_of(rest[0](), *rest[1:])), lambda: False)


def any_of(test: Any, *rest: Thunk) -> Any:
    if not rest:
        return test
    return if_exp(test, lambda: True, lambda: to_bool(any_of(rest[0](), *rest[1:])))


def short_circuit(wanted: bool, value: Any, *rest: Thunk) -> Any:
    """`or` if `wanted` is true, and `and` if it is false."""
    if not rest:
        return value
    thunks = lambda: value, lambda: short_circuit(wanted, rest[0](), *rest[1:])
    return if_exp(value, thunks[not wanted], thunks[wanted])


def specialize(function: Callable[..., Any], *args: Any, deep: bool = False) -> Any:
    """Calls `function` on the concrete values of `PerExampleValue`s, once for each that occurs.

    With `deep`, that includes those nested inside an argument.
    """
    if deep:
        found = per_example.per_example_in(args)
    else:
        found = (x for x in args if isinstance(x, PerExampleValue))
    if (chosen := next(found, None)) is None:
        return function(*args)

    def given(value: Any) -> Any:
        if value is UNBOUND:
            assert thread.run
            reason = "a variable is read that only some examples have assigned"
            thread.run.regroup(reason, "Assign it before the branch")
        if not deep:
            return specialize(function, *(value if x is chosen else x for x in args))
        replaced = per_example.substituted(args, lambda x: value if x is chosen else x)
        return specialize(function, *replaced, deep=True)

    return by_cases(chosen, given)


def specialize_choice(function: Callable[..., Any], *args: Any) -> Any:
    """Like `specialize`, but on the first `PerExampleChoice` only, so that scalars stay batched."""
    choice = next(x for x in args if type(x) is PerExampleChoice)
    return specialize(lambda value: function(*(value if x is choice else x for x in args)), choice)


def by_cases(value: Any, use: Callable[[Any], Any]) -> Any:
    """Forks on the concrete value of `value`, and calls `use` with it in each subset."""
    if type(value) is PerExampleChoice:
        return by_cases(value.which, lambda i: use(value.options[i]))
    if type(value) is not PerExampleScalar:
        return use(value)
    if is_exact := value.kind in (int, bool):
        cases = list(dict.fromkeys(value.values()))
    else:
        cases = list({per_example.identity(x): x for x in value.values()}.values())
    if len(cases) > _MAX_CASES or not thread.run:
        return use(value.concretize())

    def from_case(i: int) -> Any:
        if i == len(cases) - 1:
            return use(cases[i])
        if is_exact:
            is_it = value.tensor.eq(cases[i])
        else:
            key = per_example.identity(cases[i])
            is_it = per_example.apply(lambda x: per_example.identity(x) == key, value)
        return if_exp(is_it, lambda: use(cases[i]), lambda: from_case(i + 1))

    return from_case(0)
