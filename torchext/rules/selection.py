"""Taking and putting elements by mask or by flat position, and evenly spaced values."""

from typing import Any

import torch
from torch import Tensor

from torchext.core.checks import require
from torchext.rules.registry import decomposition, differentiable_form
from torchext.rules.support import aten, run_kernel

_COMPOSITES = "_unsafe_masked_index _unsafe_masked_index_put_accumulate resize resize_as"
decomposition(_COMPOSITES, takes_op=True)(run_kernel)


def _check_mask(name: str, mask: Tensor) -> None:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"{name}: mask must be boolean, not {mask.dtype}")


@decomposition("masked_select")
def masked_select(self: Tensor, mask: Tensor) -> Tensor:
    _check_mask("masked_select", mask)
    self, mask = torch.broadcast_tensors(self, mask)
    return self.flatten()[mask.flatten()]


@decomposition("masked_scatter")
def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    _check_mask("masked_scatter", mask)
    if source.dtype != self.dtype:
        raise RuntimeError(f"masked_scatter: source is {source.dtype}, but self is {self.dtype}")
    self, mask = torch.broadcast_tensors(self, mask)
    # The spare element at the front is for where the mask is off.
    padded = torch.cat([source.new_zeros(1), source.flatten()])
    taken = padded[mask.flatten().cumsum(0) * mask.flatten()].view(self.shape)
    return torch.where(mask, taken, self)


@decomposition("masked_scatter_backward")
def masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: list[int]) -> Tensor:
    grad, mask = (x.flatten() for x in torch.broadcast_tensors(grad, mask))
    padded = grad.new_zeros(torch.Size(sizes).numel() + 1)
    return padded.index_add(0, mask.cumsum(0) * mask, grad)[1:].view(sizes)


@differentiable_form("index_put_ _index_put_impl_", replaces="all")
def assign_under_mask(self: Tensor, indices: Any, value: Tensor, accumulate: bool, *_: Any) -> Any:
    """torch's gradient for `self[mask] = value` selects by the mask, and would split the batch."""
    *skipped, mask = indices or [None]
    if accumulate or value.dim() or mask is None or mask.dtype != torch.bool:
        return NotImplemented
    fits = mask.shape == self.shape[len(skipped) : len(skipped) + mask.dim()]
    if not fits or any(index is not None for index in skipped):
        return NotImplemented
    trailing = [1] * (self.dim() - len(skipped) - mask.dim())
    return self.masked_fill_(mask.reshape([*mask.shape, *trailing]).to(self.device), value)


@differentiable_form("index_fill.int_Tensor", replaces="all")
def fill_slices(self: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    """torch's gradient for `value` counts the distinct indices, and would split the batch."""
    chosen = torch.zeros_like(self, dtype=torch.bool).index_fill(dim, index, True)
    return self.masked_fill(chosen, value)


@differentiable_form("index_fill_.int_Tensor", replaces="all")
def fill_slices_in_place(self: Tensor, *rest: Any) -> Tensor:
    return self.copy_(fill_slices(self, *rest))


def _check_positions(name: str, index: Tensor) -> None:
    if index.dtype != torch.long:
        raise RuntimeError(f"{name}: index must be torch.int64, not {index.dtype}")


@decomposition("take")
def take(self: Tensor, index: Tensor) -> Tensor:
    _check_positions("take", index)
    return aten.index(self.flatten(), [index])


@decomposition("put")
def put(self: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    _check_positions("put", index)
    if index.numel() != source.numel():
        raise IndexError(f"put: {index.numel()} positions do not fit {source.numel()} values")
    flat = self.flatten().index_put((index.flatten(),), source.flatten(), accumulate)
    return flat.view(self.shape)


@decomposition("as_strided_scatter")
def as_strided_scatter(self: Tensor, source: Tensor, size: Any, stride: Any, offset: Any) -> Tensor:
    start = self.storage_offset()
    whole = self.new_empty_strided(self.shape, self.stride()).copy_(self)
    base = whole.storage_offset()
    whole.as_strided(size, stride, base if offset is None else base + offset - start).copy_(source)
    return whole


@decomposition("linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def linspace(
    start: Any, end: Any, steps: int, dtype: Any, layout: Any, device: Any, _: Any
) -> Tensor:
    ends = [_as_constant(start, device), _as_constant(end, device)]
    if any(x.dim() for x in ends) or steps < 0:
        raise RuntimeError(
            "linspace: start and end must have no dimensions, and steps be 0 or more"
        )
    wide = torch.complex128 if any(x.is_complex() for x in ends) else torch.float64
    dtype = dtype or torch.result_type(torch.empty(1), 1j if wide.is_complex else 1.0)
    integral = not (dtype.is_floating_point or dtype.is_complex)
    first, last = (x.to(device, dtype if integral else wide).to(wide) for x in ends)
    counts = torch.arange(steps, device=first.device, dtype=torch.float64)
    step = (last - first) / max(steps - 1, 1)
    # From whichever end is nearer, so that both are met exactly.
    early = counts < max(steps // 2, 1)
    return torch.where(early, first + step * counts, last - step * (steps - 1 - counts)).to(dtype)


@decomposition("logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor")
def logspace(start: Any, end: Any, steps: int, base: float, dtype: Any, *options: Any) -> Tensor:
    is_complex = any(_as_constant(x, "cpu").is_complex() for x in (start, end))
    dtype = dtype or torch.result_type(torch.empty(1), 1j if is_complex else 1.0)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return (base ** linspace(start, end, steps, wide, *options)).to(dtype)


def _as_constant(x: Any, device: Any) -> Tensor:
    exact = torch.complex128 if isinstance(x, complex) else torch.float64
    return (
        x.detach() if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=exact, device=device)
    )


@decomposition("narrow.Tensor")
def narrow(x: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
    """Uses a slice, which `vmap` turns into a gather where the examples' starts differ."""
    size = x.shape[dim]
    if start.dim() or start.is_floating_point() or length < 0:
        return x.narrow(dim, start.item(), length)  # type: ignore[arg-type]
    start = torch.where(start < 0, start + size, start)
    fits = (start >= 0) & (start + length <= size)
    require(fits, f"narrow: {length} elements from the start do not fit in {size}")
    return x[(*[slice(None)] * (dim % x.dim()), slice(start, start + length))]
