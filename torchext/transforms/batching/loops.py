"""What happens when `vmap` cannot stay vectorized: an operator loops, or the batch splits."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torchext.core import call_site
from torchext.core.native import C
from torchext.core.scopes import Scope, check_choice

Mode = Literal["warn", "allow", "error"]


@dataclass
class Event:
    """An operator that looped, a split of the batch, built gradients, or an attempt to fuse."""

    kind: Literal["loop", "split", "built", "fusing"]
    cause: str
    site: call_site.CallSite
    advice: str
    started: float = field(default_factory=time.perf_counter)
    # For a split: how often it rejoined, or else how many examples ran alone.
    rejoined: int = 0
    alone: int = 0
    # For built gradients.
    parameter: str = ""
    bytes: int = 0

    def problem(self) -> str:
        if self.kind == "loop":
            return f"{self.cause} has no batching rule, so it must run once for each example"
        where = "{}:{}".format(*self.site)
        return f"at {where} {self.cause}, so the function must run again on parts of the batch"


Observer = Callable[[Event, float], None]


@dataclass(frozen=True)
class Settings:
    mode: Mode = "warn"
    # The operators and lines that have had their warning.
    warned: set[object] = field(default_factory=set)
    observers: tuple[Observer, ...] = ()


_DEFAULT = Settings()
_settings = C.Carried("torchext.loops")


def settings() -> Settings:
    return _settings.get() or _DEFAULT


def change_settings(**changes: Any) -> Callable[[], None]:
    """Returns the function that changes them back."""
    previous = _settings.get()
    _settings.set(replace(settings(), **changes))
    return lambda: _settings.set(previous)


class loop_fallback(Scope):
    """Decides what `vmap` does when it has to handle examples separately.

    That is when an operator has no batching rule, or when examples that have parted ways cannot
    rejoin. `"warn"`, the default, warns once for each operator or line. `"allow"` is
    silent, and `"error"` raises. Works as a context manager and as a decorator, for this thread.
    """

    def __init__(self, mode: Mode) -> None:
        check_choice("loop_fallback", "mode", mode, ("warn", "allow", "error"))
        self.mode = mode

    def _activate(self) -> Callable[[], object]:
        return change_settings(mode=self.mode, warned=set())


def announce(event: Event) -> None:
    """Warns or raises, as the mode says."""
    now = settings()
    subject = event.cause if event.kind == "loop" else event.site
    if now.mode == "allow" or (now.mode == "warn" and subject in now.warned):
        return
    advice = f'{event.advice}, or accept it with loop_fallback("allow")'
    message = f"vmap: {event.problem()}. {advice}."
    if now.mode == "error":
        raise RuntimeError(message) from None
    call_site.warn_at(message, event.site)
    now.warned.add(subject)


def report(event: Event, seconds: float) -> None:
    for observer in settings().observers:
        observer(event, seconds)


def conclude(event: Event) -> None:
    report(event, time.perf_counter() - event.started)
