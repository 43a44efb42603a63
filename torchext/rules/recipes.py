"""Looks up an operator's Python rules. The C++ asks once for each operator that it meets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchext import _torch
from torchext._torch import OpOverload, library
from torchext.core import errors, operators, trees
from torchext.core.native import C
from torchext.core.transformed import describe
from torchext.rules import registry, variants
from torchext.rules.casting import cast_like_kernel, uncast
from torchext.rules.registry import Function
from torchext.rules.support import EXPLICIT, IMPLICIT, Call, Shared, composite_kernel
from torchext.transforms.batching.user_rules import VmapInfo, move_to_front

# The results and the positions of the shared ones, or None to ask for the loop.
Result = tuple[Any, list[int]] | None


class Recipes(NamedTuple):
    rule: Function | None = None
    default_rule: Function | None = None
    deferring_rule: Function | None = None
    decomposition: Function | None = None
    faulty: Any = C.Faulty.none
    differentiable_form: Function | None = None
    sparse_rule: Function | None = None


def find_recipes(name: str) -> Recipes:
    try:
        op = operators.by_name(name)
    except AttributeError:
        return Recipes()
    replaces, form = registry.differentiable_forms.get(name, ("none", None))
    form = form and cast_like_kernel(op, form)
    recipes = Recipes(faulty=C.Faulty.__members__[replaces], differentiable_form=form)
    if name in registry.user_rules:
        rule = _user_rule(op, lambda: registry.user_rules[name])
        return recipes._replace(rule=uncast(rule) if op.namespace == "aten" else rule)
    if name in registry.deferring_rules:
        recipes = recipes._replace(deferring_rule=_builtin_rule(op, registry.deferring_rules[name]))
    if name in registry.sparse_rules:
        recipes = recipes._replace(sparse_rule=_builtin_rule(op, registry.sparse_rules[name]))
    if name in registry.rules:
        recipes = recipes._replace(rule=_builtin_rule(op, registry.rules[name]))
    if name in registry.decompositions:
        return recipes._replace(decomposition=registry.decompositions[name])
    if op.namespace == "aten":
        return recipes._replace(decomposition=variants.derive(op))
    if op.namespace == "prims" and op.has_kernel_for_dispatch_key(EXPLICIT):
        return recipes._replace(decomposition=composite_kernel(op, EXPLICIT))
    if op.has_kernel_for_dispatch_key(IMPLICIT):
        return recipes
    return recipes._replace(default_rule=_user_rule(op, lambda: library.batching_rule(op)))


def _builtin_rule(op: OpOverload, rule: Function) -> Function:
    single = len(_torch.schema_of(op).returns) == 1

    def run(size: int, randomness: Any, dims: tuple[Any, ...], args: tuple[Any, ...]) -> Result:
        answer = rule(Call(op, size, dims, args), *args)
        if answer is NotImplemented:
            return None
        results = [answer] if single else answer or []
        values = [x.value if isinstance(x, Shared) else x for x in results]
        shared = [i for i, x in enumerate(results) if isinstance(x, Shared)]
        return values[0] if single else values, shared

    return cast_like_kernel(op, run)


def _user_rule(op: OpOverload, find: Callable[[], Function | None]) -> Function:
    returns, who = _torch.schema_of(op).returns, f"vmap: the batching rule of {op.name()}"
    count = len(returns)

    def run(size: int, randomness: Any, dims: tuple[Any, ...], values: tuple[Any, ...]) -> Result:
        if (rule := find()) is None:
            return None
        args, kwargs = operators.split_keywords(op, values)
        if 0 in trees.flatten(dims[len(args) :])[0]:
            return None  # The contract has no `in_dims` for keyword-only arguments.
        answer = rule(VmapInfo(size, randomness.name), dims[: len(args)], *args, **kwargs)
        if count == 0:
            return None, []
        leaves, batched, structure = move_to_front(who, answer, size)
        leaves = [
            x.expand(size, *x.shape).clone() if isinstance(x, torch.Tensor) and not has_batch else x
            for x, has_batch in zip(leaves, batched)
        ]
        results = trees.unflatten(structure, leaves)
        if count > 1 and (not isinstance(results, tuple | list) or len(results) != count):
            raise errors.ValueError(f"{who} must return {count} outputs")
        for result, declared in zip([results] if count == 1 else results, returns):
            if str(declared.type) == "Tensor" and not isinstance(result, torch.Tensor):
                got = describe(result)
                raise errors.TypeError(f"{who} must return a tensor, but its output is {got}")
        return results, []

    return run
