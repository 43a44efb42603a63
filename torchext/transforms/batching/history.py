"""What earlier calls have shown of a function, which decides how the next one starts."""

import dataclasses
import time
import weakref
from types import CodeType, FunctionType
from typing import Any

from torchext import _shortcuts
from torchext.control.convert import source
from torchext.control.eager.run import thread
from torchext.core.native import C
from torchext.core.transformed import Transformed, innermost_function
from torchext.transforms.batching import loops

# After conversion has not paid, it is tried again at a batch twice as large, or this many calls on.
_CALLS_IN_A_LOOP = 32


@dataclasses.dataclass(slots=True)
class _Code:
    # Whether its own source appends to something from outside, which only converted code can log.
    appends: bool
    has_diverged: bool = False


@dataclasses.dataclass(slots=True)
class _Loss:
    event: loops.Event
    size: int
    calls: int = 0
    # Whether `fuse=True` is known not to help.
    fuses_nothing: bool = False

    def applies(self, size: int) -> bool:
        may_loop = loops.settings().mode != "error" and not C.saved_tensor_hook_count()
        return may_loop and self.calls < _CALLS_IN_A_LOOP and size < 2 * self.size

    def recalled(self) -> loops.Event:
        self.calls += 1
        return dataclasses.replace(self.event, started=time.perf_counter(), alone=0)


_codes: dict[int, _Code] = {}
# By the id of the user's own function or module, since many may share a decorator's code.
_losses: dict[int, _Loss] = {}


def _code_of(func: Any) -> _Code | None:
    function = func if type(func) is FunctionType else innermost_function(func)
    if type(code := getattr(function, "__code__", None)) is not CodeType:
        return None
    if (known := _codes.get(id(code))) is None:
        appends = type(function) is FunctionType and source.appends_to_outside(function)
        known = _codes[id(code)] = _Code(appends)
        source.when_freed(code, _codes.pop, id(code), None)
    return known


def starts_converted(func: Any) -> bool:
    # Inside converted code, whatever the function changes must be noted.
    if thread.run is not None:
        return True
    code = _code_of(func)
    if code is None or not (code.appends or code.has_diverged) or not _shortcuts.rejoins:
        return False
    # A checkpoint counts what is saved, so its two runs must abandon the same.
    return code.appends or not C.saved_tensor_hook_count()


def starts_as_usual(func: Any) -> bool:
    return not (starts_converted(func) or has_loss(func))


def note_run(func: Any, has_diverged: bool) -> None:
    if code := _code_of(func):
        code.has_diverged = has_diverged


def _owner(func: Any) -> Any:
    while isinstance(func, Transformed):
        func = func._func
    return getattr(func, "__self__", func)


def note_loss(func: Any, size: int, event: loops.Event) -> None:
    """The converted run was slower than a loop, or was given up for one."""
    owner = _owner(func)
    if thread.run is None and type(owner).__weakrefoffset__:
        if id(owner) not in _losses:
            weakref.finalize(owner, _losses.pop, id(owner), None).atexit = False
        _losses[id(owner)] = _Loss(event, size)
        note_run(func, False)


def has_loss(func: Any) -> bool:
    return bool(_losses) and id(_owner(func)) in _losses


def recall_loss(func: Any, size: int, have_disagreed: bool, fuses: bool) -> loops.Event | None:
    """If the examples are to run alone: why. At ever longer intervals, they must first disagree."""
    loss = _losses.get(id(_owner(func)))
    if not (loss and loss.applies(size)) or (fuses and not loss.fuses_nothing):
        return None
    is_due = loss.calls in (0, 3, 7, 15)
    return loss.recalled() if have_disagreed or not is_due else None


def note_fusing(func: Any, has_fused: bool) -> None:
    if has_loss(func):
        _losses[id(_owner(func))].fuses_nothing = not has_fused


def forget_loss(func: Any) -> None:
    if has_loss(func):
        _losses[id(_owner(func))].calls = _CALLS_IN_A_LOOP
