"""Shared by the context managers: restoring a thread's state, and checking a named choice."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from typing import Any, ParamSpec, Self, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

_thread = threading.local()


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps `torch.compile` out of a change to the thread's state, which its graph would drop."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # `disabled` imports the compiler, which takes seconds.
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


class Scope(ContextDecorator):
    """A context manager and decorator that one may re-enter, and share between threads."""

    def _apply(self) -> Callable[[], object]:
        """Changes this thread's state, and returns the function that changes it back."""
        raise NotImplementedError

    @never_compiled
    def __enter__(self) -> Self:
        _thread.__dict__.setdefault("undo", {}).setdefault(id(self), []).append(self._apply())
        return self

    @never_compiled
    def __exit__(self, *exception: object) -> None:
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
        raise ValueError(f"{caller}: {argument} must be one of {listed}, not {value!r}")
