"""Keeping `torch.compile` away from what it cannot see: thread state, and wrappers."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

_lock = threading.Lock()
_running = 0
_stance: Any = None


def _outside_graphs(function: Callable[P, T], with_compiler: Callable[P, T]) -> Callable[P, T]:
    disabled = torch._disable_dynamo(with_compiler)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # `disabled` imports the compiler, which takes seconds.
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """For a change to the thread's state, which a graph would drop."""
    return _outside_graphs(function, function)


def eagerly(function: Callable[P, T]) -> Callable[P, T]:
    """For a transform. Compiled functions inside it run eagerly too, as they would get wrappers."""

    def with_compiler(*args: P.args, **kwargs: P.kwargs) -> T:
        global _running, _stance
        # The stance belongs to the process, so the last transform to end puts it back.
        frames = torch._dynamo.eval_frame
        try:
            with _lock:
                _running += 1
                if _running == 1:
                    _stance = frames._set_stance(frames.DynamoStance("force_eager"))
            return function(*args, **kwargs)
        finally:
            with _lock:
                _running -= 1
                if not _running:
                    frames._set_stance(_stance)

    return _outside_graphs(function, with_compiler)
