"""Keeping one submodule out of autocast."""

import threading
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torchext.amp.region import read_switches, set_switches

M = TypeVar("M", bound=nn.Module)

_thread = threading.local()


def keep_float32(module: M) -> M:
    """Makes `module` run in float32 inside any autocast region, and returns it.

    Its low-precision inputs are cast to float32, and autocast is off while it runs. Outside a
    region it behaves as before.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"keep_float32: module must be a torch.nn.Module, not {module!r}")
    if _switch_off not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_switch_off, prepend=True, with_kwargs=True)
        module.register_forward_hook(_switch_back, always_call=True)
    return module


def _switch_off(module: nn.Module, args: Any, kwargs: Any) -> Any:
    switches = read_switches()
    _thread.__dict__.setdefault("switches", []).append(switches)
    casting = {device: (False, dtype) for device, (enabled, dtype) in switches.items() if enabled}
    set_switches(casting)

    def widen(tensor: Tensor) -> Tensor:
        low = tensor.dtype in (torch.float16, torch.bfloat16) and tensor.device.type in casting
        return tensor.float() if low else tensor

    return tree_map_only(Tensor, widen, (args, kwargs)) if casting else None


def _switch_back(module: nn.Module, args: Any, output: Any) -> None:
    if waiting := getattr(_thread, "switches", None):
        set_switches(waiting.pop())
