"""Keeping `torch.compile` away from what it cannot see: thread state, and wrappers."""

import functools
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling

P = ParamSpec("P")
T = TypeVar("T")


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """For a change to the thread's state, which a graph would drop."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # `disabled` imports the compiler, which takes seconds, and is slow to call.
        if is_dynamo_compiling() or get_eval_frame_callback() is not None:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call


# The compiler's stance belongs to the process, so the last transform to end puts it back.
_stance = SimpleNamespace(running=0, eager=None, outer=None)
_lock = threading.Lock()


def eagerly(function: Callable[P, T]) -> Callable[P, T]:
    """For a transform. Compiled functions inside it run eagerly too, as they would get wrappers."""

    # One frame, where `never_compiled` would add a second to every call.
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_dynamo_compiling() or get_eval_frame_callback() is not None:
            return disabled(*args, **kwargs)
        frames: Any = sys.modules.get("torch._dynamo.eval_frame")
        if frames is None:
            return function(*args, **kwargs)
        try:
            with _lock:
                _stance.running += 1
                if _stance.running == 1:
                    _stance.eager = _stance.eager or frames.DynamoStance("force_eager")
                    _stance.outer, frames._stance = frames._stance, _stance.eager
            return function(*args, **kwargs)
        finally:
            with _lock:
                _stance.running -= 1
                if not _stance.running:
                    frames._stance = _stance.outer

    disabled = torch._disable_dynamo(call)
    return call
