"""This thread's stack of levels, innermost first. See Note [The stack of levels]."""

from typing import TypeVar

from torchext.core.native import C

L = TypeVar("L", bound=C.Level)


def outward_from(frame: C.Frame | None) -> list[C.Frame]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.parent
    return frames


def levels(kind: type[L]) -> list[L]:
    return [x.level for x in outward_from(C.current_frame()) if isinstance(x.level, kind)]
