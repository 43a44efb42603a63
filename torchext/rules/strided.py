"""`as_strided` beyond the view that it is called on, where torch's backward drops the gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.core import frames
from torchext.core.native import C
from torchext.rules.registry import differentiable_form
from torchext.rules.support import aten

Ints = Sequence[int]


def _span(sizes: Ints, strides: Ints) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def _has_no_gaps(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape)):
        if size > 1 and stride > reach:
            return False
        reach += (size - 1) * stride
    return True


def _holds(x: Tensor, sizes: Ints, strides: Ints, offset: Any) -> bool:
    """Whether every element of that window on the storage is one of `x`."""
    start, span = offset - x.storage_offset(), _span(x.shape, x.stride())
    if not x.numel() or start < 0 or start + _span(sizes, strides) > span:
        return False
    if _has_no_gaps(x):
        return True
    own = torch.zeros(span, dtype=torch.bool, device="cpu")
    own[torch.arange(span, device="cpu").as_strided(x.shape, x.stride())] = True
    return bool(own.as_strided(sizes, strides, start).all())


def _register(name: str) -> None:
    op = getattr(aten, name).default

    @differentiable_form(name, replaces="all")
    def form(x: Tensor, sizes: Ints, strides: Ints, offset: Any) -> Any:
        window = sizes, strides, x.storage_offset() if offset is None else offset
        if 0 in sizes or _holds(x, *window):
            return NotImplemented
        base = _torch.base_of(x)
        alike = (base.dtype, base.is_conj(), base.is_neg()) == (x.dtype, x.is_conj(), x.is_neg())
        derivatives = C.derivatives_of([x])
        # A tangent is laid out as its base is, and what lies beyond that is no tangent at all.
        if not derivatives[1] or (alike and _holds(base, *window)):
            if base is x or x.grad_fn is None:
                return NotImplemented  # To this level's backward, what surrounds `x` is constant.
            if alike and name != "as_strided_" and C.derivatives_of([base]) == derivatives:
                return op(base, *window)
        frames.refuse(
            f"{name}: sizes {sizes} with strides {strides} reach elements outside the tensor, "
            "whose derivatives would be lost. Call as_strided on a tensor that holds them all."
        )


for _name in ("as_strided", "as_strided_", "as_strided_copy"):
    _register(_name)
