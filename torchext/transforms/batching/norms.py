"""Norms that are right even where their squares overflow or underflow."""

import torch
from torch import Tensor

from torchext._native import C


def is_traced() -> bool:
    """Whether something may be recording the operators, to replay them on other tensors."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


def row_norms(rows: Tensor) -> Tensor:
    """The L2 norm of each row of a matrix."""
    if not rows.shape[1] or not _may_read(rows):
        return _rescaled_norms(rows)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    info = torch.finfo(norms.dtype)
    safe = (norms > (info.tiny / info.eps) ** 0.5) & (norms < torch.inf)
    if not safe.all():
        norms[~safe] = _rescaled_norms(rows[~safe])
    return norms


def _may_read(rows: Tensor) -> bool:
    """Whether we may branch on its values, unnoticed by any tracer, transform or graph."""
    return (
        type(rows) is Tensor
        and not (rows.is_meta or rows.requires_grad or is_traced())
        and C.current_frame() is None
        and not torch._C._are_functorch_transforms_active()
    )


def _rescaled_norms(rows: Tensor) -> Tensor:
    if not rows.shape[1]:
        return rows.abs().sum(1)
    largest = rows.detach().abs().amax(1)
    # A subnormal number has no reciprocal.
    usable = (largest >= torch.finfo(largest.dtype).tiny) & (largest < torch.inf)
    scales = torch.where(usable, largest, 1)
    norms: Tensor = torch.linalg.vector_norm(rows / scales[:, None], dim=1)
    return norms * scales
