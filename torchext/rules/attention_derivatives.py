"""The derivatives that the fused kernels of attention lack, in memory linear in the length.

A block of queries sees all its keys, so its softmax is exact with no saved log-sum-exp.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext._torch import OpOverload
from torchext.core import operators
from torchext.core.native import C
from torchext.rules.blockwise import Blockwise
from torchext.rules.registry import differentiable_form
from torchext.rules.support import argument_names, aten, scratch

BACKWARDS = """
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_efficient_attention_backward
"""
# In a block. A second derivative holds some twenty tensors of that size.
_MOST_SCORES = 1 << 21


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


def _attend(
    causal: bool,
    scale: float | None,
    first: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *masks: Tensor,
) -> list[Tensor]:
    """For the queries from `first` on. Its derivatives take fewer passes than `softmax`'s do."""
    if causal:
        end = first + query.shape[-2]
        key, value = key[..., :end, :], value[..., :end, :]
        past = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device)
        masks = *(mask[..., :end] for mask in masks), past.tril(first)
    scores = _product(query * (query.shape[-1] ** -0.5 if scale is None else scale), key.mT)
    for mask in masks:
        is_flags = mask.dtype == torch.bool
        scores = scores + (torch.where(mask, 0.0, -torch.inf).to(query.dtype) if is_flags else mask)
    # A query that sees no key gives zeros.
    largest = scores.detach().amax(-1, keepdim=True)
    sees_none = largest == -torch.inf
    weights = (scores - largest.masked_fill(sees_none, 0)).exp()
    return [_product(weights, value) / (weights.sum(-1, keepdim=True) + sees_none)]


def _product(rows: Tensor, shared: Tensor) -> Tensor:
    """`rows @ shared`, where several heads of the first may share one of the second."""
    if min(rows.dim(), shared.dim()) < 3 or rows.shape[-3] <= shared.shape[-3]:
        return rows @ shared
    by_group = rows.unflatten(-3, (shared.shape[-3], -1))
    return (by_group.flatten(-3, -2) @ shared).unflatten(-2, by_group.shape[-3:-1]).flatten(-4, -3)


def _in_blocks(
    inputs: list[Tensor], causal: bool, scale: float | None, step: int | None
) -> tuple[Blockwise, list[Tensor]]:
    """Attention of a query, key, value and any mask, and those widened, as the kernels do."""
    query, masks = inputs[0], inputs[3:]
    have_rows = [True, False, False, *(x.dim() > 1 and x.shape[-2] > 1 for x in masks)]
    wide = torch.promote_types(query.dtype, torch.float32)
    widened = [
        x if i == 3 and (have_rows[i] or x.dtype == torch.bool) else x.to(wide)
        for i, x in enumerate(inputs)
    ]
    return Blockwise(partial(_attend, causal, scale), step, have_rows, [True]), widened


def _rows_in_a_block(query: Tensor, key: Tensor) -> int | None:
    if _torch.is_traced():  # A graph would hold every block's operators.
        return None
    length, width = query.shape[-2:]
    scores_in_a_row = C.innermost(query).numel() // max(length * width, 1) * key.shape[-2]
    # Each block reads all the keys and values, and adds to all their gradients.
    step = max(2 * width, 32, min(scratch(query.device), _MOST_SCORES) // max(scores_in_a_row, 1))
    takes = C.takes(C.Shortcut.attention_blocks, length >= 8 * step)
    return min(step, -(-length // 3)) if takes and length else None


def _is_usual(inputs: list[Tensor], grouped: bool) -> bool:
    """Any other call is left to the kernel, which may refuse what `_attend` would let pass."""
    query, key, value, *masks = inputs
    if not all(x.dim() > 1 + grouped and x.numel() and x.dtype == query.dtype for x in inputs[:3]):
        return False
    heads = [x.shape[-3] for x in inputs[:3] if x.dim() > 2]
    return (
        key.shape[-2] == value.shape[-2]
        and all(heads[0] % count == 0 if grouped else count in (1, max(heads)) for count in heads)
        and all(
            mask.dim() > 1
            and mask.dtype in (torch.bool, torch.float32, query.dtype)
            and mask.shape[-2] in (1, query.shape[-2])
            and mask.shape[-1] in (1, key.shape[-2])
            for mask in masks
        )
    )


@differentiable_form("scaled_dot_product_attention", replaces="all")
def differentiable_attention(*arguments: Any) -> Any:
    inputs, (dropout, causal, scale, grouped) = _given(arguments[:4]), arguments[4:]
    if not C.derivatives_of(inputs)[1]:
        # torch's choice of kernel cannot see that a level further out wants the mask's gradient.
        return unfused(*arguments) if C.derivatives_of(inputs[3:])[0] else NotImplemented
    # Autocast is on here only under a policy that casts the parts.
    is_cast = not inputs[0].is_meta and torch.is_autocast_enabled(inputs[0].device.type)
    is_usual = not (dropout or is_cast) and _is_usual(inputs, grouped)
    step = _rows_in_a_block(*inputs[:2]) if is_usual else None
    # The unfused kernel refuses a mask beside `is_causal`, and the fused ones take it.
    if not (step or (is_usual and causal and inputs[3:])):
        return unfused(*arguments)
    blockwise, widened = _in_blocks(inputs, causal, scale, step)
    return blockwise(*widened)[0].to(inputs[0].dtype)


def _given(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [x for x in tensors if x is not None]


@differentiable_form("_scaled_dot_product_efficient_attention", replaces="all", takes_op=True)
@differentiable_form("_scaled_dot_product_cudnn_attention", replaces="all", takes_op=True)
def keep_log_sum_exp(op: OpOverload, *arguments: Any) -> Any:
    """Asks for the log-sum-exp, which torch omits unless the innermost level needs a backward."""
    if arguments[4] or not C.derivatives_of(arguments[:3])[0]:
        return NotImplemented
    return operators.call(op, (*arguments[:4], True, *arguments[5:]))


@differentiable_form(BACKWARDS, replaces="all", takes_op=True)
def fused_backward(op: OpOverload, cotangent: Tensor, *arguments: Any) -> Any:
    given, count = dict(zip(argument_names(op)[1:], arguments)), len(_torch.schema_of(op).returns)
    if given["dropout_p"]:
        raise NotImplementedError(
            "Fused attention with dropout has no second derivative. Run the forward pass under "
            "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
    inputs = _given([*arguments[:3], given.get("attn_mask", given.get("attn_bias"))])
    wanted = len(inputs) if count == 4 and given["grad_input_mask"][3] else 3
    step = _rows_in_a_block(*inputs[:2])
    blockwise, widened = _in_blocks(inputs, given["is_causal"], given["scale"], step)
    grads = blockwise.pullback(range(wanted))(*widened, cotangent.to(widened[0].dtype))
    return (*(grad.to(x.dtype) for grad, x in zip(grads, inputs)), None)[:count]
