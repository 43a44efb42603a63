"""The names that `syntax.py` writes into converted code."""

# ruff: noqa: F401

import sys
from builtins import slice
from collections.abc import Iterator, Sequence
from typing import Any

from torchext.transforms.rejoining import calls
from torchext.transforms.rejoining.access import (
    Attributes,
    Items,
    attribute,
    cell_of,
    globals_of,
    item,
    new_cells,
)
from torchext.transforms.rejoining.branches import (
    Loop,
    all_of,
    any_of,
    choose,
    first_that_is,
    negated,
    sides,
)
from torchext.transforms.rejoining.builtins import steps
from torchext.transforms.rejoining.calls import callee, iterable
from torchext.transforms.rejoining.operators import (
    binary,
    caught,
    chain,
    formatted,
    in_place,
    joined,
    manager,
    unary,
)
from torchext.transforms.rejoining.run import NOTHING, new
from torchext.transforms.rejoining.varying import first, only


def rounds(
    variables: Any, live: Sequence[str], carried: Sequence[str], *items: Any
) -> Iterator[Loop]:
    """Yields the loop once for each round. A `for` loop has `items`."""
    loop = Loop(variables, live, carried)
    if items:
        loop.take_from(iterable(*items))
    return loop.rounds()


calls.RUNTIME.cell_contents = sys.modules[__name__]
