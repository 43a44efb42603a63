"""`tensor[i]` and `tensor[i : i + n]` with a per-example integer, as a gather or a scatter.

torch would read the integer with `item()`, and so split the batch. It applies integers before any
other index, so we can take ours out of the subscript, and leave the rest to it.
"""

from typing import Any

import torch
from torch import Tensor

from torchext.core.native import C

# An index for each leading dimension, or None where the dimension stays.
Picks = list[Tensor | None]


def get_item(source: Tensor, index: Any) -> Tensor:
    steps, rest = _parted(source, index)
    for picks in steps:
        source = C.gather_for_view(source, picks)
    return source[rest] if rest or not steps else source


def set_item(target: Tensor, index: Any, value: Any) -> None:
    steps, rest = _parted(target, index)
    parts = [target]
    for indices in steps:
        parts.append(torch.ops.aten.index.Tensor(parts[-1], indices))
    parts[-1][rest] = value
    for indices in reversed(steps):
        part = parts.pop()
        torch.ops.aten.index_put_.default(parts[-1], indices, part)


def _varies(item: Any) -> bool:
    return isinstance(item, Tensor) and C.is_per_example_integer(item)


def _parted(source: Tensor, index: Any) -> tuple[list[Picks], tuple[Any, ...]]:
    """The gathers to make in turn, and the subscript that is left for their result."""
    items = index if isinstance(index, tuple) else (index,)
    widths = [_width(item) for item in items]
    spare = source.dim() - sum(widths)
    windows: list[Picks] = []
    picks: Picks = []
    rest, dim = [], 0
    for item, width in zip(items, widths):
        is_window = type(item) is slice and (_varies(item.start) or _varies(item.stop))
        if not (is_window or _varies(item)):
            rest.append(item)
        elif spare < 0 or dim >= source.dim():
            rest.append(0)  # Too many indices, which torch will say.
        elif is_window:
            rest.append(_slice(item, source, dim, windows))
        elif (agreed := C.agreed_integer(item)) is not None:
            rest.append(agreed)  # This gives a real view, which can be written through.
        else:
            picks += [None] * (dim - len(picks))
            picks.append(item.long())
        dim += spare if item is Ellipsis else width
    return [*windows, picks] if picks else windows, tuple(rest)


def _slice(item: slice, source: Tensor, dim: int, windows: list[Picks]) -> slice:
    """Adds to `windows` if need be, and returns the slice that is then left to take."""
    size = source.shape[dim]

    def within(bound: Any, default: int) -> Any:
        if not _varies(bound):
            return default if bound is None else slice(bound).indices(size)[1]
        bound = bound.long()
        return torch.where(bound < 0, bound + size, bound).clamp(0, size)

    if item.stop is None and not C.innermost(item.start).numel():
        return slice(None, None, item.step)  # An empty batch reads 0, and `x[:i]` is then empty.
    start, stop = within(item.start, 0), within(item.stop, size)
    # Examples whose lengths differ regroup here.
    length = int((stop - start).clamp(min=0))
    agreed = start if not _varies(start) else C.agreed_integer(start) if length else 0
    if agreed is not None:
        return slice(agreed, agreed + length, item.step)
    rows = start + torch.arange(length, device=start.device)
    windows.append([*[None] * dim, rows.to(source.device)])
    return slice(None, None, item.step)


def _width(item: Any) -> int:
    """How many dimensions an item of a subscript uses up."""
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    if not isinstance(item, Tensor):
        if not hasattr(item, "__len__") or isinstance(item, str):
            return 1
        item = torch.as_tensor(item, device="cpu")
    return item.dim() if item.dtype in (torch.bool, torch.uint8) else 1
