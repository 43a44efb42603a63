"""Attention. The fused kernels take a batch of sequences, so the examples join it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext import _torch
from torchext._torch import OpOverload
from torchext.core import operators
from torchext.core.native import C
from torchext.rules import support
from torchext.rules.registry import decomposition, differentiable_form, rule
from torchext.rules.support import Call, Shared, argument_names, aten, fold, pad_rank, unfold
from torchext.transforms.reverse import vjp


def unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped
    )[0]


@differentiable_form("scaled_dot_product_attention", replaces="all")
def differentiable_attention(*arguments: Any) -> Any:
    # The fused kernels have no tangents, and torch's choice of kernel cannot see that a level
    # further out wants the mask's gradient.
    masks = [] if arguments[3] is None else [arguments[3]]
    if C.derivatives_of(arguments[:3])[1] or any(C.derivatives_of(masks)):
        return unfused(*arguments)
    return NotImplemented


@decomposition("scaled_dot_product_attention", takes_op=True)
def attention(op: OpOverload, *arguments: Any) -> Tensor:
    if arguments[4]:
        return unfused(*arguments)  # A fused kernel's dropout depends on how the batch is folded.
    return support.run_kernel(op, *arguments, key=support.IMPLICIT)


@differentiable_form("_scaled_dot_product_efficient_attention", replaces="all", takes_op=True)
@differentiable_form("_scaled_dot_product_cudnn_attention", replaces="all", takes_op=True)
def keep_log_sum_exp(op: OpOverload, *arguments: Any) -> Any:
    """Asks for the log-sum-exp, which torch omits unless the innermost level needs a backward."""
    if arguments[4] or not C.derivatives_of(arguments[:3])[0]:
        return NotImplemented
    return operators.call(op, (*arguments[:4], True, *arguments[5:]))


_PER_SEQUENCE = {"query", "key", "value", "out", "logsumexp", "grad_out", "grad_out_"}
_MASKS = {"attn_mask", "attn_bias"}
_BACKWARDS = """
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_efficient_attention_backward
"""


@rule(_BACKWARDS)
@rule("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu")
@rule("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def fused(call: Call, *arguments: Any) -> Any:
    names = argument_names(call.op)
    given = dict(zip(names, arguments))
    others = [i for i, name in enumerate(names) if name not in _PER_SEQUENCE | _MASKS]
    if given["dropout_p"] or given.get("return_debug_mask") or any(map(call.is_batched, others)):
        return NotImplemented
    call.check_rank(names.index("query"), 4, 4)
    sequences = call.batched(names.index("query")).shape[1]
    args = list(arguments)
    for i, name in enumerate(names):
        if name in _PER_SEQUENCE:
            folded = fold(call.batched(i))
            dense = folded.stride(-1) == 1 and (name != "logsumexp" or call.is_batched(i))
            args[i] = folded if dense else folded.contiguous()
        elif name in _MASKS and args[i] is not None:
            args[i] = _folded_mask(pad_rank(call.batched(i), 4), sequences)
    results = call.run(args)
    # After the output and its log-sum-exp come only lengths and generator states.
    count = len(results) if _torch.base_name_of(call.op).endswith("backward") else 2
    return [
        Shared(x) if i >= count or x is None or x.dim() < 3 else unfold(x, call.size)
        for i, x in enumerate(results)
    ]


def _folded_mask(mask: Tensor, sequences: int) -> Tensor:
    """Folds a mask, and keeps it broadcast where possible: a dense one would be huge."""
    shape = mask.shape[0] * sequences, *mask.shape[2:]
    if not any(C.derivatives_of([mask])):
        for dim in (d for d in range(4) if not mask.stride(d) and mask.shape[d]):
            mask = mask.narrow(dim, 0, 1)
    if not mask.is_cpu:
        # The CUDA kernels want each row to start on a multiple of 16 elements.
        mask = F.pad(mask, (0, -shape[-1] % 16))
    if mask.shape[:2] != (1, 1):
        mask = mask.expand(shape[0] // max(sequences, 1), sequences, -1, -1, -1)
    return fold(mask).narrow(-1, 0, shape[-1]).expand(shape)


@differentiable_form(_BACKWARDS, replaces="all", takes_op=True)
def fused_backward(op: OpOverload, *arguments: Any) -> Any:
    given, count = dict(zip(argument_names(op), arguments)), len(_torch.schema_of(op).returns)
    if given["dropout_p"]:
        raise NotImplementedError(
            "Fused attention with dropout has no second derivative. Run the forward pass under "
            "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
    inputs = [given["query"], given["key"], given["value"]]
    mask = given.get("attn_mask", given.get("attn_bias"))
    grouped = inputs[0].shape[1] != inputs[1].shape[1]

    def forward(query: Tensor, key: Tensor, value: Tensor, mask: Any = mask) -> Tensor:
        causal = given["is_causal"]
        if causal and mask is not None:
            size = query.shape[-2], key.shape[-2]
            future = torch.ones(size, dtype=torch.bool, device=query.device).triu(1)
            mask, causal = mask.masked_fill(future, -torch.inf), False
        return unfused(query, key, value, mask, 0.0, causal, given["scale"], grouped)

    if count == 4 and mask is not None:
        inputs.append(mask)
    return (*vjp(forward, *inputs)[1](arguments[0]), None)[:count]


# torch's modules take these fast paths when they see nothing that requires grad.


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
