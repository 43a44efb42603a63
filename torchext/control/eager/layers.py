"""Layers whose rate differs between the examples, though their kernels take only one number.

Any other layer runs once for each value of its rate.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext import _torch
from torchext.control.eager import calls, foreign, numbers, per_example
from torchext.control.eager.overloads import overload
from torchext.control.eager.per_example import TENSORS, PerExampleScalar


def _differs(number: Any, input: Any) -> bool:
    return type(number) is PerExampleScalar and type(input) in TENSORS and input.is_floating_point()


def _check_probability(p: Any) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def _dropout_mask(input: Tensor, p: PerExampleScalar, drawn_dims: int) -> Tensor:
    """A scaled mask, random along the first `drawn_dims` dimensions and constant after."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    keep = 1 - numbers.as_tensor(p, dtype, input.device)
    shape = input.shape[:drawn_dims] + (1,) * (input.dim() - drawn_dims)
    kept = torch.rand(shape, dtype=dtype, device=input.device) < keep
    return torch.where(kept, keep.reciprocal(), 0).to(input.dtype)


def _dropout(
    drawn_dims: Callable[[int], int | None],
    function: Any,
    input: Any,
    p: Any = 0.5,
    training: Any = True,
    inplace: Any = False,
) -> Any:
    p = foreign.as_number(p)
    if not _differs(p, input) or (drawn := drawn_dims(input.dim())) is None:
        return calls.call_torch(function, input, p, training, inplace)
    per_example.apply(_check_probability, p)
    if not training:
        return input
    mask = _dropout_mask(input, p, drawn)
    return input.mul_(mask) if inplace else input * mask


def _leaky_relu(function: Any, input: Any, negative_slope: Any = 0.01, inplace: Any = False) -> Any:
    slope = foreign.as_number(negative_slope)
    if not _differs(slope, input):
        return calls.call_torch(function, input, slope, inplace)
    output = torch.where(input > 0, input, input * slope)
    return input.copy_(output) if inplace else output


def _attention(
    function: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    **options: Any,
) -> Any:
    p, rest = foreign.as_number(dropout_p), (query, key, value, attn_mask, is_causal, options)
    if not _differs(p, query) or per_example.occurs_in(rest):
        return calls.call_torch(function, query, key, value, attn_mask, p, is_causal, **options)
    per_example.apply(_check_probability, p)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -torch.inf).to(query.dtype)
    _, weights = _torch.attention_math(query, key, value, attn_mask, 0.0, is_causal, **options)
    if options.get("enable_gqa"):
        value = value.repeat_interleave(query.size(-3) // value.size(-3), -3)
    return (weights * _dropout_mask(weights, p, weights.dim())) @ value


def _run_converted(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Converts a function of torch's that passes the rate on to the layers above."""
    differs = PerExampleScalar in map(type, (*args, *kwargs.values()))
    if differs:
        return calls.converter.converted(function)(*args, **kwargs)
    return calls.call_torch(function, *args, **kwargs)


overload(partial(_dropout, lambda rank: rank), F.dropout)
overload(partial(_dropout, {2: 1, 3: 2}.get), F.dropout1d)
overload(partial(_dropout, {4: 2}.get), F.dropout2d)
overload(partial(_dropout, {4: 1, 5: 2}.get), F.dropout3d)
overload(_leaky_relu, F.leaky_relu)
overload(_attention, F.scaled_dot_product_attention)
overload(_run_converted, F.multi_head_attention_forward)
