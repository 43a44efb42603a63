"""Saving and restoring what a cell or a mutable container holds."""

from collections import deque
from collections.abc import Iterable, Iterator
from operator import is_
from types import CellType
from typing import Any


class Marker:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name


# The contents of an empty cell, and the value for a key that is not there.
UNBOUND = Marker("nothing")


def value_at(holder: Any, key: Any) -> Any:
    is_there = key < len(holder) if isinstance(holder, (list, tuple, deque)) else key in holder
    return holder[key] if is_there else UNBOUND


def contents(holder: Any) -> Any:
    """A shallow copy: a cell's value, or a dict, a set or a list."""
    if type(holder) is CellType:
        try:
            return holder.cell_contents
        except ValueError:
            return UNBOUND
    if isinstance(holder, dict):
        return dict(holder)
    return set(holder) if isinstance(holder, set) else list(holder)


def refill(holder: Any, held: Any) -> None:
    if type(holder) is CellType:
        holder.cell_contents = held
        if held is UNBOUND:
            del holder.cell_contents
    elif isinstance(holder, dict):
        # Cleared only if need be, since other threads read a module's globals.
        keys = list(holder)
        for key in keys[len(held) if keys[: len(held)] == list(held) else 0 :]:
            del holder[key]
        for key, value in held.items():
            holder[key] = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(held)


def is_same(holder: Any, before: Any) -> bool:
    """Whether it holds the very objects that its `contents` did."""
    if isinstance(holder, dict):
        return list(holder) == list(before) and all(map(is_, holder.values(), before.values()))
    return len(holder) == len(before) and all(map(is_, holder, before))


class Snapshot:
    """The contents of some containers. Iterating gives each, with what it held."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._before = {id(x): (x, contents(x)) for x in holders if not isinstance(x, tuple)}

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return iter(self._before.values())

    def changed(self) -> list[tuple[Any, Any]]:
        return [pair for pair in self if not is_same(*pair)]

    def restore(self) -> None:
        for holder, before in self.changed():
            refill(holder, before)
