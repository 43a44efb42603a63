"""Calling a function that changes a module, such as `apply`, on each member in turn.

It gets the stacked modules themselves, with views of one member's rows in them. Its other changes
are undone before the next member's turn, and must come out alike for all, apart from numbers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from torchext._torch.modules import FIELDS, Slot
from torchext.control.eager.per_example import SCALARS
from torchext.core import errors, swaps
from torchext.core.containers import Snapshot
from torchext.ensemble import editing, holders, hooks, scalars, state
from torchext.ensemble.comparison import HOOKS, are_equal
from torchext.ensemble.usage import Usage


class _Outcome(NamedTuple):
    """The modules' state after one member's turn."""

    tensors: dict[str, Tensor]
    # Every entry of the modules' attributes, and of the containers and objects among them.
    entries: list[Slot]
    structure: list[Any]
    hooks: dict[str, list[Any]]


def call(members: state.Members, prefix: str, func: Callable[[nn.Module], Any]) -> None:
    """Calls `func` on each member's submodule at `prefix`, and stacks the changes."""
    root, size, variables, usage = members
    module = root.get_submodule(prefix.removesuffix("."))
    inside = {name.removeprefix(prefix) for name in variables if name.startswith(prefix)}
    stacks = state.stacked_tensors(module, inside)
    ids = set(map(id, stacks))
    old = {name: x for name, x in state.named_tensors(module).items() if id(x) in ids}
    numbers, undo = holders.scalar_slots(module.modules()), _restorer(module)
    outcomes: list[_Outcome] = []
    row_params: list[Tensor] = []
    first_rows: dict[int, Tensor] = {}
    try:
        for member in range(size):
            undo()
            rows = {id(x): _row(x, member) for x in stacks}
            row_params += (row for row in rows.values() if type(row) is nn.Parameter)
            state.replace_tensors(module, rows)
            swaps.assign((holder, key, each.values[member]) for holder, key, each in numbers)
            func(module)
            # So that there are at most two copies of a shared weight, if it stays shared.
            for stack in filter(state.is_shared, stacks):
                row = rows[id(stack)]
                if state.are_equal([first := first_rows.setdefault(id(stack), row), row]):
                    row.data = first.data
            outcomes.append(_outcome(module))
            _check_alike(outcomes[0], outcomes[-1], member)
    except BaseException:
        undo()
        raise
    # A tensor that has been replaced here may still be in use elsewhere.
    elsewhere = {id(x) for k, x in state.named_tensors(root).items() if not k.startswith(prefix)}
    now = outcomes[-1].tensors
    old = {k: x for k, x in old.items() if id(x) not in elsewhere or now.get(k) is rows[id(x)]}
    _stack_outcomes(module, prefix, old, outcomes, usage)
    for row in row_params:
        editing.retire(row)
    shared = {k for k, x in outcomes[0].tensors.items() if k not in old and x is now[k]}
    for name, _, _ in state.tensor_attributes(module):
        if name not in shared or size == 1:
            variables.add(prefix + name)


def _row(stack: Tensor, member: int) -> Tensor:
    row = state.row_of(stack, member)
    row = state.of_kind(stack, row.clone() if state.is_shared(stack) else row)
    if stack.is_leaf and stack.grad is not None:
        row.grad = state.row_of(stack.grad, member)
    return row


def _restorer(module: nn.Module) -> Callable[[], None]:
    """Returns a function that restores the module's present classes and attributes."""
    modules = list(module.modules())
    tables = [vars(m).get(field) for m in modules for field in FIELDS]
    own = (x for x in tables if isinstance(x, dict | set))
    before = Snapshot([*holders.walk(map(vars, modules)), *own])
    # Parametrizations change a module's class.
    classes = list(map(type, modules))

    def undo() -> None:
        for each, cls in zip(modules, classes):
            object.__setattr__(each, "__class__", cls)
        before.restore()

    return undo


def _outcome(module: nn.Module) -> _Outcome:
    modules, tensors = dict(module.named_modules()), state.named_tensors(module)
    entries = [
        (holder, key, value)
        for holder in holders.walk(map(vars, modules.values()))
        for key, value in holders.entries(holder)
    ]
    structure: list[Any] = [
        (name, x.shape, x.dtype, x.device, x.requires_grad) for name, x in tensors.items()
    ]
    structure += [(k, type_before_parametrizations(x), x.training) for k, x in modules.items()]
    found = {k: [list(vars(x)[kind].values()) for kind in HOOKS] for k, x in modules.items()}
    return _Outcome(tensors, entries, structure, found)


def _check_alike(first: _Outcome, other: _Outcome, member: int) -> None:
    def are_alike(ours: Slot, theirs: Slot) -> bool:
        (holder, key, a), (_, their_key, b) = ours, theirs
        if isinstance(a, SCALARS) and not isinstance(holder, tuple):
            return key == their_key and isinstance(b, SCALARS)
        has_parts = isinstance(a, Tensor | nn.Module) or holders.opened(a) is not None
        return key == their_key and (type(a) is type(b) if has_parts else are_equal(a, b))

    names = [a[0] for a, b in zip(first.structure, other.structure) if a != b]
    names += [a[1] for a, b in zip(first.entries, other.entries) if not are_alike(a, b)]
    names += [
        f"the hooks of {name or 'the module'}"
        for name, ours in first.hooks.items()
        if not are_equal(ours, other.hooks.get(name), name, first.tensors.values())
    ]
    if names or list(map(len, first)) != list(map(len, other)):
        where = f", in {names[0]}" if names and names[0] else ""
        raise errors.ValueError(
            f"Ensemble: the function leaves member {member} unlike member 0{where}. Members may "
            "differ only in the values of their tensors, and in ints and floats outside tuples."
        )


@torch.no_grad()
def _stack_outcomes(
    module: nn.Module, prefix: str, old: dict[str, Tensor], outcomes: list[_Outcome], usage: Usage
) -> None:
    """Stacks the outcomes into the modules, which are as the last member's turn left them."""
    for column in zip(*(outcome.entries for outcome in outcomes)):
        holder, key, value = column[-1]
        if isinstance(value, SCALARS) and not isinstance(holder, tuple):
            holder[key] = scalars.collapsed([entry[2] for entry in column])
    registered = set(map(id, (*module.parameters(), *module.buffers())))
    stacks: dict[int, Tensor] = {}
    free = set(map(id, old.values()))
    for name, last in outcomes[-1].tensors.items():
        rows = [outcome.tensors[name] for outcome in outcomes]
        is_new_attribute = name not in old and id(last) not in registered
        if id(last) in stacks or (is_new_attribute and len(rows) > 1 and rows[0] is last):
            continue
        stack = old.get(name)
        # Reused if possible, since optimizers hold it.
        if stack is not None and id(stack) in free and _can_hold(stack, last):
            free.remove(id(stack))
            _write(stack, rows)
        else:
            stack = state.stack(rows)
        stacks[id(last)] = stack
        if any(added := list(map(hooks.removable, rows))):
            pairs = zip(hooks.of_members(stack), added)
            each = [hooks.Hooks(a[0] + b[0], a[1] + b[1]) for a, b in pairs]
            hooks.give_members(stack, each, prefix + name, usage)
    state.replace_tensors(module, stacks)


def _can_hold(stack: Tensor, row: Tensor) -> bool:
    same_kind = isinstance(stack, nn.Parameter) == isinstance(row, nn.Parameter)
    fits = stack.shape[1:] == row.shape and stack.is_meta == row.is_meta
    return same_kind and stack.is_leaf and fits


def _write(stack: Tensor, rows: list[Tensor]) -> None:
    last = rows[-1]
    if state.is_shared(stack) or (stack.dtype, stack.device) != (last.dtype, last.device):
        if not (state.is_shared(stack) and state.are_equal([stack[0], *rows])):
            stack.data = state.stack(rows, state.is_shared(stack)).data
    else:
        state.write_rows(stack, dict(enumerate(rows)))
    stack.requires_grad_(last.requires_grad and last.is_leaf)
    if isinstance(stack, nn.Parameter) and not state.is_sharded(stack):
        vars(stack).update(vars(last))
    grads = [row.grad if row.is_leaf else None for row in rows]
    if all(grad is None for grad in grads):
        stack.grad = None
    else:
        if stack.grad is None or stack.grad.dtype != stack.dtype:
            stack.grad = torch.zeros_like(stack)
        given = (torch.zeros_like(last) if grad is None else grad for grad in grads)
        state.write_rows(stack.grad, dict(enumerate(given)))
