"""Objects that a loop would have as one, where a join has made a merged copy of its sources."""

import sys
from typing import Any


def _references(group: dict[int, Any], key: int) -> int:
    return sys.getrefcount(group[key])


_ONLY_OURS = _references({0: object()}, 0)


class Aliases:
    """A change to one of those would have to reach the others, unless nothing refers to them.

    Lists and dicts have no weak references, so these are strong, and counted.
    """

    def __init__(self) -> None:
        # By an object's id: those that it may stand for, itself included, by their ids.
        self.groups: dict[int, dict[int, Any]] = {}
        self._count_after_sweep = 0

    def add(self, *objects: Any) -> None:
        group: dict[int, Any] = {}
        for each in objects:
            group |= self.groups.get(id(each)) or {id(each): each}
        self.groups.update(dict.fromkeys(group, group))

    def has_others(self, value: Any) -> bool:
        if id(value) in self.groups:
            self.sweep()
        return id(value) in self.groups

    def sweep_if_due(self) -> None:
        if len(self.groups) > 2 * self._count_after_sweep:
            self.sweep()

    def sweep(self) -> None:
        # Freeing one may leave its members unused too.
        while unused := [
            key
            for key, group in self.groups.items()
            if len(group) == 1 or _references(group, key) == _ONLY_OURS
        ]:
            for key in unused:
                del self.groups.pop(key)[key]
        self._count_after_sweep = len(self.groups)
