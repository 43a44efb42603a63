"""The tables of rules written in Python: the user's, through `register_vmap`, and our own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchext import _torch
from torchext.core import errors, operators
from torchext.core.native import C

Function = Callable[..., Any]

# By the dispatcher's name for an overload, such as "aten::add.Tensor".
user_rules: dict[str, Function] = {}
rules: dict[str, Function] = {}
deferring_rules: dict[str, Function] = {}
sparse_rules: dict[str, Function] = {}
decompositions: dict[str, Function] = {}
differentiable_forms: dict[str, tuple[str, Function]] = {}


def register_vmap(op: Any, rule: Function | None = None, /) -> Any:
    """Gives `op` a batching rule. Without `rule`, returns a decorator that does.

    The contract is that of `torch.library.register_vmap`. `rule(info, in_dims, *args, **kwargs)`
    gets the operator's arguments with their batch dimensions, which `in_dims` gives (None for an
    argument that has none), and returns `(outputs, out_dims)`. `info` has `batch_size` and
    `randomness`. The rule replaces any that the operator had.
    """
    overloads = operators.overloads_of("register_vmap", op)
    # A name with no overload means the default one, as it does to torch.library.
    chosen = [each for each in overloads if _torch.overload_name_of(each) == "default"] or overloads
    if len(chosen) != 1:
        names = ", ".join(each.name() for each in overloads)
        raise errors.ValueError(f"register_vmap: op has several overloads. Name one of: {names}")

    def register(rule: Function) -> Function:
        if not callable(rule):
            raise errors.TypeError(f"register_vmap: rule must be callable, not {rule!r}")
        user_rules[chosen[0].name()] = rule
        C.forget_operator(chosen[0].name())
        return rule

    return register if rule is None else register(rule)


def _into(table: dict[str, Any], names: str, takes_op: bool, replaces: str = "") -> Function:
    def register(function: Function) -> Function:
        for name in (x if "::" in x else f"aten::{x}" for x in names.split()):
            bound = partial(function, operators.by_name(name)) if takes_op else function
            table[name] = (replaces, bound) if replaces else bound
        return function

    return register


def rule(names: str) -> Function:
    """Registers `function(call, *arguments)` for the named aten operators. See `support.Call`."""
    return _into(rules, names, takes_op=False)


def deferring_rule(names: str) -> Function:
    """Like `rule`, for a backward pass that may defer. `NotImplemented` asks for the usual rule."""
    return _into(deferring_rules, names, takes_op=False)


def sparse_rule(names: str) -> Function:
    """Like `rule`, for calls with a sparse argument, which no other rule gets."""
    return _into(sparse_rules, names, takes_op=False)


def decomposition(names: str, takes_op: bool = False) -> Function:
    """Registers `function(*arguments)`, which computes one example from other operators.

    With `takes_op` it is `function(op, *arguments)`, so that one function can serve several.
    """
    return _into(decompositions, names, takes_op)


def differentiable_form(names: str, replaces: str, takes_op: bool = False) -> Function:
    """Registers `function(*arguments)` for use where torch's derivatives are missing or wrong.

    `replaces` is `"forward"` if only tangents are at fault, and `"all"` if the backward is too.
    With `"own_tangent"` the function runs only at the level that the arguments' tangents belong to.
    It may return `NotImplemented` for arguments that torch handles well. `takes_op` is as above.
    """
    return _into(differentiable_forms, names, takes_op, replaces)
