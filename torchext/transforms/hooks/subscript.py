"""`tensor[i]` with a per-example integer, as a gather or a scatter.

torch would read the integer with `item()`, and so split the batch. It applies integers before any
other index, so we can take ours out of the subscript, and leave the rest to it.
"""

from typing import Any

import torch
from torch import Tensor

from torchext._native import C

# An index for each leading dimension, or None where the dimension stays.
Picks = list[Tensor | None]


def install() -> None:
    C.hook_subscripts(_get, _set)


def _get(source: Tensor, index: Any) -> Tensor:
    picks, rest = _parted(source, index)
    if not picks:
        return source[rest]
    rows = C.gather_for_view(source, picks)
    return rows[rest] if rest else rows


def _set(target: Tensor, index: Any, value: Any) -> None:
    picks, rest = _parted(target, index)
    if not picks:
        target[rest] = value
        return
    rows = torch.ops.aten.index.Tensor(target, picks)
    rows[rest] = value
    torch.ops.aten.index_put_.default(target, picks, rows)


def _parted(source: Tensor, index: Any) -> tuple[Picks, tuple[Any, ...]]:
    """The integers in which the examples differ, and the subscript that is left for the result."""
    items = index if isinstance(index, tuple) else (index,)
    widths = [_width(item) for item in items]
    spare = source.dim() - sum(widths)
    picks: Picks = []
    rest, dim = [], 0
    for item, width in zip(items, widths):
        if not (isinstance(item, Tensor) and C.is_per_example_integer(item)):
            rest.append(item)
        elif spare < 0 or dim >= source.dim():
            rest.append(0)  # Too many indices, which torch will say.
        elif (agreed := C.agreed_integer(item)) is not None:
            rest.append(agreed)  # This gives a real view, which can be written through.
        else:
            picks += [None] * (dim - len(picks))
            picks.append(item.long())
        dim += spare if item is Ellipsis else width
    return picks, tuple(rest)


def _width(item: Any) -> int:
    """How many dimensions an item of a subscript uses up."""
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    if not isinstance(item, Tensor):
        if not hasattr(item, "__len__") or isinstance(item, str):
            return 1
        item = torch.as_tensor(item)
    return item.dim() if item.dtype in (torch.bool, torch.uint8) else 1
