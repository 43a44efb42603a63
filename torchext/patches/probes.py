"""What the probes share, and running them on a torch newer than those tested.

A change in torch raises nothing by itself: the build succeeds, and a gradient is wrong.
"""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from torchext._torch import patching
from torchext.build.versions import TESTED_TORCH
from torchext.transforms.batching.loops import loop_fallback
from torchext.transforms.vmap import vmap


def rows() -> Tensor:
    return torch.tensor([[1.0, 2.0], [4.0, 3.0]], requires_grad=True)


def equals_a_loop(func: Callable[[Tensor], Tensor]) -> bool:
    x = rows()
    outputs = loop_fallback("error")(vmap(func))(x), torch.stack([func(row) for row in x])
    grads = (torch.autograd.grad(output.sum(), x)[0] for output in outputs)
    return torch.equal(*outputs) and torch.equal(*grads)


def in_vmap(func: Callable[[Tensor], Any]) -> Any:
    """What `func` returns, or else its `RuntimeError`."""
    try:
        with loop_fallback("error"):
            return vmap(lambda row: (row, [func(row)]), 0, (0, None))(rows())[1][0]
    except RuntimeError as error:
        return error


def passes(probe: Callable[[], object]) -> bool:
    try:
        return bool(probe())
    except Exception:
        return False


def _written_through_a_view(row: Tensor) -> Tensor:
    made = row.new_zeros(3)
    made[1:].add_(row)
    return made * row[0]


def warn_of_failures() -> None:
    # These two need no patch, but lean on torch's internals as much.
    probes: dict[str, Callable[[], object]] = {
        "Tensor.data": lambda: equals_a_loop(lambda row: row.data * row),
        "writes through views": lambda: equals_a_loop(_written_through_a_view),
    }
    for patch in patching.declared:
        if "transform" in patch.when and not patch.is_waiting():
            probes[patch.names()[0]] = patch.probe
    # On a new thread, which none of the caller's modes reach.
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
        passed = list(pool.map(passes, probes.values()))
    if failed := [name for name, ok in zip(probes, passed) if not ok]:
        warnings.warn(
            f"torchext: under torch {torch.__version__}, transforms give wrong results or raise "
            f"for {' and '.join(failed)}. Use torch {TESTED_TORCH}, or a newer torchext.",
            RuntimeWarning,
            stacklevel=1,
        )
