"""Setting a context variable for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def setting(variable: Any, value: object) -> Iterator[None]:
    """For a `ContextVar` with a default, or a `C.Carried`."""
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(before)
