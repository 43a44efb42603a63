"""`_grouped_mm`, which runs a mixture of experts: the rows are sorted by expert, and `offs` says
where each expert's end. The rows of all the examples are sorted together, for one call.
"""

from typing import Any

import torch
from torch import Tensor

from torchext.rules import grouped_mm
from torchext.rules.registry import rule
from torchext.rules.support import Call, fold, unfold


def are_usual_products(call: Call) -> bool:
    """Whether the call has offsets, and well-formed arguments. Other calls loop."""
    a, b, ends, bias, dtype = call.args
    if ends is None or bias is not None or call.rank(2) != 1 or ends.dtype != torch.int32:
        return False
    ranks = call.rank(0), call.rank(1)
    return (
        ranks in ((2, 2), (2, 3), (3, 2))
        and a.shape[-1] == b.shape[-2]
        and all(x.shape[-3] == ends.shape[-1] for x, rank in zip((a, b), ranks) if rank == 3)
        and a.dtype == b.dtype == (dtype or a.dtype)
        and all(x.numel() > 0 for x in (a, b, ends))
    )


@rule("_grouped_mm")
def grouped_products(call: Call, a: Tensor, b: Tensor, ends: Tensor | None, *rest: Any) -> Any:
    ranks = call.rank(0), call.rank(1)
    if ends is None and ranks == (3, 3) and rest == (None, None):
        return a @ b if a.shape[-3] == b.shape[-3] else NotImplemented
    if not are_usual_products(call):
        return NotImplemented
    count = call.batched(2).shape[1]
    stacked = 3 not in ranks or call.is_batched(ranks.index(3))
    rows = call.batched(1).mT if ranks == (3, 2) else call.batched(0)
    groups = grouped_mm.groups_of(call.batched(2), rows.shape[1 if 3 in ranks else 2])
    groups = grouped_mm.apart(groups, count) if stacked else groups.flatten()
    if ranks == (2, 2):
        left, right = fold(rows.mT), fold(call.batched(1))
        return unfold(grouped_mm.products(left, right, groups, call.size * count), call.size)
    weights = a.mT if ranks == (3, 2) else b
    result = grouped_mm.routed(fold(rows), fold(weights) if stacked else weights, groups)
    return unfold(result, call.size).mT if ranks == (3, 2) else unfold(result, call.size)
