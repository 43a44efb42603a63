"""Bags of embeddings, renormalized tables and one-hot codes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext.rules.registry import decomposition, differentiable_form, rule
from torchext.rules.support import Call

_SUM, _MEAN, _MAX = range(3)


@decomposition("embedding_bag embedding_bag.padding_idx")
@differentiable_form("embedding_bag embedding_bag.padding_idx", replaces="forward")
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    if weights is not None and mode != _SUM:
        raise RuntimeError("embedding_bag: per_sample_weights needs mode='sum'")
    ids, offsets = ids.flatten(), offsets.long()
    count = len(offsets) - include_last_offset
    if len(offsets):
        in_order = (offsets[0] == 0) & (offsets[-1] <= len(ids)) & (offsets.diff() >= 0).all()
        torch._assert_async(
            in_order, "embedding_bag: offsets must rise from 0 to at most len(input)"
        )
    # Which bag each id is in. Padding, and what follows the last offset, go to a spare one.
    positions = torch.arange(len(ids), device=ids.device)
    bags = (
        torch.searchsorted(offsets.contiguous(), positions, right=True) - 1
        if count
        else positions * 0
    )
    if padding is not None:
        bags = bags.masked_fill(ids == padding % len(table), count)
    rows = F.embedding(ids, table, scale_grad_by_freq=scale_grad_by_freq)
    if weights is not None:
        rows = rows * weights.reshape(-1, 1)
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))[:count]
    output = rows.new_zeros(count + 1, table.shape[1])
    if mode == _MAX:
        output = _first_largest(rows, bags, output)[:count]
    else:
        output = output.index_add(0, bags, rows)[:count]
    if mode == _MEAN:
        output = output / sizes.clamp(min=1)[:, None]
    return output, bags, sizes, sizes


def _first_largest(rows: Tensor, bags: Tensor, zeros: Tensor) -> Tensor:
    """As in the kernel, the first of several largest rows takes all of the gradient."""
    index = bags[:, None].expand_as(rows)
    largest = zeros.scatter_reduce(0, index, rows.detach(), "amax", include_self=False)
    positions = torch.arange(len(rows), device=rows.device)[:, None]
    wins = (rows >= largest.gather(0, index)) | rows.isnan()
    candidates = torch.where(wins, positions, len(rows))
    first = torch.full_like(zeros, len(rows), dtype=torch.long)
    return F.pad(rows, (0, 0, 0, 1)).gather(0, first.scatter_reduce(0, index, candidates, "amin"))


@decomposition("_embedding_bag _embedding_bag_forward_only")
def embedding_bag_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    *rest, padding = arguments
    return embedding_bag(*rest, None if padding < 0 else padding)


@rule("embedding_renorm_")
def renormalize_rows(call: Call, table: Tensor, ids: Tensor, max_norm: float, p: float) -> Any:
    used = torch.zeros(table.shape[:2], dtype=torch.bool, device=table.device)
    ids = call.batched(1).reshape(call.size, -1).long()
    used = used.scatter(1, torch.where(ids < 0, ids + table.shape[1], ids), True)
    norm = torch.linalg.vector_norm(table, p, dim=-1)
    return table.mul_(torch.where(used & (norm > max_norm), max_norm / (norm + 1e-7), 1)[..., None])


@decomposition("one_hot")
def one_hot(labels: Tensor, classes: int) -> Tensor:
    if labels.dtype != torch.long:
        raise RuntimeError(f"one_hot: labels must be torch.int64, not {labels.dtype}")
    if classes == -1 and labels.numel():
        classes = int(labels.max()) + 1
    if classes <= 0:
        raise RuntimeError("one_hot: pass a positive num_classes, which cannot be inferred here")
    # `scatter` refuses a label that is out of range.
    return labels.new_zeros(*labels.shape, classes).scatter_(-1, labels.unsqueeze(-1), 1)
