"""`flex_attention` from ordinary operators, which every transform can follow."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext.transforms.vmap import vmap


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_other_buffers: tuple[Any, ...] = (),
    mask_mod_other_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's logsumexp and largest score, in units of log 2."""
    mask_mod, batch, heads = block_mask[-1], query.shape[0], query.shape[1]
    if key.shape[0] not in (1, batch):
        raise RuntimeError(
            f"flex_attention: key has a batch of {key.shape[0]}, but needs 1, or query's {batch}"
        )
    if (group := heads // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    precise = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(precise) @ key.to(precise).mT * scale  # B,H,Q,K

    def modified(score: Tensor, *place: Tensor) -> Tensor:
        kept = mask_mod(*place, *mask_mod_other_buffers)
        return torch.where(kept, score_mod(score, *place, *score_mod_other_buffers), -math.inf)

    for_all: Callable[..., Tensor] = modified
    for dim in reversed(range(4)):
        for_all = vmap(for_all, (0, *(0 if i == dim else None for i in range(4))))
    scores = for_all(scores, *(torch.arange(size, device=query.device) for size in scores.shape))

    # A row that is all masked gives zeros, and no NaN in its derivatives.
    largest = scores.detach().amax(-1, keepdim=True)
    empty = largest.isneginf()
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)
    logsumexp = scores.logsumexp(-1, keepdim=True).masked_fill(empty, -math.inf)
    output = weights.to(query.dtype) @ value.to(query.dtype)
    return output, logsumexp.squeeze(-1) / math.log(2), largest.squeeze(-1) / math.log(2)
