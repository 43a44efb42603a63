"""Modules that replace a parameter which `functional_call` gave them, as offloading does.

The result would silently ignore it, and its derivative would be zero.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchext._native import C


def refusing(module: nn.Module, given: Mapping[str, Any], call: Callable[[], Any]) -> Any:
    """`call` swaps in `given`, calls the module, and updates `given` from what that then holds."""
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        return call()  # torch refuses these.
    parameters, handles = {}, []
    owners = dict(module.named_modules(remove_duplicate=False))
    for name, value in given.items():
        prefix, _, key = name.rpartition(".")
        if isinstance(value, Tensor) and prefix in owners and key in owners[prefix]._parameters:
            parameters[name] = owners[prefix]._parameters, key, value
    try:
        for prefix, owner in owners.items():
            # Just after its own pre-hooks too, since a later hook may undo what they did.
            if owner._forward_pre_hooks:
                start = f"{prefix}." if prefix else ""
                inside = {name: x for name, x in parameters.items() if name.startswith(start)}
                handles.append(owner.register_forward_pre_hook(functools.partial(_check, inside)))
        result = call()
    finally:
        for handle in handles:
            handle.remove()
    for name, (_, _, value) in parameters.items():
        check(name, value, given[name])
    return result


def _check(parameters: dict[str, Any], *_: Any) -> None:
    for name, (table, key, value) in parameters.items():
        check(name, value, table.get(key))


def _passed_on(tensor: Any) -> set[str]:
    """What anything that is computed from `tensor` has too."""
    if not isinstance(tensor, Tensor):
        return set()
    has = {
        "history": tensor.requires_grad and torch.is_grad_enabled(),
        "tangent": C.derivatives_of([tensor])[1],
        "examples": C.mapping_level(tensor) is not None,
    }
    return {name for name, present in has.items() if present}


def check(name: str, value: Tensor, held: Any) -> None:
    """Raises if `held` was not computed from `value`."""
    if held is value:
        return
    if isinstance(held, nn.Parameter) or not _passed_on(value) <= _passed_on(held):
        raise RuntimeError(
            f"functional_call: the module replaces the parameter {name}, as a hook for offloading "
            "does, so the tensor given for it would be ignored. Remove the hook, or have it "
            "compute the new value from the one that the module holds."
        )
