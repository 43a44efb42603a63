"""`functional_call`. It is torch's, with a short way for the usual call.

torch's walks the module three times and checks every name twice, which on a small model takes as
long as the forward pass. This one walks it once, and leaves every other case and all errors to it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchext._torch import modules
from torchext._torch.modules import Slot
from torchext.core import compiler, swaps
from torchext.core.compiler import inline_only, is_compiled
from torchext.core.native import C
from torchext.transforms import replaced_parameters

_REFUSED = (torch.jit.ScriptModule, nn.DataParallel)


@inline_only
def functional_call(
    module: nn.Module,
    parameter_and_buffer_dicts: dict[str, Tensor] | Sequence[dict[str, Tensor]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Calls `module` with other parameters and buffers, as `torch.func.functional_call` does.

    It raises if the module replaces a parameter that it was given.

    Args:
        parameter_and_buffer_dicts: Tensors by their names in `module`, in one dict or several.
        args: The positional arguments as a tuple, or the only one.
        tie_weights: A value given for one name of a tied tensor serves for all its names.
        strict: Raise unless the names are exactly those of `module`.
    """
    slots: dict[str, Slot] = {}
    if is_compiled():
        compiled = compiler.load_compiling().modules
        if compiled.is_in_subgraph():
            modules.find_slots(module, "", slots)
            call = (tie_weights, strict), _as_tuple(args), kwargs or {}
            return compiled.call_swapped(module, _merged(parameter_and_buffer_dicts), slots, *call)
    usual = (
        not torch.compiler.is_compiling()
        and C.takes(C.Shortcut.functional_call)
        and not strict
        and isinstance(module, nn.Module)
        and not isinstance(module, _REFUSED)
        and not torch.jit.is_tracing()
    )
    if usual and (given := _merged(parameter_and_buffer_dicts)) is not None:
        has_hooks = modules.find_slots(module, "", slots)
        if (swapped := _to_swap(given, slots, tie_weights)) is not None:
            rest = slots, swapped, _as_tuple(args), kwargs or {}
            if has_hooks:
                with replaced_parameters.refusing(module, given):
                    return _call_swapped(module, given, *rest)
            return _call_swapped(module, given, *rest)
    options = {"tie_weights": tie_weights, "strict": strict}
    # Inside a transform, the patch of torch's `functional_call` makes this check.
    unchecked = not torch.compiler.is_compiling() and C.current_frame() is None
    if unchecked and (given := _merged(parameter_and_buffer_dicts)) is not None:
        with replaced_parameters.refusing(module, given):
            return torch.func.functional_call(module, given, args, kwargs, **options)
    return torch.func.functional_call(module, parameter_and_buffer_dicts, args, kwargs, **options)


def _as_tuple(args: Any) -> tuple[Any, ...]:
    return args if isinstance(args, tuple) else () if args is None else (args,)


def _merged(dicts: Any) -> dict[str, Tensor] | None:
    if isinstance(dicts, dict):
        return dicts
    if not isinstance(dicts, tuple | list) or not all(isinstance(each, dict) for each in dicts):
        return None
    merged = {name: value for each in dicts for name, value in each.items()}
    return merged if len(merged) == sum(map(len, dicts)) else None


def _to_swap(
    given: dict[str, Tensor], slots: dict[str, Slot], tie_weights: bool
) -> list[Slot] | None:
    # The given values, by the id of the tensor that each replaces. Tied names share that id.
    values: dict[int, Tensor] = {}
    for name, value in given.items():
        known = name in slots and isinstance(value, Tensor)
        if not known or values.setdefault(id(slots[name][2]), value) is not value:
            return None
    chosen = slots.values() if tie_weights else [slots[name] for name in given]
    return [(table, key, values[id(own)]) for table, key, own in chosen if id(own) in values]


def _call_swapped(
    module: nn.Module,
    parameters_and_buffers: dict[str, Tensor],
    slots: dict[str, Slot],
    swapped: list[Slot],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    changed = []
    with swaps.swapped(swapped):
        try:
            result = module(*args, **kwargs)
        finally:
            # The module may have assigned to a buffer, and the caller's dict gets the new one.
            for name, value in tuple(parameters_and_buffers.items()):
                table, key, _ = slots[name]
                if key in table and table[key] is not value:
                    changed.append((name, value))
                    parameters_and_buffers[name] = table[key]
    for name, value in changed:
        if isinstance(slots[name][2], nn.Parameter):
            replaced_parameters.check(name, value, parameters_and_buffers[name])
    return result
