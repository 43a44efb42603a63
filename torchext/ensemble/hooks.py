"""Hooks on the members' parameters. Each member's own run on its row of the gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from torchext import _torch
from torchext.ensemble.usage import Usage

_tables = attrgetter(*_torch.GRADIENT_HOOKS)


class Hooks(NamedTuple):
    before_accumulation: list[Callable[..., Any]]
    after_accumulation: list[Callable[..., Any]]

    def __bool__(self) -> bool:
        return any(self)


def of(tensor: Tensor) -> Hooks:
    return Hooks(*(list((table or {}).values()) for table in _tables(tensor)))


def removable(tensor: Tensor) -> Hooks:
    """The tensor's hooks, in a form that their handles can still remove."""

    def run_all(table: dict[int, Any], value: Tensor) -> Tensor:
        for hook in list(table.values()):
            value = value if (result := hook(value)) is None else result
        return value

    lists: Any = ([partial(run_all, table)] if table else [] for table in _tables(tensor))
    return Hooks(*lists)


def of_members(stacked: Tensor) -> list[Hooks]:
    rows = _find(stacked)
    return list(rows.each) if rows else [Hooks([], [])] * len(stacked)


def give(tensor: Tensor, hooks: Hooks) -> None:
    if hooks:
        was = tensor.requires_grad
        # A frozen parameter keeps its hooks, but takes no new ones.
        tensor.requires_grad_()
        for hook in hooks.before_accumulation:
            tensor.register_hook(hook)
        for hook in hooks.after_accumulation:
            tensor.register_post_accumulate_grad_hook(hook)
        tensor.requires_grad_(was)


def give_members(stacked: Tensor, each: Sequence[Hooks], name: str, usage: Usage) -> None:
    """Replaces each member's hooks on the stacked parameter."""
    if rows := _find(stacked):
        rows.each = each
    elif any(each):
        rows = _OnRows(each, name, usage)
        give(stacked, Hooks([rows], [rows.after_accumulation]))


def move(old: Tensor, new: Tensor, indices: Sequence[int]) -> None:
    """Moves the hook tables themselves, which handles refer to, to the selected members' stack."""
    if rows := _find(old):
        rows.each = [rows.each[i] for i in indices]
    for name in _torch.GRADIENT_HOOKS:
        if table := getattr(old, name):
            setattr(new, name, table)
            setattr(old, name, type(table)())


class _OnRows:
    """The hook on a stacked parameter that runs each member's hooks on its row."""

    def __init__(self, each: Sequence[Hooks], name: str, usage: Usage) -> None:
        self.each, self._name, self._usage = each, name, usage
        unserializable_hook(self)

    def _members(self, kind: int, grad: Tensor) -> list[int]:
        hooked = [i for i, hooks in enumerate(self.each) if hooks[kind]]
        unused = self._usage.without_gradient(self._name, grad) if hooked else ()
        return [i for i in hooked if i not in unused]

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or not (members := self._members(0, grad)):
            return None
        rows = [grad[i] for i in range(len(grad))]
        for i in members:
            for hook in self.each[i].before_accumulation:
                result = hook(rows[i])
                rows[i] = rows[i] if result is None else result
        return torch.stack(rows)

    def after_accumulation(self, stacked: Tensor) -> None:
        if (grad := stacked.grad) is None:
            return
        dropped = 0
        for i in self._members(1, grad):
            row = nn.Parameter(stacked.detach()[i])
            row.grad = given = grad[i]
            for hook in self.each[i].after_accumulation:
                hook(row)
            if row.grad is None:
                given.zero_()
                dropped += 1
                self._usage.drop_gradient(self._name, i, len(grad))
            elif row.grad is not given:
                given.copy_(row.grad)
            if not row.is_set_to(stacked.detach()[i]):
                stacked.detach()[i] = row.detach()
        if dropped == len(grad):
            stacked.grad = None


def _find(stacked: Tensor) -> _OnRows | None:
    return next((x for x in of(stacked).before_accumulation if type(x) is _OnRows), None)
