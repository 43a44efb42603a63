"""Switches autocast off in rules and forms, as it would not reach inside the kernel either."""

from typing import Any

import torch
from torch import DispatchKey, Tensor

from torchext import _torch
from torchext._torch import OpOverload
from torchext.core import operators
from torchext.rules.registry import Function, differentiable_form
from torchext.rules.support import IMPLICIT, detached

# These kernels call a matrix product through the dispatcher, so autocast does reach into them.
# The value says which derivatives then fail, as they expect a result of the arguments' dtype.
_CAST_WITHIN = {
    "aten::linalg_pinv.atol_rtol_tensor": "all",
    "aten::affine_grid_generator": "forward",
    "aten::_euclidean_dist": "forward",
}


def uncast(function: Function) -> Function:
    def run(*arguments: Any) -> Any:
        # Not our own key, which must still see writes, for its cache.
        with _torch.ExcludeKeys(_torch.AUTOCAST_KEYS):
            return function(*arguments)

    return run


def cast_like_kernel(op: OpOverload, function: Function) -> Function:
    """`function`, with its parts cast only if the parts of `op` would be."""
    has = op.has_kernel_for_dispatch_key
    composite = has(IMPLICIT) and not has(DispatchKey.CPU)
    return function if composite or op.name() in _CAST_WITHIN else uncast(function)


def _differentiate_uncast(op: OpOverload, first: Tensor, *rest: Any) -> Any:
    device = first.device.type
    if device not in _torch.AUTOCAST_DEVICES or not torch.is_autocast_enabled(device):
        return NotImplemented
    value = operators.call(op, detached(first, *rest))
    precise = uncast(operators.call)(op, (first, *rest))
    return value + (precise - precise.detach()).to(value.dtype)


for _name, _replaces in _CAST_WITHIN.items():
    differentiable_form(_name, _replaces, takes_op=True)(_differentiate_uncast)
