"""Forcing the shortcuts off or on, for tests and benchmarks. See Note [Shortcuts] in the C++."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from torchext.core.native import C

NAMES = tuple(C.Shortcut.__members__)

# Apart from the others, since a split that does not rejoin warns. See Note [Rejoining].
rejoins = True


@contextlib.contextmanager
def taken(when: Literal["if_it_pays", "never", "always"], *names: str) -> Iterator[None]:
    """For the named shortcuts, or else for all. It applies to the whole process."""
    chosen = [C.Shortcut.__members__[name] for name in names or NAMES]
    before = [C.set_taken(shortcut, C.Taken.__members__[when]) for shortcut in chosen]
    try:
        yield
    finally:
        for shortcut, setting in zip(chosen, before):
            C.set_taken(shortcut, setting)


@contextlib.contextmanager
def with_limits_of(most: int) -> Iterator[None]:
    """Gives every kernel with a limit this one, on any device. See Note [Limits] in the C++."""
    before = C.shrink_limits(most)
    try:
        yield
    finally:
        C.shrink_limits(before)


@contextlib.contextmanager
def without_rejoining() -> Iterator[None]:
    """Has every split regroup. It applies to the whole process."""
    global rejoins
    before, rejoins = rejoins, False
    try:
        yield
    finally:
        rejoins = before
