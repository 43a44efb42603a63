"""What a recording leaves: buffers, views of them, and steps. Equal records share a kernel."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

C_TYPES = {
    **{torch.float64: "double", torch.float32: "float", torch.bool: "bool", torch.int64: "Int"},
    **{torch.int32: "int", torch.int16: "short", torch.int8: "Char", torch.uint8: "Byte"},
}
NUMBERS: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
# Why a kernel has stopped. The codes above these are the function's own exceptions.
OUT_OF_RANGE, BY_ZERO, UNSURE = 1, 2, 3


class Unfusable(BaseException):
    """The message says why. It is no `Exception`, which the function might catch."""


class Replan(BaseException):
    """The plan has changed, and the recording must start again."""


class View(NamedTuple):
    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    offset: int = 0
    # For each index that is known only in the kernel: the buffer that holds it, and its stride.
    shifts: tuple[tuple[int, int], ...] = ()
    # It stands for a Python number, which counts for less in promotion.
    is_number: bool = False

    def over(self, shape: tuple[int, ...]) -> "View":
        """Broadcast."""
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(own)) + tuple(own))

    def along(self, dims: Any, shape: Any) -> "View":
        """Over `shape`, whose dimensions `dims` are its own. It is broadcast along the others."""
        own = dict(zip(dims, self.over(self.shape).strides))
        return self._replace(
            shape=(*shape,), strides=(*(own.get(d, 0) for d in range(len(shape))),)
        )

    def narrow(self, dim: int, start: int, length: int) -> "View":
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[dim])

    def without(self, dim: int) -> "View":
        shape, strides = (x[:dim] + x[dim + 1 :] for x in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


@functools.lru_cache(1024)
def extent(shape: Any, strides: Any) -> int:
    """How many elements lie from the first to the last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides))


@functools.lru_cache(1024)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def is_contiguous(view: View) -> bool:
    if view.strides == dense_strides(view.shape):
        return True
    each = zip(view.shape, view.strides, dense_strides(view.shape))
    return all(own == dense or size == 1 for size, own, dense in each)


# A "number" is one of Python's, and "shared" is a tensor that all examples read. One that is
# "copied" starts as such a tensor, and is then written. "mapped" has a row for each example.
Kind = Literal["local", "number", "shared", "copied", "mapped"]


@dataclass(slots=True)
class Buffer:
    kind: Kind
    dtype: torch.dtype
    size: int
    data: Any = None
    # The loops that were open when it was made, and its scope. None if it is from outside.
    loops: tuple[Any, ...] | None = None
    scope: object = None
    # A join has copied it, or into it.
    is_joined: bool = False
    # It has a view at an index that differs, of which autograd knows nothing.
    is_picked: bool = False
    # A constant whose value the recording has used.
    is_folded: bool = False
    # The outermost loop that it is older than, and that writes to it.
    written_in: Any = None


class Compute(NamedTuple):
    """`lower(*outputs, *args, **kwargs)` gives its statements."""

    lower: Callable[..., str]
    outputs: tuple[View, ...]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()


class Unfused(NamedTuple):
    """An operator outside all loops and branches, which runs under `vmap` between two kernels."""

    op: Any
    outputs: tuple[View, ...]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class Control(NamedTuple):
    """A line of C++ with `{}` for each view. A list among the steps is a block, in braces."""

    line: str
    args: tuple[View, ...] = ()


def frozen(steps: list[Any]) -> tuple[Any, ...]:
    return tuple([frozen(step) if type(step) is list else step for step in steps])


@dataclass
class LoopPlan:
    # The variables that an iteration leaves with another value.
    carried: set[str] = field(default_factory=set)
    # How many iterations come before the loop, since a variable's type changes in them.
    peeled: int = 0
    is_unrolled: bool = False


@dataclass
class Plan:
    """What earlier recordings have learnt. It decides what is recorded, and never a value."""

    loops: dict[Any, LoopPlan] = field(default_factory=dict)
    # By a branch's number: the side that raises, and what.
    raising: dict[int, tuple[bool, Exception]] = field(default_factory=dict)
    # Whether operators on the function's own constants are computed as they are recorded.
    folds: bool = True


def as_strided(data: Tensor, view: View) -> Tensor:
    return data.as_strided(view.shape, view.strides, int(data.storage_offset()) + view.offset)
