"""Modules that replace a parameter which `functional_call` gave them, as offloading does.

The result would silently ignore it, and its derivative would be zero.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchext._torch import modules
from torchext.core import frames
from torchext.core.native import C


class refusing:
    """Raises if the module replaces one of `given`. Wrap the whole `functional_call` in it."""

    def __init__(self, module: nn.Module, given: Mapping[str, Any]) -> None:
        # torch's `functional_call` has its own error for anything else.
        is_usual = isinstance(module, nn.Module) and not isinstance(module, torch.jit.ScriptModule)
        self._owners = dict(module.named_modules(remove_duplicate=False)) if is_usual else {}
        self._given = given
        self._parameters = {}
        for name, value in given.items() if is_usual else ():
            prefix, _, key = name.rpartition(".")
            table = modules.parameters(self._owners[prefix]) if prefix in self._owners else ()
            if isinstance(value, Tensor) and key in table:
                self._parameters[name] = table, key, value

    def __enter__(self) -> None:
        self._handles = []
        for prefix, owner in self._owners.items():
            # Check just after a module's pre-hooks too, since a forward hook may undo them.
            if modules.pre_hooks(owner):
                start = f"{prefix}." if prefix else ""
                inside = {k: x for k, x in self._parameters.items() if k.startswith(start)}
                hook = functools.partial(_check, inside)
                self._handles.append(owner.register_forward_pre_hook(hook))

    def __exit__(self, failure: object, *details: object) -> None:
        for handle in self._handles:
            handle.remove()
        for name, (*_, value) in self._parameters.items() if failure is None else ():
            check(name, value, self._given[name])


def _check(parameters: dict[str, Any], *_: Any) -> None:
    for name, (table, key, value) in parameters.items():
        check(name, value, table.get(key))


def _passed_on(tensor: Any) -> set[str]:
    """The properties of `tensor` that anything computed from it inherits."""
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
        frames.refuse(
            f"functional_call: the module replaces the parameter {name}, as a hook for offloading "
            "does, so the tensor given for it would be ignored. Remove the hook, or have it "
            "compute the new value from the one that the module holds."
        )
