"""What a rule written in Python works with."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import DispatchKey, Tensor

from torchext._torch import OpOverload, call_kernel, schema_of
from torchext.core import operators

aten = torch.ops.aten
IMPLICIT, EXPLICIT = DispatchKey.CompositeImplicitAutograd, DispatchKey.CompositeExplicitAutograd


class Shared(NamedTuple):
    """A result that is the same for every example, and so has no batch dimension."""

    value: Any


@dataclass(slots=True)
class Call:
    """One call of an operator. A batched argument has the batch as its first dimension.

    A rule returns the results, batched likewise or marked `Shared`, or `NotImplemented` to loop.
    """

    op: OpOverload
    size: int
    dims: tuple[Any, ...]
    args: tuple[Any, ...]

    def is_batched(self, i: int) -> bool:
        return self.dims[i] is not None

    def rank(self, i: int) -> int:
        """The number of dimensions that argument `i` has in one example."""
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
            op, name = schema_of(self.op).name, argument_names(self.op)[i]
            raise RuntimeError(f"{op}: `{name}` cannot have {self.rank(i)} dimensions")

    def run(self, args: Any) -> Any:
        return operators.call(self.op, args)

    def run_folded(self, args: Any) -> Any:
        """Runs on arguments with the batch folded into dimension 0, and unfolds the results."""
        return map_results(lambda result: unfold(result, self.size), self.run(args))


@functools.cache
def argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in schema_of(op).arguments)


def scratch(device: torch.device) -> int:
    """How many elements to work on at a time: what a CPU's cache holds, or keeps a GPU busy."""
    return 1 << 19 if device.type == "cpu" else 1 << 25


def detached(*arguments: Any) -> list[Any]:
    return [x.detach() if isinstance(x, Tensor) else x for x in arguments]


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


def composite_kernel(op: OpOverload, key: DispatchKey) -> Callable[..., Any]:
    """torch's composite kernel for `op`, as a function of the full list of arguments."""
    return functools.partial(run_kernel, op, key=key)


def run_kernel(op: OpOverload, *arguments: Any, key: DispatchKey = EXPLICIT) -> Any:
    args, kwargs = operators.split_keywords(op, arguments)
    return call_kernel(op, key, *args, **kwargs)
