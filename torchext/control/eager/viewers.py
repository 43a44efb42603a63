"""The iterators and views that C has of lists and dicts. They cannot follow members that differ."""

import sys
from collections.abc import Iterator
from types import GeneratorType
from typing import Any, TypeVar

T = TypeVar("T")


def _references(pair: tuple[Any, Any]) -> int:
    return sys.getrefcount(pair[1])


# These types take no weak reference.
_ONLY_OURS = _references((None, object()))


class Viewers:
    def __init__(self) -> None:
        # The ids of the containers, and the iterator or the view that has them.
        self.pairs: list[tuple[list[int], Any]] = []
        self._limit = 0

    def add(self, viewer: T, *containers: Any) -> T:
        if len(self.pairs) > self._limit:
            self.pairs = [pair for pair in self.pairs if _references(pair) > _ONLY_OURS]
            self._limit = 2 * len(self.pairs) + 4
        self.pairs.append((list(map(id, containers)), viewer))
        return viewer

    def see(self, container: Any) -> bool:
        """Whether any that is still in use, and is not an iterator at its end, has `container`."""
        for pair in self.pairs:
            if id(container) in pair[0] and _references(pair) > _ONLY_OURS and _goes_on(pair[1]):
                return True
        return False


def _goes_on(viewer: Any) -> bool:
    if type(viewer) is GeneratorType:
        return viewer.gi_frame is not None
    return not isinstance(viewer, Iterator) or len(viewer.__reduce__()) > 2
