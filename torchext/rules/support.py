"""What a rule written in Python works with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext import _torch
from torchext.core import operators

aten = torch.ops.aten


class Shared(NamedTuple):
    """A result that is the same for every example, and so has no batch dimension."""

    value: Any


@dataclass(slots=True)
class Call:
    """One call of an operator. A batched argument has the batch as its first dimension.

    A rule returns the results, batched likewise or marked `Shared`, or `NotImplemented` to loop.
    """

    op: _torch.OpOverload
    size: int
    dims: tuple[Any, ...]
    args: tuple[Any, ...]

    def is_batched(self, i: int) -> bool:
        return self.dims[i] is not None

    def rank(self, i: int) -> int:
        """Of one example."""
        return self.args[i].dim() - self.is_batched(i)

    def batched(self, i: int) -> Any:
        """Argument `i`, with a batch dimension if it is a tensor."""
        value = self.args[i]
        if self.is_batched(i) or not isinstance(value, Tensor):
            return value
        return value.expand(self.size, *value.shape)

    def all_batched(self) -> list[Any]:
        return [self.batched(i) for i in range(len(self.args))]

    def check_rank(self, i: int, low: int, high: float = float("inf")) -> None:
        """Refuses what a single call would refuse, but the batch dimension would let pass."""
        if not low <= self.rank(i) <= high:
            name = _torch.schema_of(self.op).arguments[i].name
            raise RuntimeError(
                f"{_torch.schema_of(self.op).name}: `{name}` cannot have {self.rank(i)} dimensions"
            )

    def run(self, args: Any) -> Any:
        return operators.call(self.op, args)


def pad_rank(value: Tensor, rank: int) -> Tensor:
    """B,... -> B,1,...,1,... so that examples of rank `rank` broadcast with it."""
    missing = rank + 1 - value.dim()
    return value.reshape(value.shape[0], *[1] * missing, *value.shape[1:]) if missing > 0 else value


def flatten_examples(value: Tensor) -> Tensor:
    """B,... -> B,M"""
    return value.flatten(1) if value.dim() > 1 else value.unsqueeze(1)


def fold(value: Any) -> Any:
    """B,N,... -> (B*N),..."""
    return value.flatten(0, 1) if isinstance(value, Tensor) else value


def unfold(value: Tensor, size: int) -> Tensor:
    """(B*N),... -> B,N,..."""
    return value.unflatten(0, (size, value.shape[0] // size))


def map_results(function: Callable[[Tensor], Any], results: Any) -> Any:
    if isinstance(results, Tensor):
        return function(results)
    return tuple(function(x) if isinstance(x, Tensor) else x for x in results)


def composite_kernel(op: _torch.OpOverload, key: torch.DispatchKey) -> Callable[..., Any]:
    """torch's own kernel for `op`, for one that is written in terms of other operators."""

    def run(*arguments: Any) -> Any:
        args, kwargs = operators.split_keywords(op, arguments)
        return _torch.call_kernel(op, key, *args, **kwargs)

    return run
