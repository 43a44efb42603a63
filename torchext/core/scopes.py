"""Shared by the context managers: restoring a thread's state, and checking arguments."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from typing import Any, Self

from torchext.core import compiler, errors
from torchext.core.compiler import disable_dynamo, inline_only, is_compiled

_thread = threading.local()


class Scope(ContextDecorator):
    """A context manager and decorator that one may re-enter, and share between threads."""

    # Whether entering it while a graph is traced leaves all of its effect in that graph.
    _fits_in_graphs = False

    def _activate(self) -> Callable[[], object]:
        """Changes this thread's state, and returns the function that changes it back."""
        raise NotImplementedError

    @inline_only
    def __enter__(self) -> Self:
        if self._fits_in_graphs and is_compiled():
            compiler.load_compiling().regions.enter(type(self), dict(vars(self)))
            return self
        return self._enter()

    @inline_only
    def __exit__(self, *exception: object) -> None:
        if self._fits_in_graphs and is_compiled():
            compiler.load_compiling().regions.leave()
        else:
            self._exit()

    @disable_dynamo
    def _enter(self) -> Self:
        _thread.__dict__.setdefault("undo", {}).setdefault(id(self), []).append(self._activate())
        return self

    @disable_dynamo
    def _exit(self) -> None:
        waiting = getattr(_thread, "undo", {}).get(id(self))
        if not waiting:
            raise RuntimeError(
                f"{type(self).__name__}: this block was not entered on this thread. Its state "
                "belongs to a thread, so leave it on the one that entered it."
            )
        undo = waiting.pop()
        if not waiting:
            del _thread.undo[id(self)]
        undo()


def check_choice(caller: str, argument: str, value: Any, choices: Iterable[str]) -> None:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices)
        raise errors.ValueError(f"{caller}: {argument} must be one of {listed}, not {value!r}")


def check_callable(caller: str, func: Any, usage: str) -> None:
    if not callable(func):
        raise errors.TypeError(
            f"{caller}: func must be callable, not {type(func).__name__}. Write {usage}."
        )
