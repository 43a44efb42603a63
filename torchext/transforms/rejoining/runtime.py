"""The names that `syntax.py` writes into converted code."""

# ruff: noqa: F401

import sys
from builtins import slice
from collections.abc import Iterator, Sequence
from typing import Any

from torchext.transforms.rejoining import branches, calls
from torchext.transforms.rejoining.access import (
    Attributes,
    Items,
    attribute,
    binary,
    caught,
    cell_of,
    chain,
    formatted,
    globals_of,
    in_place,
    item,
    joined,
    manager,
    new_cells,
    unary,
)
from torchext.transforms.rejoining.branches import (
    all_of,
    any_of,
    choose,
    first_that_is,
    negated,
    sides,
)
from torchext.transforms.rejoining.calls import callee, iterable, steps
from torchext.transforms.rejoining.run import NOTHING, new, thread
from torchext.transforms.rejoining.varying import first, only


def rounds(
    variables: Any, live: Sequence[str], items: Any = (), made_here: bool = False
) -> Iterator[branches.Loop]:
    """Yields the loop once for each round. `made_here` is whether a call in the `for` gave `items`."""
    loop, all_rounds = branches.start_loop(variables, live)
    if type(items) is branches.Steps:
        loop.items = items
    else:
        private = made_here and thread.run is not None and thread.run.private_iterator == id(items)
        loop.shares_items = isinstance(items, Iterator) and not private
        loop.items = iter(iterable(items))
    return all_rounds


calls.RUNTIME.cell_contents = sys.modules[__name__]
