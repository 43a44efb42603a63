"""Products of factors that round no operand, and accumulate in float32. See Note [Factors]."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchext.core.native import C

_EPS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


@functools.cache
def wide_of(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the statistics of such gradients."""
    return torch.promote_types(dtype.to_real(), torch.float32)


def product_eps(factor: Tensor, backend: Any = None) -> float:
    """The precision to which `backend`, by default matmul's, rounds its operands, as with TF32."""
    eps = torch.finfo(factor.dtype).eps
    if factor.dtype != torch.float32:
        return eps
    backend = backend or (torch.backends.cuda if factor.is_cuda else torch.backends.mkldnn).matmul
    return _EPS.get(backend.fp32_precision, eps)


def is_coarse(eps: float, factor: Tensor) -> bool:
    return eps > torch.finfo(factor.dtype).eps


def split(factor: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The bits of a float32 that `eps` leaves, and the rest, by Veltkamp's method."""
    large = factor * (eps / torch.finfo(torch.float32).eps + 1)
    high = large - (large - factor)
    return high, factor - high


def unrounded(a: Tensor, b: Tensor, eps: float) -> list[tuple[Tensor, Tensor]]:
    """Pairs whose products add up to that of `a` and `b`, even if a kernel rounds them to `eps`."""
    if a.dtype != torch.float32 or not is_coarse(eps, a):
        return [(a, b)]
    (a_high, a_low), (b_high, b_low) = split(a, eps), split(b, eps)
    return [(a_high, b_high), (a_high, b_low), (a_low, b)]


def has_wide_products(factor: Tensor) -> bool:
    """Whether to multiply it in its own precision. float16 lacks the range for a weight in it."""
    return factor.dtype == torch.bfloat16 and C.takes(C.Shortcut.wide_products, factor.is_cuda)


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` of two batches, in at least float32."""
    if a.dtype != torch.bfloat16:
        return a @ b
    if a.is_cuda:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()
