"""Attributes, subscripts, operators and `with`, as converted code has them. See Note [Rejoining].

Each of these may call the user's Python, which must be converted too, or change a container, which
must be noted first.
"""

import collections
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from torchext.transforms.rejoining import calls, logs, numbers, varying
from torchext.transforms.rejoining.branches import Thunk, choose, negated, with_values
from torchext.transforms.rejoining.calls import CONTAINERS, callee, is_trusted, special_method
from torchext.transforms.rejoining.merging import TENSORS
from torchext.transforms.rejoining.numbers import COMPARISONS, OPERATORS
from torchext.transforms.rejoining.run import doubt, new, thread
from torchext.transforms.rejoining.varying import SCALARS, Differing, Either, Varying

# Python's own handling of these calls none of the user's code.
_PLAIN = frozenset((*TENSORS, *SCALARS, tuple, torch.Size, ModuleType, FunctionType))
_OPERANDS = frozenset((*TENSORS, int, float, bool, Varying))

# ---- Attributes


def _in_python(function: Any) -> bool:
    return type(function) is FunctionType and not is_trusted(function)


def _on_class(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)


def _runs_python(kind: type, name: str) -> bool:
    found = _on_class(kind, name)
    missing = _on_class(kind, "__getattr__")
    return (
        _in_python(found.fget if type(found) is property else getattr(type(found), "__get__", None))
        or _in_python(kind.__getattribute__)
        or (_in_python(missing) and missing is not nn.Module.__getattr__)
    )


def attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind in _PLAIN or (run := thread.run) is None:
        return getattr(owner, name)
    if kind is Either or kind is Varying:
        return with_values(attribute, owner, name)
    if (runs_python := run.lookups.get((kind, name))) is None:
        runs_python = run.lookups[kind, name] = _runs_python(kind, name)
    if not runs_python:
        return getattr(owner, name)
    try:
        return _look_up(owner, name)
    except AttributeError:
        if (missing := _on_class(kind, "__getattr__")) is None:
            raise
    return callee(missing)(owner, name)


def _look_up(owner: Any, name: str) -> Any:
    kind = type(owner)
    found = _on_class(kind, name)
    if _in_python(kind.__getattribute__):
        doubt(f"reads an attribute of a {kind.__name__}")
    elif type(found) is property:
        return callee(found.fget)(owner)
    elif _in_python(getter := getattr(type(found), "__get__", None)) and (
        hasattr(found, "__set__") or name not in getattr(owner, "__dict__", ())
    ):
        return callee(getter)(found, owner, kind)
    return kind.__getattribute__(owner, name)


class Attributes:
    """`Attributes(x)["name"]` stands for `x.name` where that is assigned or deleted."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return attribute(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        owner = self._owner
        kind = type(owner)
        if kind is Either:
            return with_values(lambda x: Attributes(x).__setitem__(name, value), owner)
        found = _on_class(kind, name)
        if kind.__setattr__ is not nn.Module.__setattr__ and _in_python(kind.__setattr__):
            return callee(kind.__setattr__)(owner, name, value)
        if type(found) is property and _in_python(found.fset):
            return callee(found.fset)(owner, value)
        if _in_python(setter := getattr(type(found), "__set__", None)):
            return callee(setter)(found, owner, value)
        calls.will_set_attribute(owner)
        if isinstance(owner, Tensor) or (
            isinstance(owner, nn.Module) and name in vars(owner).get("_buffers", ())
        ):
            value = varying.only(value)
        return setattr(owner, name, value)

    def __delitem__(self, name: str) -> None:
        owner = varying.only(self._owner) if type(self._owner) is Either else self._owner
        calls.will_set_attribute(owner)
        delattr(owner, name)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    if type(owner) is Either or type(name) is Varying:
        return with_values(lambda x, y: _getattr(x, y, *default), owner, name)
    try:
        return attribute(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


_MISSING = object()
calls.add_special(getattr, _getattr)
calls.add_special(
    hasattr,
    lambda owner, name: with_values(lambda x: _getattr(x, name, _MISSING) is not _MISSING, owner),
)
calls.add_special(setattr, lambda owner, name, value: Attributes(owner).__setitem__(name, value))

# ---- Subscripts


def _as_index(key: Any) -> Any:
    """For a tensor, whose subscripts take an integer that differs as a tensor."""
    return varying.substituted(
        key, lambda x: x.tensor if type(x) is Varying and x.kind is int else x
    )


def item(owner: Any, key: Any) -> Any:
    kind, run = type(owner), thread.run
    if run is None or (type(key) is int and (kind is tuple or kind is Tensor)):
        return owner[key]
    if kind is Either or kind is Varying:
        return with_values(lambda x: item(x, key), owner)
    if (method := special_method(owner, "__getitem__") or _missing(owner, key)) is not None:
        return method(key)
    if isinstance(owner, Tensor):
        return (
            with_values(operator.getitem, owner, _as_index(key), deep=True)
            if run.has_varying
            else owner[key]
        )
    logs.check_unread(run, owner, key)
    if isinstance(owner, list | tuple):
        key = (
            calls.number_in(key) if isinstance(key, Tensor) and not key.is_floating_point() else key
        )
        if type(key) is Varying and all(isinstance(x, SCALARS) for x in owner):
            return varying.each(owner.__getitem__, key)
    if next(varying.differing_in(key), None) is not None:
        return with_values(partial(item, owner), key, deep=True)
    return new(owner[key]) if kind is list and type(key) is slice else owner[key]


def _missing(owner: Any, key: Any) -> Any:
    """What a dict calls for a key that it lacks, which may add the key."""
    if not isinstance(owner, dict) or isinstance(key, Differing) or key in owner:
        return None
    if isinstance(owner, collections.defaultdict) and owner.default_factory:
        return lambda key: callee(owner.setdefault)(key, callee(owner.default_factory)())
    return special_method(owner, "__missing__")


class Items:
    """`Items(x)[key]` stands for `x[key]` where that is assigned or deleted."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, key: Any) -> Any:
        return item(self._owner, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        owner = self._owner
        if isinstance(owner, Tensor) and not special_method(owner, "__setitem__"):
            if type(value) is Varying and value.kind and owner.is_floating_point():
                value = numbers.as_tensor(value, owner.dtype, owner.device)
            return with_values(operator.setitem, owner, _as_index(key), value, deep=True)
        return self._change("__setitem__", key, value)

    def __delitem__(self, key: Any) -> None:
        self._change("__delitem__", key)

    def _change(self, name: str, key: Any, *value: Any) -> None:
        owner = self._owner
        if type(owner) is Either:
            return with_values(lambda x: getattr(Items(x), name)(key, *value), owner)
        if (method := special_method(owner, name)) is not None:
            return method(key, *value)
        if isinstance(owner, list) and isinstance(key, Tensor) and not key.is_floating_point():
            key = calls.number_in(key)
        if next(varying.differing_in(key), None) is not None:
            return with_values(lambda k: self._change(name, k, *value), key, deep=True)
        if not hasattr(type(owner), name):
            return operator.setitem(owner, key, None)  # Python's own error.
        return callee(getattr(owner, name))(key, *value)


class _Cell:
    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def __getitem__(self, name: str) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, name: str, value: Any) -> None:
        self._will_change()
        self._cell.cell_contents = value

    def __delitem__(self, name: str) -> None:
        self._will_change()
        del self._cell.cell_contents

    def _will_change(self) -> None:
        if run := thread.run:
            run.will_change(self._cell, self._cell)


def cell_of(variable: Any) -> _Cell:
    """For a nonlocal variable that is assigned. `variable` is a lambda that mentions only it."""
    return _Cell(variable.__closure__[0])


def globals_of(variable: Any) -> Items:
    return Items(variable.__globals__)


def new_cells(variables: Any) -> None:
    for cell in variables.__closure__:
        new(cell)


# ---- Operators


def _identical(a: Any, b: Any) -> Any:
    if type(a) is Varying and a.kind and b is None:
        return False
    if isinstance(a, Differing) or isinstance(b, Differing):
        return with_values(_identical, a, b)
    if a is not b and type(a) is type(b) and (run := thread.run):
        for merged in (run.copies if isinstance(a, Tensor) else run.frozen,):
            if id(a) in merged or id(b) in merged:
                run.regroup(
                    "`is` asks about a value that was merged", "Keep a flag that says which it is"
                )
    return a is b


def _contains(element: Any, container: Any) -> Any:
    if (method := special_method(container, "__contains__")) is not None:
        return calls.flag(method(element))
    if isinstance(container, Differing):
        return with_values(partial(_contains, element), container)
    container = calls.iterable(container)
    if (
        type(element) is Varying
        and isinstance(container, tuple | list | set | frozenset | dict | range | str)
        and all(isinstance(x, SCALARS) for x in container)
    ):
        return varying.each(container.__contains__, element)
    return with_values(operator.contains, container, element)


_OTHERS: dict[str, Callable[[Any, Any], Any]] = {
    "is": _identical,
    "is not": lambda a, b: negated(_identical(a, b)),
    "in": _contains,
    "not in": lambda a, b: negated(_contains(a, b)),
}


def binary(name: str, a: Any, b: Any) -> Any:
    if (function := OPERATORS.get(name)) is None:
        return _OTHERS[name](a, b)
    if type(a) in _OPERANDS and type(b) in _OPERANDS:
        # A tensor would send it there too, by way of an exception.
        return numbers.operate(function, a, b) if type(b) is Varying else function(a, b)
    if type(a) is Either or type(b) is Either:
        either = a if type(a) is Either else b
        return with_values(
            lambda x: binary(name, *(x if y is either else y for y in (a, b))), either
        )
    own = special_method(a, f"__{name}__")
    reflected = special_method(b, f"__{COMPARISONS.get(name) or 'r' + name}__")
    if own and not (reflected and type(b) is not type(a) and isinstance(b, type(a))):
        result = own(b)
        result = reflected(a) if result is NotImplemented and reflected else result
    elif reflected and isinstance(a, (*SCALARS, Varying)):
        result = reflected(a)
    else:
        result = NotImplemented
        if own or reflected:
            doubt(f"applies an operator to a {type(b).__name__}")
    if result is not NotImplemented:
        return result
    if run := thread.run:
        logs.check_unread(run, (a, b))
    if isinstance(a, str) and name == "mod":
        return callee(a.__mod__)(b)
    result = function(a, b)
    return new(result) if type(result) in CONTAINERS else result


def in_place(name: str, a: Any, b: Any) -> Any:
    if type(a) is Either or type(b) is Either:
        either = a if type(a) is Either else b
        return with_values(
            lambda x: in_place(name, *(x if y is either else y for y in (a, b))), either
        )
    if not hasattr(type(a), method := f"__i{name}__"):
        return binary(name, a, b)
    if isinstance(a, Tensor) and not special_method(a, method):
        return (
            numbers.call(getattr(operator, method), (a, b), {})
            if type(b) is Varying
            else getattr(operator, method)(a, b)
        )
    result = callee(getattr(a, method))(calls.iterable(b) if isinstance(a, CONTAINERS) else b)
    return binary(name, a, b) if result is NotImplemented else result


def unary(name: str, a: Any) -> Any:
    if type(a) is Either:
        return with_values(partial(unary, name), a)
    method = None if type(a) in _OPERANDS else special_method(a, f"__{name}__")
    return method() if method else OPERATORS[name](a)


def chain(names: tuple[str, ...], left: Any, *rest: Thunk) -> Any:
    """`left < middle < right`"""
    result = binary(names[0], left, middle := rest[0]())
    if len(rest) == 1:
        return result
    return choose(result, lambda: chain(names[1:], middle, *rest[1:]), lambda: result)


for _name, _function in OPERATORS.items():
    calls.add_special(
        _function, partial(unary if _name in ("neg", "pos", "invert", "abs") else binary, _name)
    )

# ---- The rest


def formatted(value: Any, conversion: int, spec: Any) -> Any:
    """One field of an f-string."""
    if conversion >= 0:
        value = callee({"s": str, "r": repr, "a": ascii}[chr(conversion)])(value)
    return callee(format)(
        calls.number_in(value) if isinstance(value, Tensor) and not value.dim() else value, spec
    )


def joined(*parts: Any) -> Any:
    return (
        varying.each(lambda *x: "".join(x), *parts)
        if Varying in map(type, parts)
        else "".join(parts)
    )


class _Manager:
    def __init__(self, enter: Thunk, leave: Callable[..., Any]) -> None:
        self._enter, self._leave = enter, leave

    def __enter__(self) -> Any:
        return self._enter()

    def __exit__(self, *exception: Any) -> Any:
        suppressed = self._leave(*exception)
        if exception[0] and suppressed:
            _note_caught(exception[1])
        return suppressed


def manager(value: Any) -> Any:
    value = varying.only(value) if isinstance(value, Differing) else value
    kind = type(value)
    if not hasattr(kind, "__enter__") or kind.__module__.startswith("torch._C"):
        return value
    return _Manager(
        *(callee(getattr(kind, name).__get__(value)) for name in ("__enter__", "__exit__"))
    )


def caught() -> None:
    """At the start of an `except` block."""
    _note_caught(sys.exception())


def _note_caught(error: BaseException | None) -> None:
    # Unconverted code may have been given a value that differs, and refused it for its type.
    if (run := thread.run) and run.has_varying and isinstance(error, TypeError):
        run.level.note_error()
