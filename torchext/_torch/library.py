"""What `torch.library` has registered for an operator, and offers no way to ask for."""

import gc
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload

Function = Callable[..., Any]

key_name = torch._C._dispatch_key_name

# The kernel that torch registered for each operator, or None if it was not made from a rule.
_kernels: dict[OpOverload, weakref.ref[FunctionType] | None] = {}


def overload_of(definition: Any) -> Any:
    """For the result of `custom_op`. Anything else is returned as it is."""
    return getattr(definition, "_opoverload", definition)


def has_derivative(op: OpOverload) -> bool:
    # `custom_op` installs an autograd kernel that only raises, until it is given a formula.
    if definition := OPDEFS.get(op.name()):
        return definition._backward_fn is not None
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")


def call_below_autograd(op: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)


def batching_rule(op: OpOverload) -> Function | None:
    """Asked at each call, since torch does not tell us when one is registered."""
    if rule := getattr(OPDEFS.get(op.name()), "_vmap_fn", None):
        return rule
    if not op.has_kernel_for_dispatch_key(torch.DispatchKey.FuncTorchBatched):
        _kernels.pop(op, None)
        return None
    if op not in _kernels or ((known := _kernels[op]) and known() is None):
        _kernels[op] = _find_kernel(op)
    kernel = (known := _kernels[op]) and known()
    return _captured(kernel).get("func") if kernel else None


def _find_kernel(op: OpOverload) -> weakref.ref[FunctionType] | None:
    """For a defined operator, the rule is kept only by a kernel that the dispatcher never returns,
    and that may be older than our import. A miss costs only the loop.
    """
    found = [
        each
        for each in gc.get_objects()
        if type(each) is FunctionType
        and each.__globals__ is vars(torch.library)
        and each.__qualname__.startswith("register_vmap.")
        and "func" in (held := _captured(each))
        and any(value is op for value in held.values())
    ]
    return weakref.ref(found[0]) if len(found) == 1 else None


def _captured(function: FunctionType) -> dict[str, Function]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells}
