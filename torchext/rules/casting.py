"""Keeps autocast out of what stands in for a kernel, which it could not have reached either."""

import functools
import operator
from typing import Any

import torch
from torch import DispatchKey, Tensor

from torchext import _torch
from torchext._torch import OpOverload
from torchext.core import operators
from torchext.rules.registry import Function, differentiable_form

# These kernels call a matrix product through the dispatcher, so autocast does reach into them.
# With each, which of its derivatives then fail, since they expect a result of the arguments' dtype.
_CAST_WITHIN = {
    "aten::linalg_pinv.atol_rtol_tensor": "all",
    "aten::affine_grid_generator": "forward",
    "aten::_euclidean_dist": "forward",
}

_DEVICES = ("cpu", "cuda", "xpu", "mps")
# Not our own key, which must still see writes, for its cache.
_SWITCHES = functools.reduce(
    operator.or_,
    (torch.DispatchKeySet(getattr(DispatchKey, f"Autocast{name.upper()}")) for name in _DEVICES),
)


def uncast(function: Function) -> Function:
    def run(*arguments: Any) -> Any:
        with _torch.ExcludeKeys(_SWITCHES):
            return function(*arguments)

    return run


def like_kernel_of(op: OpOverload, function: Function) -> Function:
    """`function`, with its parts cast only if the parts of `op` would be."""
    has = op.has_kernel_for_dispatch_key
    composite = has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CPU)
    reached = composite or op.name() in _CAST_WITHIN
    return function if reached else uncast(function)


def _differentiate_uncast(name: str) -> None:
    op = operators.by_name(name)

    @differentiable_form(name, replaces=_CAST_WITHIN[name])
    def form(first: Tensor, *rest: Any) -> Any:
        device = first.device.type
        if device not in _DEVICES or not torch.is_autocast_enabled(device):
            return NotImplemented
        constants = [x.detach() if isinstance(x, Tensor) else x for x in (first, *rest)]
        value = operators.call(op, constants)
        precise = uncast(operators.call)(op, (first, *rest))
        return value + (precise - precise.detach()).to(value.dtype)


for _name in _CAST_WITHIN:
    _differentiate_uncast(_name)
