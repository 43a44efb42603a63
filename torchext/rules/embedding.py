"""Bags of embeddings, renormalized tables and one-hot codes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext.core.checks import require
from torchext.rules.registry import decomposition, differentiable_form, rule
from torchext.rules.support import Call, aten
from torchext.transforms.reverse import vjp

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
        require(in_order, "embedding_bag: offsets must rise from 0 to at most len(input)")
    # The bag of each id. Padding, and what follows the last offset, go to a spare one.
    positions = torch.arange(len(ids), device=ids.device)
    if count:
        bags = torch.searchsorted(offsets.contiguous(), positions, right=True) - 1
    else:
        bags = positions * 0
    if padding is not None:
        bags = bags.masked_fill(ids == padding % len(table), count)
    rows = F.embedding(ids, table, scale_grad_by_freq=scale_grad_by_freq)
    if weights is not None:
        rows = rows * weights.reshape(-1, 1)
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))[:count]
    output = rows.new_zeros(count + 1, table.shape[1])
    if mode == _MAX:
        output = first_largest(rows, bags, output)[:count]
    else:
        output = output.index_add(0, bags, rows)[:count]
    if mode == _MEAN:
        output = output / sizes.clamp(min=1)[:, None]
    return output, bags, sizes, sizes


def first_largest(rows: Tensor, bags: Tensor, zeros: Tensor) -> Tensor:
    """The maximum of each bag. As in the kernel, the first of tied rows takes the gradient."""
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


@differentiable_form("_embedding_bag_forward_only", replaces="all")
def embedding_bag_for_outer_level(*arguments: Any) -> tuple[Tensor, ...]:
    """torch picks this kernel, which has no backward, if the innermost level needs none."""
    return aten._embedding_bag(*arguments)


@differentiable_form("_embedding_bag_backward", replaces="all")
def table_gradient(grad: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Any:
    _, sizes, winners, rows, by_frequency, mode, sparse, weights, padding = rest
    if sparse:
        return NotImplemented
    zeros = grad.new_zeros(rows, grad.shape[1])
    if mode == _MAX:
        filled = sizes[: len(grad), None] > 0
        return zeros.scatter_add(0, winners.long() * filled, torch.where(filled, grad, 0))
    options = by_frequency, mode, False, weights, len(offsets) > len(grad), padding
    # It is linear in the table, so any table will do.
    return vjp(lambda x: embedding_bag_kernel(x, ids, offsets, *options)[0], zeros)[1](grad)[0]


@differentiable_form("_embedding_bag_per_sample_weights_backward", replaces="all")
def weights_gradient(grad: Tensor, table: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Any:
    def bags(weights: Tensor) -> Tensor:
        options = False, _SUM, False, weights, len(offsets) > len(grad), rest[-1]
        return embedding_bag_kernel(table, ids, offsets, *options)[0]

    return vjp(bags, grad.new_zeros(ids.shape))[1](grad)[0]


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
