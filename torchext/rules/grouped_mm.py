"""`_grouped_mm` for rows in any order. A row whose group is past the last one takes no part."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext import _torch
from torchext.core.checks import require
from torchext.core.native import C


def groups_of(ends: Tensor, length: int) -> Tensor:
    """From where each example's groups end (B,E), the group of each of its rows (B,K)."""
    rising = (ends[:, :1] >= 0).all() & (ends.diff() >= 0).all()
    require(rising, "_grouped_mm: offs must not be negative, nor fall")
    rows = torch.arange(length, dtype=ends.dtype, device=ends.device).repeat(len(ends), 1)
    return torch.searchsorted(ends.contiguous(), rows, right=True)


def apart(groups: Tensor, count: int) -> Tensor:
    """B,K -> (B*K), numbered so that each example has `count` groups of its own."""
    total = groups.shape[0] * count
    starts = torch.arange(0, total, count, device=groups.device)
    return torch.where(groups < count, groups + starts[:, None], total).flatten()


def routed(rows: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """Each row (R,N) times its group's matrix (G,N,M), or else zeros."""
    count, _, width = weights.shape
    if pieces := _pieces(groups, count):
        return functools.reduce(torch.add, (routed(rows, weights[s], own) for s, own in pieces))
    order, ends = _sorted(groups, count)
    # The kernel and its backward leave the idle rows as they find them in memory.
    idle = (groups >= count)[:, None]
    rows = _padded(rows.masked_fill(idle, 0), 1).index_select(0, order)
    weights = _padded(weights, 2)
    weights = weights if weights.mT.is_contiguous() else weights.contiguous()
    products = _torch.grouped_mm(rows, weights, ends).index_select(0, order.argsort())
    return products[:, :width].masked_fill(idle, 0)


def products(left: Tensor, right: Tensor, groups: Tensor, count: int) -> Tensor:
    """`left.T @ right` over the rows of each group: R,N x R,M -> count,N,M."""
    if pieces := _pieces(groups, count):
        return torch.cat([products(left, right, own, s.stop - s.start) for s, own in pieces])
    order, ends = _sorted(groups, count)
    factors = [left, right]
    if left.requires_grad or right.requires_grad:
        factors = [x.masked_fill((groups >= count)[:, None], 0) for x in factors]
    first, second = (_padded(x, 1).index_select(0, order) for x in factors)
    result: Tensor = _torch.grouped_mm(first.T, second, ends)[:, : left.shape[1], : right.shape[1]]
    if result.is_cpu:
        return result
    # Some CUDA kernels leave the product of an empty group as they find it in memory.
    return result.masked_fill_((F.pad(ends, (1, 0)).diff() == 0)[:, None, None], 0)


def _pieces(groups: Tensor, count: int) -> list[tuple[slice, Tensor]]:
    """If the kernel takes fewer than `count`: some groups, and each row's number among those."""
    most = C.most_expert_groups(groups.is_cuda)
    starts = range(0, count, most) if count > most else ()
    return [
        (slice(start, min(start + most, count)), torch.where(groups < start, most, groups - start))
        for start in starts
    ]


def _sorted(groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The order that puts each group's rows together, and where each group then ends."""
    in_order, order = groups.sort(stable=True)
    numbers = torch.arange(count, device=groups.device)
    return order, torch.searchsorted(in_order, numbers, right=True, out_int32=True)


def _padded(value: Tensor, dims: int) -> Tensor:
    """Pads the last `dims` dimensions with zeros, as the kernel needs strides of 16 bytes."""
    missing = [-size % (16 // value.itemsize) for size in value.shape[-dims:]]
    return F.pad(value, [n for each in missing[::-1] for n in (0, each)]) if any(missing) else value
