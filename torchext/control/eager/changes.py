"""The places that a branch may change, each with what it held before. See Note [Rejoining].

A place is as small as it can be, so that undoing one leaves alone what other threads have written.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torchext.core.containers import UNBOUND, contents, is_same, refill


class Change:
    """Make it before the place is changed."""

    __slots__ = ("left", "old", "owner")
    # Whether an abandoned run must undo it. The level undoes the others.
    is_undone_with_run = True

    def __init__(self, owner: Any) -> None:
        """`owner` is the object that has the place. If that is new, there is nothing to record."""
        self.owner = owner
        # What it held before the side, and after it.
        self.old = self.left = self.get()

    def key(self) -> Hashable:
        return id(self.owner)

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, value: Any) -> None:
        raise NotImplementedError

    def cover(self, other: "Change") -> None:
        """Grows to include `other`, which has the same key."""


class Contents(Change):
    """A cell, or all the members of a deque."""

    __slots__ = ()

    def get(self) -> Any:
        return contents(self.owner)

    def set(self, value: Any) -> None:
        refill(self.owner, value)


class Members(Change):
    """A set's, in its order. A set that is filled again may have another."""

    __slots__ = ()

    def get(self) -> list[Any]:
        return list(set.__iter__(self.owner))

    def set(self, value: list[Any]) -> None:
        if not is_same(self.get(), value):
            set.__init__(self.owner, value)


class Tail(Change):
    """A list's items from `start` on, so that appending costs the same however long it is."""

    __slots__ = ("start",)

    def __init__(self, owner: list[Any], start: int) -> None:
        self.start = start
        super().__init__(owner)

    def get(self) -> list[Any]:
        return list.__getitem__(self.owner, slice(self.start, None))

    def set(self, value: list[Any]) -> None:
        list.__setitem__(self.owner, slice(self.start, None), value)

    def cover(self, other: Any) -> None:
        if more := list.__getitem__(self.owner, slice(other.start, self.start)):
            self.start, self.old, self.left = other.start, more + self.old, more + self.left


def base_of(table: dict[Any, Any]) -> Any:
    """The class whose methods change `table` without running those of a subclass."""
    return OrderedDict if isinstance(table, OrderedDict) else dict


class Entry(Change):
    """One key of a dict, which may be `owner`'s table of attributes."""

    __slots__ = ("name", "table")

    def __init__(self, table: dict[Any, Any], name: Any, owner: Any) -> None:
        self.table, self.name = table, name
        super().__init__(owner)

    def key(self) -> Hashable:
        return id(self.table), self.name

    def get(self) -> Any:
        return dict.get(self.table, self.name, UNBOUND)

    def set(self, value: Any) -> None:
        if value is not UNBOUND:
            base_of(self.table).__setitem__(self.table, self.name, value)
        elif dict.__contains__(self.table, self.name):
            base_of(self.table).__delitem__(self.table, self.name)


class Order(Change):
    """The order of a dict's keys. Set it after the entries."""

    __slots__ = ()

    def get(self) -> list[Any]:
        return list(base_of(self.owner).__iter__(self.owner))

    def set(self, value: list[Any]) -> None:
        table, base = self.owner, base_of(self.owner)
        wanted = [key for key in value if dict.__contains__(table, key)]
        if any(a is not b for a, b in zip(wanted, base.__iter__(table))):
            for key in wanted:
                held = dict.__getitem__(table, key)
                base.__delitem__(table, key)
                base.__setitem__(table, key, held)


class Field(Change):
    """An attribute that is in no dict of ours to change: a slot, or a class's own."""

    __slots__ = ("name",)

    def __init__(self, owner: Any, name: str) -> None:
        self.name = name
        super().__init__(owner)

    def key(self) -> Hashable:
        return id(self.owner), self.name

    def get(self) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, UNBOUND)
        try:
            return object.__getattribute__(self.owner, self.name)
        except AttributeError:
            return UNBOUND

    def set(self, value: Any) -> None:
        base: Any = type if isinstance(self.owner, type) else object
        if value is not UNBOUND:
            base.__setattr__(self.owner, self.name, value)
        elif self.get() is not UNBOUND:
            base.__delattr__(self.owner, self.name)


def in_order(changes: dict[Hashable, Change]) -> list[tuple[Hashable, Change]]:
    """The order in which to set them."""
    return sorted(changes.items(), key=lambda pair: type(pair[1]) is Order)
