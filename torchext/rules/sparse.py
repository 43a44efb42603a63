"""Products with sparse matrices."""

from typing import Any

import torch
from torch import Tensor

from torchext.rules.embedding import first_largest
from torchext.rules.registry import differentiable_form
from torchext.rules.support import aten


@differentiable_form("_sparse_mm_reduce_impl", replaces="all")
def extreme_products(matrix: Tensor, dense: Tensor, reduce: str) -> Any:
    """The kernel notes which terms won only if its own arguments require grad, and below a level
    they do not. Its backward then reads those notes from an empty tensor, and crashes.
    """
    if reduce not in ("amax", "max", "amin", "min"):
        return NotImplemented
    value, notes = aten._sparse_mm_reduce_impl(matrix.detach(), dense.detach(), reduce)
    starts, columns = matrix.crow_indices().long(), matrix.col_indices().long()
    rows = torch.repeat_interleave(starts.diff(), output_size=len(columns))
    terms = matrix.values()[:, None] * dense[columns]
    if reduce.endswith("max"):
        return first_largest(terms, rows, torch.zeros_like(value)), notes
    return -first_largest(-terms, rows, torch.zeros_like(value)), notes
