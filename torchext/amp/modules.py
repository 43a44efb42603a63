"""Keeping one submodule out of autocast."""

import threading
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any, tree_map

from torchext import _errors
from torchext._compiler import never_compiled
from torchext.amp.region import flip_switches, read_switches

M = TypeVar("M", bound=nn.Module)

_thread = threading.local()


def keep_float32(module: M) -> M:
    """Makes `module` run in float32 inside any autocast region, and returns it.

    Its low-precision inputs are cast to float32, and autocast is off while it runs. Outside a
    region it behaves as before.
    """
    if not isinstance(module, nn.Module):
        raise _errors.TypeError(f"keep_float32: module must be a torch.nn.Module, not {module!r}")
    if _switch_off not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_switch_off, prepend=True, with_kwargs=True)
        module.register_forward_hook(_switch_back, always_call=True)
    return module


@never_compiled
def _switch_off(module: nn.Module, args: Any, kwargs: Any) -> Any:
    switches = read_switches()
    casting = {device: (False, dtype) for device, (enabled, dtype) in switches.items() if enabled}
    _thread.__dict__.setdefault("running", []).append((module, flip_switches(casting)))

    def is_low(x: Any) -> bool:
        return (
            isinstance(x, Tensor)
            and x.dtype in (torch.float16, torch.bfloat16)
            and x.device.type in casting
        )

    def widen(argument: Any) -> Any:
        # Mapping copies containers, and the module may mean to fill one.
        if not tree_any(is_low, argument):
            return argument
        return tree_map(lambda x: x.float() if is_low(x) else x, argument)

    if not casting:
        return None
    return tuple(map(widen, args)), {name: widen(value) for name, value in kwargs.items()}


@never_compiled
def _switch_back(module: nn.Module, args: Any, output: Any) -> None:
    # This also runs when an earlier hook raised, before `_switch_off` had its turn.
    running = getattr(_thread, "running", None)
    if running and running[-1][0] is module:
        running.pop()[1]()
