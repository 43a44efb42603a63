"""`Deferred`: the tensor that stands in for a `Factored` gradient during a backward pass.

It has the strides and the aliases of the tensor that it stands for. It follows views, copies,
casts and sums, and builds itself when any other operator wants it.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchext.transforms.batching.factored import Factored
from torchext.transforms.value import trees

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


class Deferred(Tensor):
    """A view of all of a `_Memory`, which may not have been built yet."""

    # So that a backward pass that deferred nothing need not look for any.
    alive: ClassVar[weakref.WeakValueDictionary[int, "Deferred"]] = weakref.WeakValueDictionary()
    _memory: _Memory

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, memory: _Memory, shape: Sequence[int], strides: Sequence[int] | None = None
    ) -> Any:
        dtype, device = memory.content.dtype, memory.content.device
        self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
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
            with torch._C._DisableAutocast():
                memory.content = memory.content.build()
        return memory.content.as_strided(self.shape, self.stride())

    def factored(self) -> Factored | None:
        """The value that, built and reshaped, equals this tensor.

        None if there is none, or if this has been built, and so may have been written to.
        """
        value = self._memory.content
        if not isinstance(value, Factored) or not self.dim() or len(self) != len(value):
            return None
        if self.is_contiguous():
            return value
        return value.transposed() if self._is_transposed(value) else None

    def _is_transposed(self, value: Factored) -> bool:
        """Whether each example is laid out as the transpose of its matrix, reshaped or not."""
        # The size and stride of each stretch of dimensions that could be flattened into one.
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape[1:], self.stride()[1:]):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return runs == [(value.columns, 1), (value.rows, value.columns)]

    def _like(self, value: Factored | None, memory_format: Any = None) -> "Deferred | None":
        """In new memory, laid out as the result of a pointwise operator on this tensor is."""
        if value is None or memory_format not in (
            None,
            torch.preserve_format,
            torch.contiguous_format,
        ):
            return None
        if self.is_contiguous() or memory_format == torch.contiguous_format:
            return Deferred.of(value, self.shape)
        return Deferred(_Memory(value.transposed()), self.shape, self.stride())

    def _follow(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Deferred | None":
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
        return None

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
