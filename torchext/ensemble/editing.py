"""Changing the members: choosing among them, and replacing one."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchext._torch.modules import running_ddp_parameters
from torchext.core import errors
from torchext.core.transformed import describe
from torchext.ensemble import comparison, holders, hooks, scalars, state


def member_number(caller: str, index: Any, size: int) -> int:
    is_tensor = isinstance(index, Tensor)
    is_int = hasattr(index, "__index__")
    if is_tensor:
        is_int = index.numel() == 1 and not index.is_floating_point() and index.dtype != torch.bool
    if not is_int:
        given = describe(index) if is_tensor else repr(index)
        raise errors.TypeError(
            f"{caller}: an index must be an int, not {given}. To keep several members, pass a list "
            "of their numbers to select_."
        )
    if not -size <= (number := operator.index(index)) < size:
        raise IndexError(f"{caller}: there is no member {number} among {size}")
    return number % size


def member_numbers(indices: Any, size: int) -> list[int]:
    given = indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(given, Iterable) or not (given := list(given)):
        raise errors.ValueError(
            f"Ensemble.select_: indices must be a list of one or more ints, not {given!r}"
        )
    if bool in map(type, given):
        raise errors.TypeError(
            "Ensemble.select_: indices must be members' numbers, not a mask. Pass "
            "mask.nonzero().flatten()."
        )
    return [member_number("Ensemble.select_", index, size) for index in given]


# ---- Selecting


def _stale(*_: Any) -> NoReturn:
    raise RuntimeError(
        "Ensemble: this optimizer, wrapper or loss has parameters that are not the ensemble's: "
        "those from before select_, or one member's from apply. Make it again, from "
        "ensemble.parameters(). Only an optimizer from ensemble.optimizer follows select_."
    )


class _Replaced(nn.Parameter):
    """A parameter that has left the ensemble. It raises, or its holder would train it unnoticed."""

    grad = property(_stale, _stale)


def retire(param: Tensor) -> None:
    param.grad = None
    param.__class__ = _Replaced


def check_wrapper_is_current() -> None:
    if _Replaced in map(type, running_ddp_parameters()):
        _stale()


def selected(members: state.Members, indices: Sequence[int]) -> dict[int, Tensor]:
    """New stacks of the members at `indices`, by the ids of the old ones."""
    found = {}
    for old in state.stacked_tensors(members.stacked, members.variables):
        if state.is_sharded(old):
            raise RuntimeError(
                "Ensemble.select_: the members are sharded. Shard a new "
                "Ensemble([ensemble[i] for i in indices])."
            )
        if state.is_shared(old):
            new = state.of_kind(old, state.repeated(old[0], len(indices)))
        else:
            new = state.of_kind(old, torch.stack([old.detach()[i] for i in indices]))
        if isinstance(old, nn.Parameter) and old.grad is not None:
            new.grad = torch.stack([old.grad[i] for i in indices])
        found[id(old)] = new
    return found


def complete_selection(stacked: nn.Module, indices: Sequence[int], new: dict[int, Tensor]) -> None:
    for param in stacked.parameters():
        hooks.move(param, new[id(param)], indices)
        if param.requires_grad:
            param.register_hook(_stale)
        retire(param)
    state.replace_tensors(stacked, new)
    for holder, key, each in holders.scalar_slots(stacked.modules()):
        holder[key] = scalars.collapsed([each.values[i] for i in indices])


# ---- Replacing


def _comparable(members: state.Members, index: int, other: nn.Module) -> nn.Module:
    """A copy of a member without its values, which matches `other` wherever the two may differ."""
    names = {id(tensor): name for name, tensor in state.named_tensors(members.stacked).items()}
    given, modules = state.named_tensors(other), dict(other.named_modules())

    def placeholder(stack: Tensor) -> Tensor:
        like = given.get(names[id(stack)], stack)
        row = torch.zeros((), dtype=stack.dtype, device=like.device).expand(stack.shape[1:])
        row = row if like.layout is torch.strided else state.row_of(stack, index)
        requires_grad = like.requires_grad and row.dtype == like.dtype
        return state.of_kind(stack, row).requires_grad_(requires_grad)

    member = state.member_of(members, index, placeholder)
    for name, module in (pair for pair in member.named_modules() if pair[0] in modules):
        ours, theirs = vars(module), vars(modules[name])
        ours["training"] = theirs["training"]
        # Wrappers and monitors add hooks and marks to the ensemble, which a new module lacks.
        ours.update({key: theirs[key] for key in comparison.HOOKS if not theirs[key]})
        for key in ours.keys() - theirs.keys():
            if ours[key] is True:
                del ours[key]
    return member


def replace(members: state.Members, index: int, module: Any) -> None:
    stacked, size, variables, usage = members
    comparison.check_usable(module, "module")
    member = _comparable(members, index, module)
    try:
        comparison.check_alike(member, module, (f"ensemble[{index}]", "module"))
    except ValueError as error:
        error.add_note("If forward sets that, call the new module once first.")
        raise
    ours, given = state.named_tensors(stacked), state.named_tensors(module)
    names = {id(tensor): name for name, tensor in ours.items()}
    own = state.stacked_tensors(stacked, variables)
    ids = set(map(id, own))
    for name in ours:
        if id(ours[name]) not in ids and not comparison.are_equal(ours[name], given[name]):
            raise errors.ValueError(
                f"Ensemble: module.{name} differs from the tensor that was set for all members"
            )
    for tensor in own:
        value = given[names[id(tensor)]].to(tensor.device)
        if not (state.is_shared(tensor) and state.are_equal([tensor[0], value])):
            state.unshare(tensor)
            state.write_rows(tensor, {index: value})
    for name, param in stacked.named_parameters():
        each = hooks.of_members(param)
        each[index] = hooks.of(given[name])
        hooks.give_members(param, each, name, usage)
        if param.grad is not None:
            state.write_rows(param.grad, {index: torch.zeros(())})
            usage.drop_gradient(name, index, size)
    holders.take_numbers(stacked, size, {index: module})
