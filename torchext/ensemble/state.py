"""The tensors that a member holds: finding them, stacking them, and taking one member's out."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchext._torch.modules import FIELDS, RNN_CACHES, RNN_WEIGHTS, buffers, parameters
from torchext.core import trees
from torchext.ensemble import holders
from torchext.ensemble.roster import ForEachMember
from torchext.ensemble.usage import Usage

MUTABLE = (list, dict, deque)


class Members(NamedTuple):
    """All of an ensemble's members."""

    # A copy of one, in which each tensor is the stack of all the members'.
    stacked: nn.Module
    size: int
    # The names of the plain attributes that each member has its own value of. See `is_variable`.
    variables: set[str]
    usage: Usage


def joined(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def is_cache(module: nn.Module, key: str) -> bool:
    return key in RNN_CACHES and isinstance(module, nn.RNNBase)


def attributes(module: nn.Module) -> dict[str, Any]:
    """The module's plain attributes: not its parameters, buffers, submodules or torch's fields."""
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
    """Whether each member gets its own value of a plain attribute, as it does of a buffer.

    That holds for tensors, and for small lists and dicts, which `forward` may fill or count in.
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
    """The full tensor, if `tensor` is sharded. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor to ask would take a second.
    return type(tensor) not in (Tensor, nn.Parameter) and hasattr(tensor, "device_mesh")


def broadcastable(values: Tensor, stacked: Tensor) -> Tensor:
    """Reshapes a vector with an entry for each member, so that it broadcasts with `stacked`."""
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
    numbers: Any = broadcastable(torch.arange(len(stacked), device=stacked.device), stacked)
    held = numbers.redistribute(placements=sharded.placements).to_local().flatten().tolist()
    return dict(zip(held, sharded.to_local().unbind()))


def all_rows(stacked: Tensor) -> list[Tensor]:
    """Every member's row. One that another process holds is a zero, expanded to its shape."""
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


def apply_keeping_shared(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`convert(tensor)`, where torch would give each member a copy of a shared row."""
    if not is_shared(tensor):
        return convert(tensor)
    return repeated(convert(tensor.detach()[0]), len(tensor))


@torch.no_grad()
def load_shared(stacked: nn.Module, stored: dict[str, Any], prefix: str) -> None:
    """Loads the shared parameters whose stored rows are equal, and unshares the others."""
    for name, param in stacked.named_parameters(remove_duplicate=False):
        value = stored.get(prefix + name)
        if is_shared(param) and isinstance(value, Tensor) and value.shape == param.shape:
            if are_equal(value.unbind()):
                param[0].copy_(value[0])
                # torch's own load comes next, and a copy onto itself does nothing.
                stored[prefix + name] = param
            else:
                unshare(param)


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
    """The distinct stacks. A tensor in an attribute outside `variables` is shared, and no stack."""
    tensors = [*stacked.parameters(), *stacked.buffers()]
    for name, _, value in tensor_attributes(stacked):
        tensors += trees.tensors_in(value) if name in variables else ()
    return list({id(x): x for x in tensors}.values())


def member_of(members: Members, index: int, take: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy of the stacked module, with one member's numbers and `take` of each stack."""
    stacked, variables = members.stacked, members.variables
    memo: dict[int, Any] = {id(x): take(x) for x in stacked_tensors(stacked, variables)}
    memo |= {id(each): each.values[index] for *_, each in holders.scalar_slots(stacked.modules())}
    member = copy.deepcopy(stacked, memo)
    ForEachMember.remove_from_copy(member)
    return member


def row_of(stacked: Tensor, index: int) -> Tensor:
    return gathered(stacked.detach())[index]


def of_kind(original: Tensor, value: Tensor) -> Tensor:
    """`value` as a parameter if `original` is one, and with its `requires_grad`."""
    if not isinstance(original, nn.Parameter):
        return value.requires_grad_(original.requires_grad and original.is_leaf)
    parameter = nn.Parameter(value, original.requires_grad)
    if not is_sharded(original):
        # Libraries mark parameters, for instance to spare them weight decay.
        vars(parameter).update(vars(original))
    return parameter


def replace_tensors(module: nn.Module, replacements: dict[int, Tensor]) -> None:
    """Replaces the module's tensors in place. `replacements` is keyed by the old ones' ids."""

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
