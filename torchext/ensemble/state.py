"""The tensors that a member holds: finding them, stacking them, and taking one member's out."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from torchext._torch.modules import FIELDS, RNN_CACHES, RNN_WEIGHTS, buffers, parameters
from torchext.core import trees
from torchext.ensemble import holders
from torchext.ensemble.roster import ForEachMember
from torchext.ensemble.scalars import Scalars

MUTABLE = (list, dict, deque)
_STATELESS = (
    *(Tensor, NoneType, Number, str, bytes, frozenset, Enum, torch.dtype, torch.device),
    *(type, FunctionType, BuiltinFunctionType, Scalars),
)


def joined(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def is_cache(module: nn.Module, key: str) -> bool:
    return key in RNN_CACHES and isinstance(module, nn.RNNBase)


def attributes(module: nn.Module) -> dict[str, Any]:
    """What its own code has set on it, apart from parameters, buffers and submodules."""
    return {
        key: value
        for key, value in vars(module).items()
        if key not in FIELDS and not is_cache(module, key) and type(value) is not ForEachMember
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
    small = isinstance(value, MUTABLE) and structure and len(leaves) <= holders.MOST_ENTRIES
    return bool(small) or any(isinstance(leaf, Tensor) for leaf in leaves)


def containers_in(value: Any, kinds: tuple[type, ...] = MUTABLE) -> Iterator[Any]:
    if isinstance(value, kinds):
        yield value
    if isinstance(value, (*MUTABLE, tuple)):
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers_in(child, kinds)


def is_stateless(value: Any) -> bool:
    return isinstance(value, _STATELESS)


def may_hide_state(modules: dict[str, nn.Module], variables: set[str]) -> bool:
    """Whether one holds an object that a run could change for the next, unnoticed."""

    def parts(name: str, value: Any) -> Any:
        if name in variables:
            return trees.flatten(value)[0]
        return value if isinstance(value, tuple) else [value]

    return not all(
        is_stateless(part)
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


def beside(values: Tensor, stacked: Tensor) -> Tensor:
    """A vector with an entry for each member, in a form that broadcasts with `stacked`."""
    column = values.view(-1, *[1] * (stacked.dim() - 1))
    if not is_sharded(stacked):
        return column
    # It is replicated by default.
    return type(stacked).from_local(column, stacked.device_mesh)  # type: ignore[attr-defined]


def rows(stacked: Tensor) -> dict[int, Tensor]:
    """Views of the rows that this process holds, by member."""
    if not is_sharded(stacked):
        return dict(enumerate(stacked.detach().unbind()))
    sharded: Any = stacked.detach()
    if not all(where.is_replicate() or where.is_shard(0) for where in sharded.placements):
        raise RuntimeError(
            "Ensemble: this needs each member whole on one process. Shard along dimension 0, as "
            "fully_shard does by default."
        )
    numbers: Any = beside(torch.arange(len(stacked), device=stacked.device), stacked)
    held = numbers.redistribute(placements=sharded.placements).to_local().flatten().tolist()
    return dict(zip(held, sharded.to_local().unbind()))


def all_rows(stacked: Tensor) -> list[Tensor]:
    """For a member that another process holds, a stand-in that takes no memory."""
    held = rows(stacked)
    absent = torch.zeros((), dtype=stacked.dtype, device=stacked.device).expand(stacked.shape[1:])
    return [held.get(member, absent) for member in range(len(stacked))]


def write_rows(stacked: Tensor, values: dict[int, Tensor]) -> None:
    held = rows(stacked)
    for member in values.keys() & held.keys():
        if not is_same_view(held[member], values[member]):
            held[member].copy_(values[member].detach())


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return a.is_meta or (a.device == b.device and a.dtype == b.dtype and a.is_set_to(b))


# ---- A frozen parameter that the members share is one row, with a stride of 0 between them.


def is_shared(tensor: Tensor) -> bool:
    is_plain = type(tensor) is nn.Parameter and tensor.layout is torch.strided
    return is_plain and tensor.stride()[:1] == (0,)


def repeated(row: Tensor, size: int) -> Tensor:
    # `expand` would forget the stride for one member.
    return row.detach().as_strided((size, *row.shape), (0, *row.stride()))


def are_equal(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    alike = all((x.dtype, x.device) == (first.dtype, first.device) for x in tensors)
    return alike and all(is_same_view(x, first) or x.equal(first) for x in tensors)


def unshare(param: Tensor) -> None:
    if is_shared(param):
        param.data = torch.stack(param.detach().unbind())


# ---- Copies


def stack(tensors: Sequence[Tensor], share_frozen: bool = False) -> Tensor:
    first = tensors[0]
    is_frozen = type(first) is nn.Parameter and not first.requires_grad
    if share_frozen and is_frozen and first.layout is torch.strided and are_equal(tensors):
        return of_kind(first, repeated(first.clone(), len(tensors)))
    return of_kind(first, torch.stack([x.detach() for x in tensors]))


def columns(members: Sequence[nn.Module]) -> dict[str, list[Tensor]]:
    """The members' tensors of each name. A tied one comes once."""
    each = [named_tensors(member) for member in members]
    names = {id(tensor): name for name, tensor in reversed(each[0].items())}
    return {name: [own[name] for own in each] for name in reversed(names.values())}


def stacked_tensors(stacked: nn.Module, variables: set[str]) -> list[Tensor]:
    """Each once. A tensor in a plain attribute that is not among `variables` is everyone's."""
    tensors = [*stacked.parameters(), *stacked.buffers()]
    for name, _, value in tensor_attributes(stacked):
        tensors += trees.tensors_in(value) if name in variables else ()
    return list({id(x): x for x in tensors}.values())


def member_of(
    stacked: nn.Module, index: int, variables: set[str], take: Callable[[Tensor], Tensor]
) -> nn.Module:
    """A copy of `stacked` with the numbers of one member, and `take` of each stacked tensor."""
    memo: dict[int, Any] = {id(x): take(x) for x in stacked_tensors(stacked, variables)}
    memo |= {id(each): each.values[index] for *_, each in holders.scalar_slots(stacked.modules())}
    member = copy.deepcopy(stacked, memo)
    ForEachMember.remove_from_copy(member)
    return member


def row_of(stacked: Tensor, index: int) -> Tensor:
    return gathered(stacked.detach())[index]


def of_kind(original: Tensor, value: Tensor) -> Tensor:
    if not isinstance(original, nn.Parameter):
        return value.requires_grad_(original.requires_grad and original.is_leaf)
    parameter = nn.Parameter(value, original.requires_grad)
    if not is_sharded(original):
        # Libraries mark parameters, for instance to spare them weight decay.
        vars(parameter).update(vars(original))
    return parameter


def replace_tensors(module: nn.Module, replacements: dict[int, Tensor]) -> None:
    """In place, by the ids of those that it holds."""

    def replaced(tensor: Tensor) -> Tensor:
        return replacements.get(id(tensor), tensor)

    for each in module.modules():
        tables: Any = parameters(each), buffers(each)
        for table, held in (*zip(tables, tables), (vars(each), attributes(each))):
            for key, value in held.items():
                if any(id(x) in replacements for x in trees.tensors_in(value)):
                    table[key] = trees.map_tensors(replaced, value)
        if isinstance(each, nn.RNNBase):
            vars(each)[RNN_WEIGHTS] = trees.map_tensors(replaced, vars(each)[RNN_WEIGHTS])
