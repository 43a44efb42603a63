"""The iterators and views that C has of lists and dicts. They cannot follow members that differ."""

import sys
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def _references(pair: tuple[Any, Any]) -> int:
    return sys.getrefcount(pair[1])


# These types take no weak reference.
_ONLY_OURS = _references((None, object()))


class Viewers:
    def __init__(self) -> None:
        self._pairs: list[tuple[int, Any]] = []
        self._limit = 0

    def add(self, container: Any, viewer: T) -> T:
        if len(self._pairs) > self._limit:
            self._pairs = [pair for pair in self._pairs if _references(pair) > _ONLY_OURS]
            self._limit = 2 * len(self._pairs) + 4
        self._pairs.append((id(container), viewer))
        return viewer

    def of(self, container: Any) -> list[Any]:
        """Those that are still in use, and are not iterators at their end."""
        own = id(container)
        used = [
            pair[1] for pair in self._pairs if pair[0] == own and _references(pair) > _ONLY_OURS
        ]
        return [x for x in used if not isinstance(x, Iterator) or len(x.__reduce__()) > 2]
