"""`functional_call` in a subgraph, which may change nothing outside it but for this swap.

Under torch's own, Dynamo overlooks what the module assigns to its buffers.
"""

from typing import Any

from torch import Tensor, nn

from torchext._torch import dynamo
from torchext._torch.dynamo import Variable
from torchext._torch.modules import Slot
from torchext.core import swaps


@dynamo.intrinsic
def is_in_subgraph() -> Variable:
    return dynamo.variable(dynamo.tracer().parent is not None)


@dynamo.intrinsic
def _allow_side_effects(allowed: Variable) -> Variable:
    dynamo.allow_side_effects(dynamo.constant(allowed))
    return allowed


@dynamo.intrinsic
def _guard_untied(tensors: Variable) -> Variable:
    dynamo.guard_untied(dynamo.items(tensors))
    return tensors


@dynamo.intrinsic
def _refuse(reason: Variable) -> Variable:
    dynamo.refuse(dynamo.constant(reason))


def call_swapped(
    module: nn.Module,
    given: dict[str, Tensor] | None,
    slots: dict[str, Slot],
    options: tuple[bool, bool],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    tie_weights, strict = options
    if given is None or any(name not in slots for name in given):
        return _refuse("functional_call is given something that is no parameter or buffer.")
    values = dict(given)
    if tie_weights:
        if len(given) < len(slots):
            _guard_untied([slot[2] for slot in slots.values()])
        # Keyed by the tensors themselves, as Dynamo would guard on an id.
        by_original = {slots[name][2]: value for name, value in given.items()}
        values = {k: by_original[slot[2]] for k, slot in slots.items() if slot[2] in by_original}
    if any(values[name] is not given[name] for name in given):
        _refuse("functional_call is given several values for one tied tensor.")
    if strict and len(values) != len(slots):
        _refuse("functional_call is strict, and is not given every tensor.")
    _assign([(*slots[name][:2], value) for name, value in values.items()])
    try:
        return module(*args, **kwargs)
    finally:
        _assign([slots[name] for name in values])


def _assign(slots: list[Slot]) -> None:
    _allow_side_effects(True)
    swaps.assign(slots)
    _allow_side_effects(False)
