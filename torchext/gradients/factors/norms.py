"""Norms that are right at any length, and even where their squares overflow or underflow."""

import functools

import torch
from torch import Tensor

from torchext import _torch
from torchext._torch import is_traced
from torchext.core.native import C
from torchext.gradients.factors.precision import product_eps, unrounded, wide_product

# The kernels of norms and products add terms one after another, so their error grows with the
# length: to 1% for millions of equal terms. Over this many it is about 1e-6.
LONGEST_RUN = 1024


def is_transformed() -> bool:
    """Whether a tracer, a transform or a capture is active, so that no code may read a value."""
    is_inside = C.current_frame() is not None or _torch.is_in_functorch()
    return is_inside or is_traced() or is_capturing()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def may_read(value: Tensor) -> bool:
    """Whether code may branch on `value`: it has data, and is not being differentiated."""
    return type(value) is Tensor and not (value.is_meta or any(C.derivatives_of([value])))


def plain_norms(rows: Tensor) -> Tensor:
    """L2 norms along the last dimension, whose squares may overflow. No second derivative."""
    # Not -1, which the fake kernel of torch 2.11 mistakes where the size is 1.
    last = rows.dim() - 1
    if rows.shape[last] > LONGEST_RUN:
        whole = rows.shape[last] // LONGEST_RUN * LONGEST_RUN
        runs = plain_norms(rows[..., :whole].unflatten(last, (-1, LONGEST_RUN)))
        if whole < rows.shape[last]:
            runs = torch.cat([runs, plain_norms(rows[..., whole:])[..., None]], last)
        return plain_norms(runs)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=last)
    return norms


def inner_products(one: Tensor, other: Tensor) -> Tensor:
    """B,K,N x B,L,N -> B,K,L"""
    if one.shape[2] <= LONGEST_RUN:
        if one.dtype != other.dtype:
            one, other = one.float(), other.float()
        pairs = unrounded(one, other, product_eps(one))
        return functools.reduce(Tensor.add_, (wide_product(a, b.mT) for a, b in pairs))
    first, second = zip(one.chunk(2, 2), other.chunk(2, 2))
    return inner_products(*first).add_(inner_products(*second))


def are_in_range(norms: Tensor) -> Tensor:
    """Whether the squares that gave each plain norm were in range."""
    info = torch.finfo(norms.dtype)
    return norms == norms.clamp((info.tiny / info.eps) ** 0.5, info.max**0.5)


def rescaled_norms(rows: Tensor) -> Tensor:
    """Each row's L2 norm, after dividing by its largest element so that no square overflows."""
    if not rows.shape[1]:
        return rows.sum(1)
    largest = rows.detach().abs().amax(1)
    usable = (largest > 0) & (largest < torch.inf)
    # A subnormal number has no reciprocal.
    scales = torch.where(usable, largest.clamp(min=torch.finfo(largest.dtype).tiny), 1)
    scaled = rows / scales[:, None]
    if isinstance(length := rows.shape[1], int) and length <= LONGEST_RUN:
        return plain_norms(scaled) * scales
    # `sum` adds pairwise. The root is kept from 0, where its derivative would be NaN.
    squares = scaled.square().sum(1)
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0) * scales


def total_norms(each: list[Tensor]) -> Tensor:
    """Each example's norm over all parameters, from its norm for each."""
    rows = torch.stack([on(each[0].device, norms) for norms in each], 1)
    # No square of a float32 leaves the range of float64.
    if (
        rows.dtype == torch.float32
        and rows.is_cpu
        and not rows.requires_grad
        and not is_transformed()
    ):
        return plain_norms(rows.double()).float()
    return rescaled_norms(rows)


def on(device: torch.device, tensor: Tensor) -> Tensor:
    """A third of the cost of `to`, where it is there already."""
    return tensor if tensor.device == device else tensor.to(device)


def out_of_range(norms: list[Tensor]) -> list[list[int]]:
    """For each vector, the indices that fail `are_in_range`."""
    if len({(x.dtype, x.device) for x in norms}) != 1:
        return false_indices(list(map(are_in_range, norms)))
    return _false_among(are_in_range(torch.cat(norms)), norms)


def false_indices(flags: list[Tensor]) -> list[list[int]]:
    """The indices at which each vector is false, with one device synchronization for all."""
    if not flags:
        return []
    return _false_among(torch.cat([on(flags[0].device, each) for each in flags]), flags)


def _false_among(together: Tensor, parts: list[Tensor]) -> list[list[int]]:
    together = together.cpu()
    if together.all():
        return [[] for _ in parts]
    return [(~each).nonzero()[:, 0].tolist() for each in together.split(list(map(len, parts)))]
