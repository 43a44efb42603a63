"""Checks, for a torch newer than those tested, of the places where we lean on its internals.

A change there raises nothing by itself: the build succeeds and a gradient is wrong.
"""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from torchext._errors import TESTED_TORCH
from torchext.transforms.vmap import vmap


class _TripledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return 3 * grad


def _written_through_a_view(row: Tensor) -> Tensor:
    made = row.new_zeros(3)
    made[1:].add_(row)
    return made * row[0]


_PROBES: dict[str, Callable[[Tensor], Tensor]] = {
    "autograd.Function": lambda row: _TripledGradient.apply(row) + row,
    "Tensor.data": lambda row: row.data * row,
    "writes through views": _written_through_a_view,
    "indexing by a per-example integer": lambda row: row[row.argmax()],
}


def _matches_a_loop(func: Callable[[Tensor], Tensor]) -> bool:
    x = torch.tensor([[1.0, 2.0], [4.0, 3.0]], requires_grad=True)
    try:
        outputs = vmap(func)(x), torch.stack([func(row) for row in x])
        return torch.equal(*outputs) and torch.equal(
            *(torch.autograd.grad(output.sum(), x)[0] for output in outputs)
        )
    except Exception:
        return False


def warn_of_failures() -> None:
    # On a new thread, which none of the caller's modes reach.
    with ThreadPoolExecutor(1) as pool:
        passed = list(pool.map(_matches_a_loop, _PROBES.values()))
    if failed := [name for name, ok in zip(_PROBES, passed) if not ok]:
        warnings.warn(
            f"torchext: under torch {torch.__version__}, transforms give wrong results or raise "
            f"for {' and '.join(failed)}. Use torch {TESTED_TORCH}, or a newer torchext.",
            RuntimeWarning,
            stacklevel=1,
        )
