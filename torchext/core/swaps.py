"""Swapping a module's parameters, buffers or attributes for the length of a call.

In a converted run this module is converted too, so that undoing a branch does not redo a swap.
"""

from collections import deque
from collections.abc import Iterable

from torchext._torch.modules import Slot
from torchext.core.containers import UNBOUND, value_at
from torchext.core.swap_record import recorded


def present(slots: Iterable[Slot]) -> list[Slot]:
    """The same places, with the values that they have now."""
    return [(table, key, value_at(table, key)) for table, key, _ in slots]


def assign(slots: Iterable[Slot]) -> None:
    for table, key, value in slots:
        if isinstance(table, (list, deque)) and key >= len(table):
            continue
        if value is not UNBOUND:
            table[key] = value
        elif key in table:
            del table[key]


class swapped:
    """Makes a swap, and undoes it."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots, self._record = slots, recorded(slots)

    def __enter__(self) -> None:
        self._before = present(self._slots)
        self._record.__enter__()
        assign(self._slots)

    def __exit__(self, *exception: object) -> None:
        assign(self._before)
        self._record.__exit__()
