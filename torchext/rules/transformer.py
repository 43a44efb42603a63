"""The fast paths that torch's Transformer modules take when nothing seems to require grad."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext.rules.registry import decomposition, differentiable_form


@decomposition("_nested_tensor_from_mask_left_aligned")
def is_left_aligned(sequences: Tensor, present: Tensor) -> bool:
    return not (present[:, 1:] & ~present[:, :-1]).any()


@differentiable_form("_nested_tensor_from_mask_left_aligned", replaces="all")
def may_nest(sequences: Tensor, present: Tensor) -> bool:
    """False keeps `TransformerEncoder` from using nested tensors, which no level supports."""
    return False


@decomposition("_native_multi_head_attention")
@differentiable_form("_native_multi_head_attention", replaces="all")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = q @ k.mT / (width // heads) ** 0.5
    if mask is not None:
        # Type 1 marks the padding of each sequence. As in the kernel, any nonzero entry hides.
        hidden = mask[:, None, None] if mask_type == 1 else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    output = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return output, None
    return output, weights.mean(1) if average_weights else weights


@decomposition("_transformer_encoder_layer_fwd")
@differentiable_form("_transformer_encoder_layer_fwd", replaces="all")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (gelu, norm_first, eps), norms = rest[:4], rest[4:7], rest[7:11]
    feed_forward, (mask, mask_type) = rest[11:15], rest[15:]

    def attend(x: Tensor) -> Tensor:
        options = mask, False, False, mask_type
        return multi_head_attention(x, x, x, width, heads, *projections, *options)[0]

    def feed(x: Tensor) -> Tensor:
        hidden = F.linear(x, *feed_forward[:2])
        return F.linear(F.gelu(hidden) if gelu else hidden.relu(), *feed_forward[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x
