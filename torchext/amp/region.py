"""Autocast regions. They set torch's own flags, which libraries read and our kernels obey."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from torchext import _torch
from torchext._torch import patching
from torchext.amp import tables
from torchext.amp.policy import Policy, check_policy, compiled, compiled_for_export
from torchext.core import errors, rerun
from torchext.core.compiler import disable_dynamo
from torchext.core.native import C, require
from torchext.core.scopes import Scope, check_callable, check_choice

P = ParamSpec("P")
T = TypeVar("T")

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_DEFAULT_POLICY = Policy()

# torch's autocast flags for each device type: whether it casts, and to what.
Switches = dict[str, tuple[bool, torch.dtype]]


def read_switches(devices: Any = tables.DEFAULTS) -> Switches:
    return {d: (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices}


def _set_switches(switches: Switches) -> None:
    for device, (enabled, dtype) in switches.items():
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


def _is_exporting() -> bool:
    """`torch.export` traces above every autocast key, and so sees no cast."""
    return _torch.is_key_included(torch.DispatchKey.PreDispatch)


def flip_switches(switches: Switches) -> Callable[[], None]:
    """Sets torch's autocast flags, and returns the function that restores them."""
    outer = read_switches(switches)
    if not _is_exporting():
        _set_switches(switches)
        return lambda: _set_switches(outer)
    # Export does record torch's own regions. Their cache would sum gradients in low precision.
    regions = contextlib.ExitStack()
    for device, (enabled, dtype) in switches.items():
        regions.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
    return regions.close


@disable_dynamo
def _enter(region: Any, switches: Switches, cache_enabled: bool) -> Callable[[], None]:
    """Puts a state in force, and returns the function that brings back the one before."""
    patching.install("autocast region")
    outer_cache = torch.is_autocast_cache_enabled()
    # Before the exchange, which notes this count to recognise blocks opened later.
    torch.autocast_increment_nesting()
    outer_region = C.exchange_region(region)
    flip_back = flip_switches(switches)
    torch.set_autocast_cache_enabled(cache_enabled)
    return lambda: _leave(outer_region, flip_back, outer_cache)


@disable_dynamo
def _leave(region: Any, flip_back: Callable[[], None], cache_enabled: bool) -> None:
    flip_back()
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(cache_enabled)
    C.exchange_region(region)


def _type_of(device: Any, enabled: bool) -> str:
    """The device type, without an index. Any that torch can cast on may be switched off."""
    if isinstance(device, str):
        if device in tables.DEFAULTS:
            return device
        with contextlib.suppress(RuntimeError):
            kind = torch.device(device).type
            if kind in tables.DEFAULTS or (not enabled and torch.amp.is_autocast_available(kind)):
                return kind
    check_choice("autocast", "device_type", device, tables.DEFAULTS)
    return device


class autocast(Scope):
    """Runs operators in the precision that suits each, as if their inputs were cast explicitly.

    A context manager and a decorator. It applies to this thread and to one device type.

    Args:
        device_type: `"cpu"`, `"cuda"`, `"xpu"` or `"mps"`. An index after it is ignored.
        dtype: `torch.bfloat16` or `torch.float16`. By default that of the enclosing region, or
            else bfloat16 on the CPU and float16 on the others. `torch.float32` casts up on CUDA,
            and elsewhere switches casting off.
        enabled: False switches casting off inside an enclosing region.
        cache_enabled: Whether casts of weights are reused. By default as in the enclosing region,
            or else True. It never changes a result.
        policy: A `torchext.amp.Policy`. By default that of the enclosing region.
    """

    _fits_in_graphs = True

    def __init__(
        self,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
        *,
        policy: Policy | None = None,
    ) -> None:
        if not isinstance(enabled, bool):
            raise errors.TypeError(f"autocast: enabled must be True or False, not {enabled!r}")
        device_type = _type_of(device_type, enabled)
        if not (cache_enabled is None or isinstance(cache_enabled, bool)):
            raise errors.TypeError(
                f"autocast: cache_enabled must be True, False or None, not {cache_enabled!r}"
            )
        if dtype is torch.float32 and device_type != "cuda":
            # As in torch, where only CUDA casts up.
            dtype, enabled = None, False
        is_ignored = isinstance(dtype, torch.dtype) and not enabled
        if not (dtype is None or dtype in _DTYPES or is_ignored):
            raise errors.ValueError(
                "autocast: dtype must be torch.bfloat16, torch.float16 or torch.float32, not "
                f"{dtype!r}. To cast nothing, pass enabled=False."
            )
        check_policy("autocast", policy)
        self._device = device_type
        self._dtype = dtype if dtype in _DTYPES else None
        self._enabled = enabled
        self._cache_enabled = cache_enabled
        self._policy = policy

    def _activate(self) -> Callable[[], object]:
        require("autocast")
        device, cache = self._device, self._cache_enabled
        exporting = _is_exporting()
        if exporting and self._policy and self._policy != _DEFAULT_POLICY:
            raise RuntimeError(
                "autocast: torch.export cannot record a policy. Trace the function with make_fx "
                "first, which records the casts, and export that."
            )
        region = C.copy_region()
        has_table = device in tables.DEFAULTS
        if has_table and exporting:
            region.set_policy(device, compiled_for_export(device))
        elif has_table and (self._policy or not region.has_policy(device)):
            region.set_policy(device, compiled(self._policy or _DEFAULT_POLICY, device))
        region.keeps_cache |= self._enabled
        switches = {device: (self._enabled, self._dtype or torch.get_autocast_dtype(device))}
        if cache is None:
            cache = region.cache_enabled and torch.is_autocast_cache_enabled()
        region.cache_enabled = cache
        return _enter(region, switches, cache)


class detect_overflow(Scope):
    """Raises at the first operator that turns finite inputs into a low-precision inf or NaN.

    The error names the operator and the line, and suggests a policy. Every result is read, so this
    is for debugging. Use it around or inside a region, as a context manager or a decorator.
    """

    def _activate(self) -> Callable[[], object]:
        require("autocast")
        patching.install("autocast region")
        region = C.copy_region()
        region.detects_overflow = True
        outer = C.exchange_region(region)
        return lambda: C.exchange_region(outer)


def bind(func: Callable[P, T]) -> Callable[P, T]:
    """Returns `func`, tied to the autocast state in force now, policy included.

    It is for code that runs after the region has ended, or on another thread: a hook, a callback or
    a task in a pool. Checkpoints need no binding.
    """
    check_callable("bind", func, "bind(f)(x), and not bind(f(x))")
    return rerun.bind(func, _present_region())


def _present_region() -> rerun.State:
    require("autocast")
    settings = C.copy_region(), read_switches(), torch.is_autocast_cache_enabled()
    return lambda: _until(_enter(*settings))


def casting() -> rerun.State:
    """Captures the autocast state. If casting is off, it opens no region and installs no patch."""
    is_on = any(map(torch.is_autocast_enabled, tables.DEFAULTS))
    return _present_region() if is_on else _torch.DisableAutocast


def policies() -> rerun.State:
    """Captures the policies for a backward pass, in which only code that enables casts is cast."""
    forward = C.current_region()
    return None if forward is None else lambda: _until(_adopt_policies(forward))


@disable_dynamo
def _adopt_policies(forward: Any) -> Callable[[], object]:
    region = C.copy_region()
    region.adopt_policies(forward)
    return functools.partial(_exchange_region, C.exchange_region(region))


@disable_dynamo
def _exchange_region(region: Any) -> None:
    C.exchange_region(region)


def _until(undo: Callable[[], object]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.callback(undo)
    return stack
