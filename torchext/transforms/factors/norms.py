"""Norms that are right even where their squares overflow or underflow."""

import torch
from torch import Tensor

from torchext._native import C


def is_traced() -> bool:
    """Whether something may be recording the operators, to replay them on other tensors."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


def is_watched() -> bool:
    """Whether a tracer or a transform would notice if we branched on a value."""
    return (
        C.current_frame() is not None or is_traced() or torch._C._are_functorch_transforms_active()
    )


def may_read(value: Tensor) -> bool:
    """Whether it has values, and no derivative that a branch on them would upset."""
    return type(value) is Tensor and not (value.is_meta or any(C.derivatives_of([value])))


def plain_norms(rows: Tensor) -> Tensor:
    # Not -1, which the fake kernel of torch 2.11 mistakes where the size is 1.
    norms: Tensor = torch.linalg.vector_norm(rows, dim=rows.dim() - 1)
    return norms


def are_safe(norms: Tensor) -> Tensor:
    """Whether the squares that gave each plain norm were in range."""
    info = torch.finfo(norms.dtype)
    return norms == norms.clamp((info.tiny / info.eps) ** 0.5, info.max**0.5)


def rescaled_norms(rows: Tensor) -> Tensor:
    if not rows.shape[1]:
        return rows.sum(1)
    largest = rows.detach().abs().amax(1)
    # A subnormal number has no reciprocal.
    usable = (largest >= torch.finfo(largest.dtype).tiny) & (largest < torch.inf)
    scales = torch.where(usable, largest, 1)
    return plain_norms(rows / scales[:, None]) * scales


def total_norms(each: list[Tensor]) -> Tensor:
    """From the examples' norms for each parameter."""
    return rescaled_norms(torch.stack([norms.to(each[0].device) for norms in each], 1))


def falses(flags: list[Tensor]) -> list[list[int]]:
    """Where each of these vectors is false. A device is waited for once, for all of them."""
    if not flags:
        return []
    together = torch.cat([each.to(flags[0].device) for each in flags]).cpu()
    if together.all():
        return [[] for _ in flags]
    return [(~each).nonzero()[:, 0].tolist() for each in together.split(list(map(len, flags)))]
