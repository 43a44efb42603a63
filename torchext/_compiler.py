"""Keeps `torch.compile` from what it cannot see, or hands it to `compiling/`.

That package sits above all the others, and is imported only by code that is being traced.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._guards import TracingContext
from torch.compiler import is_dynamo_compiling, is_exporting

from torchext._compat import FITS_DYNAMO
from torchext._native import C

P = ParamSpec("P")
T = TypeVar("T")


class Intermediate:
    """A transform's result that is no tensor. In a graph it passes from one node to the next."""

    # Only while Dynamo traces, when it has no other attribute.
    _in_graph: Any


def is_compiled() -> bool:
    """Whether Dynamo is tracing the caller, and `compiling/` can take over."""
    return FITS_DYNAMO and is_dynamo_compiling()


def only_inlined(function: Callable[P, T]) -> Callable[P, T]:
    """Dynamo traces it as part of a caller, and never compiles a frame of its own."""
    strategy = eval_frame._FrameExecStrategy(
        eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def folded(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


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


class _Thread(threading.local):
    in_transform = False


_thread = _Thread()
# The threads that are in a transform, and so need the stance below.
_users = 0
_lock = threading.Lock()


class _EagerInTransforms:
    """The compiler's stance, which belongs to the process, made to depend on the thread.

    It stands in for the real one only while some thread is in a transform.
    """

    def __init__(self, outer: Any) -> None:
        self._outer = outer

    @property
    def stance(self) -> str:
        # Autograd's worker threads have a frame, but no call of their own.
        inside = _thread.in_transform or C.current_frame() is not None
        return "force_eager" if inside else self._outer.stance

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_outer"), name)


class _NoticingDynamo:
    """An import hook that finds nothing. The transform that imports Dynamo needs the stance too."""

    noticed = False

    def find_spec(self, *_: Any) -> None:
        frames: Any = sys.modules.get("torch._dynamo.eval_frame")
        if not self.noticed and hasattr(frames, "_stance"):
            self.noticed = True
            if C.current_frame() is not None:
                frames._stance = _EagerInTransforms(frames._stance)


@functools.cache
def install() -> None:
    if "torch._dynamo" not in sys.modules:
        sys.meta_path.insert(0, _NoticingDynamo())


def transform(function: Callable[P, T]) -> Callable[P, T]:
    """As `eagerly`, but in compiled code it is one node of the graph. See Note [Compiling]."""
    return eagerly(function, is_node=True)


def eagerly(function: Callable[P, T], is_node: bool = False) -> Callable[P, T]:
    """Compiled functions inside it run eagerly too, as they would get wrappers."""

    # One frame, where `never_compiled` would add a second to every call.
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_dynamo_compiling() or get_eval_frame_callback() is not None:
            if is_node and is_compiled():
                import torchext.compiling.transforms as compiled

                return compiled.call(function, args, kwargs)
            return disabled(*args, **kwargs)
        frames: Any = sys.modules.get("torch._dynamo.eval_frame")
        # Another thread may be importing it.
        if _thread.in_transform or not hasattr(frames, "_stance"):
            return function(*args, **kwargs)
        global _users
        with _lock:
            _users += 1
            if type(frames._stance) is not _EagerInTransforms:
                frames._stance = _EagerInTransforms(frames._stance)
        try:
            _thread.in_transform = True
            if is_exporting():
                import torchext.compiling.export as export

                with export.traced_below():
                    return function(*args, **kwargs)
            return function(*args, **kwargs)
        finally:
            _thread.in_transform = False
            with _lock:
                _users -= 1
                if not _users and type(frames._stance) is _EagerInTransforms:
                    frames._stance = frames._stance._outer

    disabled = torch._disable_dynamo(call)
    return only_inlined(call)


def require(condition: torch.Tensor, message: str) -> None:
    """Raises unless `condition` is true, with no wait for a GPU, and also from a graph.

    The message may hold no double quote or backslash: Inductor pastes it into its code as it is.
    """
    if condition.is_cpu and TracingContext.try_get() is not None and not is_exporting():
        import torchext.compiling.checks as compiled

        compiled.require(condition, message)
    else:
        torch._assert_async(condition, message)


def is_held_off() -> bool:
    """Whether a transform is making compiled functions run eagerly on this thread."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return type(stance) is _EagerInTransforms and (
        _thread.in_transform or C.current_frame() is not None
    )
