"""This thread's stack of levels, innermost first. See Note [The stack of levels]."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn, TypeVar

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


def refuse(message: str) -> NoReturn:
    """Raises for what would work outside a transform. See `Level::refuse`."""
    if (frame := C.current_frame()) is not None:
        frame.level.refuse(message)
    raise RuntimeError(message)


@contextlib.contextmanager
def errors_are_refusals() -> Iterator[None]:
    """Marks errors raised inside as the transform's own, to be raised again if they are caught."""
    try:
        yield
    except Exception as error:
        if (frame := C.current_frame()) is not None:
            frame.level.note_refusal(str(error))
        raise
