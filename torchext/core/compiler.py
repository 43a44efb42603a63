"""Keeps `torch.compile` from what it cannot see, or hands it to `compiling/`."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling, is_exporting

from torchext import _torch
from torchext._torch import export, get_eval_frame_callback
from torchext._torch.versions import FITS_DYNAMO
from torchext.core.native import C

P = ParamSpec("P")
T = TypeVar("T")

# An extension point: imports `compiling/`, and returns it. Call it only if `is_compiled()`.
load_compiling: Callable[[], Any] = NotImplemented


class OpaqueResult:
    """A transform's result that is no tensor. In a graph it passes from one node to the next."""

    # Only while Dynamo traces, when it has no other attribute.
    _in_graph: Any


def is_compiled() -> bool:
    """Whether Dynamo is tracing the caller, and `compiling/` can take over."""
    return FITS_DYNAMO and is_dynamo_compiling()


def inline_only(function: Callable[P, T]) -> Callable[P, T]:
    """Dynamo traces it as part of a caller, and never compiles a frame of its own."""
    _torch.skip_own_frame(function.__code__)
    return function


def disable_dynamo(function: Callable[P, T]) -> Callable[P, T]:
    """For a change to the thread's state, which a graph would drop."""
    disabled = _torch.disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # `disabled` imports the compiler, which takes seconds, and is slow to call.
        if is_dynamo_compiling() or get_eval_frame_callback() is not None:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call


class _Thread(threading.local):
    in_transform = False


_thread = _Thread()


def is_in_transform() -> bool:
    """Whether compiled functions run eagerly on this thread, as they could get wrappers."""
    # Autograd's worker threads have a frame, but no call of their own.
    return _thread.in_transform or C.current_frame() is not None


def transform(function: Callable[P, T]) -> Callable[P, T]:
    """As `eagerly`, but in compiled code it is one node of the graph. See Note [Compiling]."""
    return eagerly(function, is_node=True)


def eagerly(function: Callable[P, T], is_node: bool = False) -> Callable[P, T]:
    """As `disable_dynamo`, and compiled functions inside it run eagerly too."""

    # One frame, where `disable_dynamo` would add a second to every call.
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_dynamo_compiling() or get_eval_frame_callback() is not None:
            if is_node and is_compiled():
                return load_compiling().transforms.call(function, args, kwargs)
            return disabled(*args, **kwargs)
        if _thread.in_transform:
            return function(*args, **kwargs)
        try:
            _thread.in_transform = True
            if is_exporting():
                with export.traced_below():
                    return function(*args, **kwargs)
            return function(*args, **kwargs)
        finally:
            _thread.in_transform = False

    disabled = _torch.disable_dynamo(call)
    return inline_only(call)
