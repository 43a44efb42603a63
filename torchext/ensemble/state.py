"""The tensors that a member holds: finding them, stacking them, and taking one member's out."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from torchext.transforms.value import trees

# What every module has: its tables, its hooks, its mode, and what `compile` leaves and copies drop.
MODULE_FIELDS = frozenset([*vars(nn.Module()), "_compiled_call_impl"])
# torch's RNNs rebuild these from their parameters whenever those have changed.
_RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
MUTABLE = (list, dict, deque)
# A longer container is a table, such as a vocabulary, and too slow to copy for each call.
_MOST_ENTRIES = 1024
_STATELESS = (
    *(Tensor, NoneType, Number, str, bytes, frozenset, Enum, torch.dtype, torch.device),
    *(type, FunctionType, BuiltinFunctionType),
)


def joined(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def is_cache(module: nn.Module, key: str) -> bool:
    return key in _RNN_CACHES and isinstance(module, nn.RNNBase)


def attributes(module: nn.Module) -> dict[str, Any]:
    """What its own code has set on it, apart from parameters, buffers and submodules."""
    return {
        key: value
        for key, value in vars(module).items()
        if key not in MODULE_FIELDS and not is_cache(module, key)
    }


def tensor_attributes(member: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """The plain attributes that are tensors or containers of some, each with its module."""
    for prefix, module in member.named_modules():
        for key, value in attributes(module).items():
            if trees.tensors_in(value):
                yield joined(prefix, key), module, value


def is_variable(value: Any) -> bool:
    """Whether a plain attribute is lent to each run as a value of its own, as buffers are.

    So are lists and dicts with no tensors yet, which `forward` may fill or count in.
    """
    leaves, structure = trees.flatten(value)
    small = isinstance(value, MUTABLE) and structure and len(leaves) <= _MOST_ENTRIES
    return bool(small) or any(isinstance(leaf, Tensor) for leaf in leaves)


def may_hide_state(modules: dict[str, nn.Module], variables: set[str]) -> bool:
    """Whether one holds an object that a run could change for the next, unnoticed."""

    def parts(name: str, value: Any) -> Any:
        if name in variables:
            return trees.flatten(value)[0]
        return value if isinstance(value, tuple) else [value]

    return not all(
        isinstance(part, _STATELESS)
        for prefix, module in modules.items()
        for key, value in attributes(module).items()
        if key != "forward"
        for part in parts(joined(prefix, key), value)
    )


def named_tensors(member: nn.Module) -> dict[str, Tensor]:
    """Every tensor of which each member has its own. A tied one comes under all its names."""
    found: dict[str, Tensor] = dict(member.named_parameters(remove_duplicate=False))
    found.update(member.named_buffers(remove_duplicate=False))
    for name, _, value in tensor_attributes(member):
        leaves, structure = trees.flatten(value)
        paths = trees.paths(structure, name)
        found.update((path, x) for path, x in zip(paths, leaves) if isinstance(x, Tensor))
    return found


def gathered(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor to ask would take a second.
    return type(tensor) not in (Tensor, nn.Parameter) and hasattr(tensor, "device_mesh")


def stacked_copy(members: Sequence[nn.Module]) -> nn.Module:
    """A copy of the first member, in which each tensor is the stack of all the members'."""
    each = [named_tensors(member) for member in members]
    first_names = {id(tensor): name for name, tensor in each[0].items()}
    memo = {
        key: _of_kind(each[0][name], torch.stack([own[name].detach() for own in each]))
        for key, name in first_names.items()
    }
    return copy.deepcopy(members[0], memo)


def member_copy(stacked: nn.Module, index: int, names: set[str]) -> nn.Module:
    """`names` are the plain attributes that are variables. Any other tensor is everyone's."""
    tensors = [*stacked.parameters(), *stacked.buffers()]
    for name, _, value in tensor_attributes(stacked):
        tensors += trees.tensors_in(value) if name in names else ()
    memo = {id(x): _of_kind(x, gathered(x.detach())[index].clone()) for x in tensors}
    return copy.deepcopy(stacked, memo)


def _of_kind(original: Tensor, value: Tensor) -> Tensor:
    if not isinstance(original, nn.Parameter):
        return value.requires_grad_(original.requires_grad and original.is_leaf)
    parameter = nn.Parameter(value, original.requires_grad)
    if not is_sharded(original):
        # Libraries mark parameters, for instance to spare them weight decay.
        vars(parameter).update(vars(original))
    return parameter
