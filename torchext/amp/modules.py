"""Giving a module a precision of its own, whoever calls it."""

import threading
from collections.abc import Callable, Container
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchext._torch.modules import pre_hooks
from torchext.amp import tables
from torchext.amp.policy import Policy, check_policy
from torchext.amp.region import Switches, autocast, flip_switches, read_switches
from torchext.core import errors, trees
from torchext.core.compiler import disable_dynamo, inline_only, is_compiled
from torchext.core.forwards import ForwardWrapper, check_module
from torchext.core.scopes import Scope

M = TypeVar("M", bound=nn.Module)

_LOW = (torch.float16, torch.bfloat16)

_thread = threading.local()


def mixed_precision(
    module: M, dtype: torch.dtype = torch.bfloat16, *, policy: Policy | None = None
) -> M:
    """Makes every call of `module` run in an autocast region, and returns it.

    Its low-precision outputs are cast to float32, so the caller needs no region for its loss. The
    class, the state dict and the signature of `forward` stay as they are, which trainers rely on.
    The region is for the device type that the module is on when it is called.

    Args:
        dtype: `torch.bfloat16` or `torch.float16`.
        policy: A `torchext.amp.Policy`. By default that of the enclosing region, if any.
    """
    check_module("mixed_precision", module)
    if dtype not in _LOW:
        raise errors.ValueError(
            f"mixed_precision: dtype must be torch.bfloat16 or torch.float16, not {dtype!r}"
        )
    check_policy("mixed_precision", policy)
    # Hooks would leave the region open after a KeyboardInterrupt, which trainers catch.
    _MixedForward(module, dtype, policy)
    return module


class _MixedForward(ForwardWrapper):
    def __init__(self, module: nn.Module, dtype: torch.dtype, policy: Policy | None) -> None:
        super().__init__(module)
        self.dtype, self.policy = dtype, policy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = _device_type(self.module, (args, kwargs))
        with autocast(device, self.dtype, policy=self.policy):
            output = self._forward(*args, **kwargs)
        return _widened(output, (device,))


def _device_type(module: nn.Module, inputs: Any) -> str:
    tensor = next(chain(module.parameters(), module.buffers()), None)
    if tensor is None or tensor.is_meta:
        # Weights that are offloaded are on the meta device until they are used.
        tensor = next(iter(trees.tensors_in(inputs)), None)
    device = "cpu" if tensor is None or tensor.is_meta else tensor.device.type
    if device not in tables.DEFAULTS:
        raise RuntimeError(
            f'mixed_precision: the module is on "{device}", but autocast supports only '
            f"{', '.join(tables.DEFAULTS)}. Move it, or use torch.autocast."
        )
    return device


def _widened(tree: Any, devices: Container[str]) -> Any:
    def is_low(x: Tensor) -> bool:
        return x.dtype in _LOW and x.device.type in devices

    # Mapping copies containers, and the module may mean to fill one.
    if not any(is_low(x) for x in trees.tensors_in(tree)):
        return tree
    return trees.map_tensors(lambda x: x.float() if is_low(x) else x, tree)


def keep_float32(module: M) -> M:
    """Makes `module` run in float32 inside any autocast region, and returns it.

    Its low-precision inputs are cast to float32, and autocast is off while it runs. Outside a
    region it behaves as before.
    """
    if not isinstance(module, nn.Module):
        raise errors.TypeError(f"keep_float32: module must be a torch.nn.Module, not {module!r}")
    if _switch_off not in pre_hooks(module).values():
        module.register_forward_pre_hook(_switch_off, prepend=True, with_kwargs=True)
        module.register_forward_hook(_switch_back, always_call=True)
    return module


class _SwitchedOff(Scope):
    _fits_in_graphs = True

    def __init__(self, switches: Switches) -> None:
        self._switches = switches

    def _activate(self) -> Callable[[], object]:
        return flip_switches(self._switches)


@inline_only
def _switch_off(module: nn.Module, args: Any, kwargs: Any) -> Any:
    switches = read_switches()
    casting = {device: (False, dtype) for device, (enabled, dtype) in switches.items() if enabled}
    if is_compiled():
        _SwitchedOff(casting).__enter__()
    else:
        _flip_for(module, casting)
    if not casting:
        return None
    named = {name: _widened(value, casting) for name, value in kwargs.items()}
    return tuple(_widened(value, casting) for value in args), named


@inline_only
def _switch_back(module: nn.Module, args: Any, output: Any) -> None:
    if is_compiled():
        _SwitchedOff({}).__exit__()
    else:
        _flip_back(module)


@disable_dynamo
def _flip_for(module: nn.Module, switches: Switches) -> None:
    _thread.__dict__.setdefault("running", []).append((module, flip_switches(switches)))


@disable_dynamo
def _flip_back(module: nn.Module) -> None:
    # This also runs when an earlier hook raised, before `_switch_off` had its turn.
    running = getattr(_thread, "running", None)
    if running and running[-1][0] is module:
        running.pop()[1]()
