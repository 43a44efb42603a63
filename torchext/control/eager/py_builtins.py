"""The builtins that branch on their arguments, in Python, to be converted like the user's code."""

from collections.abc import Callable, Iterable
from typing import Any


def any_of(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_of(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def extreme(items: list[Any], keys: list[Any], beats: Callable[[Any, Any], Any]) -> Any:
    """`min` or `max`. As in Python's, the first of equal items wins."""
    best, best_key = items[0], keys[0]
    for item, key in zip(items[1:], keys[1:]):
        if beats(key, best_key):
            best, best_key = item, key
    return best


def total(items: list[Any], start: Any) -> Any:
    for item in items:
        start = start + item
    return start
