"""`Deferred`: the tensor that stands in for a `Factored` gradient during a backward pass.

It has the strides and the aliases of the tensor that it stands for. It follows views, copies,
casts, sums and the moves between a branch's examples and the batch's, and builds itself when any
other operator wants it.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchext import _torch
from torchext.core import trees
from torchext.gradients.factors.factored import Factored

aten = torch.ops.aten

_VIEWS = {
    aten.alias.default,
    aten.permute.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.transpose.int,
    aten.unsqueeze.default,
    aten.view.default,
    aten._unsafe_view.default,
}


@dataclass
class _Memory:
    """What a `Deferred` shares with its views, so that a write through one is seen by all."""

    # B,rows,columns, contiguous.
    content: Factored | Tensor
    # The memory is to hold the transpose of each `Factored` matrix.
    transposed: bool = False
    # Nothing has written to it since `new_zeros`.
    is_zeros: bool = False


class Deferred(Tensor):
    """A view of all of a `_Memory`, which may not have been built yet."""

    # So that a backward pass that deferred nothing need not look for any.
    alive: ClassVar[weakref.WeakValueDictionary[int, "Deferred"]] = weakref.WeakValueDictionary()
    _memory: _Memory

    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def __new__(
        cls: Any, memory: _Memory, shape: Sequence[int], strides: Sequence[int] | None = None
    ) -> Any:
        dtype, device = memory.content.dtype, memory.content.device
        self = _torch.make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        self._memory = memory
        cls.alive[id(self)] = self
        return self

    @classmethod
    def of(cls, value: Factored, shape: Sequence[int]) -> "Deferred":
        """Stands for `value.build().view(shape)`."""
        return cls(_Memory(value), shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.build())

    def build(self) -> Tensor:
        memory = self._memory
        if isinstance(memory.content, Factored):
            with _torch.DisableAutocast():
                built = memory.content.build()
            memory.content = built.mT.contiguous() if memory.transposed else built
        return memory.content.as_strided(self.shape, self.stride())

    def factored(self) -> Factored | None:
        """The value that, built and reshaped, equals this tensor.

        None if there is none, or if this has been built, and so may have been written to.
        """
        value, transposed = self._memory.content, self._memory.transposed
        if not isinstance(value, Factored) or not self.dim() or len(self) != value.count:
            return None
        if self.is_contiguous():
            return value.transposed() if transposed else value
        if not self._is_transposed(*(value.shape[::-1] if transposed else value.shape)):
            return None
        return value if transposed else value.transposed()

    def _is_transposed(self, rows: int, columns: int) -> bool:
        """Whether each example is laid out as the transpose of such a matrix, reshaped or not."""
        # The size and stride of each stretch of dimensions that could be flattened into one.
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape[1:], self.stride()[1:]):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return runs == [(columns, 1), (rows, columns)]

    def _like(self, value: Factored | None, memory_format: Any = None) -> "Deferred | None":
        """A tensor for `value`, with the strides that a pointwise operator on this would give."""
        formats = None, torch.preserve_format, torch.contiguous_format
        if value is None or memory_format not in formats:
            return None
        if self.is_contiguous() or memory_format == torch.contiguous_format:
            return Deferred.of(value, self.shape)
        return Deferred(_Memory(value, transposed=True), self.shape, self.stride())

    def _follow(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Deferred | None":
        """The result of `op` as factors, or None if this tensor must be built."""
        if op in _VIEWS:
            geometry = torch.empty_strided(self.shape, self.stride(), device="meta")
            view = op(geometry, *args[1:], **kwargs)
            return Deferred(self._memory, view.shape, view.stride())
        value = self.factored()
        if value is None:
            return None
        if op is aten.add.Tensor and isinstance(args[1], Deferred) and not kwargs:
            other = args[1].factored() if args[1].shape == self.shape else None
            return None if other is None else self._like(value.plus(other))
        if op is aten.clone.default or op is aten._to_copy.default:
            stays = (
                kwargs.get("device") in (None, self.device)
                and kwargs.get("layout") in (None, torch.strided)
                and not kwargs.get("pin_memory")
            )
            cast = value.to(kwargs.get("dtype") or self.dtype) if stays else None
            return self._like(cast, kwargs.get("memory_format"))
        if op is aten.index_select.default and args[1] == 0 and args[2].dim() == 1:
            rows = value.map(lambda factor: factor.index_select(0, args[2]))
            return Deferred.of(rows, (len(args[2]), *self.shape[1:])) if len(args[2]) else None
        if op is aten.new_zeros.default:
            return self._zeros(value, args[1], kwargs)
        if op is aten.index_copy_.default and args[1] == 0:
            return self._fill(*args[2:])
        return None

    def _zeros(self, like: Factored, shape: Any, options: dict[str, Any]) -> "Deferred | None":
        """A branch's gradient is widened to the whole batch by a copy into zeros."""
        usual = {"dtype": self.dtype, "device": self.device, "layout": torch.strided}
        if any(option and option != usual.get(name) for name, option in options.items()):
            return None
        # A loop widens what all its later steps have added up, which may outgrow the product.
        if tuple(shape[1:]) != self.shape[1:] or not shape[0] or like.factor_size > like.size:
            return None
        zeros = like.map(lambda factor: factor.new_zeros(()).expand(shape[0], *factor.shape[1:]))
        return Deferred(_Memory(zeros, is_zeros=True), shape)

    def _fill(self, index: Tensor, source: Tensor) -> "Deferred | None":
        memory = self._memory
        value = source.factored() if isinstance(source, Deferred) else None
        fits = source.shape[1:] == self.shape[1:] and source.dtype == self.dtype
        if value is None or not (fits and memory.is_zeros and self.is_contiguous()):
            return None
        size, memory.is_zeros = len(self), False
        memory.content = value.map(
            lambda x: x.new_zeros(size, *x.shape[1:]).index_copy_(0, index, x)
        )
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(args[0], Deferred) and isinstance(args[0]._memory.content, Factored):
            result = args[0]._follow(op, args, kwargs)
            if result is not None:
                return result
        args, kwargs = trees.map_tensors(
            lambda x: x.build() if isinstance(x, Deferred) else x, (args, kwargs)
        )
        return op(*args, **kwargs)
