"""Attributes, subscripts and outer variables in converted code.

Each may call the user's Python, which must be converted too, or change an object, which must be
recorded first. See Note [Rejoining].
"""

import collections
import operator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from torchext._torch.modules import BUFFERS
from torchext.control.eager import calls, logs, numbers, per_example
from torchext.control.eager.branches import specialize
from torchext.control.eager.calls import callee, special_method
from torchext.control.eager.merging import GRAPH_ATTRIBUTES
from torchext.control.eager.per_example import PerExampleChoice, PerExampleScalar, PerExampleValue
from torchext.control.eager.run import abandon_if_in_branch, new, thread
from torchext.control.eager.trust import is_users_python
from torchext.core.containers import UNBOUND

# Reading an attribute of these types runs no user code.
_PLAIN = {*per_example.TENSORS, *per_example.SCALARS, tuple, torch.Size, ModuleType, FunctionType}

# The attributes that a merged tensor answers as its sources would.
_SAFE_ON_MERGED = frozenset(dir(Tensor)) - GRAPH_ATTRIBUTES - {"requires_grad", "__class__"}

# ---- Attributes


def _on_class(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)


def _runs_python(kind: type, name: str) -> bool:
    found, missing = _on_class(kind, name), _on_class(kind, "__getattr__")
    getter = found.fget if type(found) is property else getattr(type(found), "__get__", None)
    missing = None if missing is nn.Module.__getattr__ else missing
    return any(map(is_users_python, (getter, kind.__getattribute__, missing)))


def attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind in per_example.TENSORS and name not in _SAFE_ON_MERGED and (run := thread.run):
        run.check_attribute(owner, name)
    if kind in _PLAIN or (run := thread.run) is None:
        return getattr(owner, name)
    if kind is PerExampleChoice or kind is PerExampleScalar:
        return specialize(attribute, owner, name)
    bases = owner.__self_class__.__mro__ if kind is super else ()
    if bases and any(type(vars(x).get(name)) is property for x in bases):
        run.abandon_if_in_branch(f"reads the property {name} of a base class")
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
    if is_users_python(kind.__getattribute__):
        abandon_if_in_branch(f"reads an attribute of a {kind.__name__}")
    elif type(found) is property:
        return callee(found.fget)(owner)
    elif is_users_python(getter := getattr(type(found), "__get__", None)) and (
        hasattr(found, "__set__") or name not in getattr(owner, "__dict__", ())
    ):
        return callee(getter)(found, owner, kind)
    return owner.__getattribute__(name)


class Attributes:
    """`Attributes(x)["name"]` replaces `x.name` where that is assigned or deleted."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return attribute(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        owner = self._owner
        kind = type(owner)
        if kind is PerExampleChoice:
            return specialize(lambda x: Attributes(x).__setitem__(name, value), owner)
        found = _on_class(kind, name)
        if kind.__setattr__ is not nn.Module.__setattr__ and is_users_python(kind.__setattr__):
            return callee(kind.__setattr__)(owner, name, value)
        if type(found) is property and is_users_python(found.fset):
            return callee(found.fset)(owner, value)
        if is_users_python(setter := getattr(type(found), "__set__", None)):
            return callee(setter)(found, owner, value)
        calls.will_set_attribute(owner)
        if isinstance(owner, Tensor) and (run := thread.run):
            if name == "grad":
                run.partly_reached.pop(id(owner), None)
            run.check_attribute(owner, name)
        is_buffer = isinstance(owner, nn.Module) and name in vars(owner).get(BUFFERS, ())
        if is_buffer or isinstance(owner, Tensor):
            value = per_example.concretize(value)
        return setattr(owner, name, value)

    def __delitem__(self, name: str) -> None:
        owner = per_example.resolve_choice(self._owner)
        calls.will_set_attribute(owner)
        delattr(owner, name)


def get_attribute(owner: Any, name: str, *default: Any) -> Any:
    if type(owner) is PerExampleChoice or type(name) is PerExampleScalar:
        return specialize(lambda x, y: get_attribute(x, y, *default), owner, name)
    try:
        return attribute(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


def has_attribute(owner: Any, name: str) -> Any:
    return specialize(lambda x: get_attribute(x, name, UNBOUND) is not UNBOUND, owner)


# ---- Subscripts


def _as_index(key: Any, in_tuple: bool = False) -> Any:
    """`key` as a tensor's index, with a tensor in place of each per-example integer."""
    if type(key) is PerExampleScalar:
        return key.tensor if key.kind is int else key
    if type(key) is slice:
        return slice(*_as_index((key.start, key.stop, key.step)))
    if type(key) is tuple and not in_tuple:
        return tuple(_as_index(item, True) for item in key)
    # torch would take a list of tensors for a tuple of indices.
    differs = type(key) in (list, tuple) and PerExampleScalar in map(type, key)
    if differs and all(map(per_example.is_integer, key)):
        return numbers.call(torch.tensor, (key,), {"device": "cpu"})
    return key


def item(owner: Any, key: Any) -> Any:
    kind, run = type(owner), thread.run
    if run is None or (type(key) is int and (kind is tuple or kind is Tensor)):
        return owner[key]
    if kind is PerExampleChoice or kind is PerExampleScalar:
        return specialize(lambda x: item(x, key), owner)
    if (method := special_method(owner, "__getitem__") or _missing(owner, key)) is not None:
        return method(key)
    if isinstance(owner, Tensor):
        logs.check_unread(run, key)
        if not run.has_per_example:
            return owner[key]
        return specialize(operator.getitem, owner, _as_index(key), deep=True)
    logs.check_item_is_own(run, owner, key)
    if isinstance(owner, dict):
        run.check_keys(key)
    if isinstance(owner, list | tuple):
        key = calls.as_integer(key)
        if type(key) is PerExampleScalar and all(isinstance(x, per_example.SCALARS) for x in owner):
            return per_example.apply(owner.__getitem__, key)
    if per_example.occurs_in(key):
        return specialize(partial(item, owner), key, deep=True)
    return new(owner[key]) if kind is list and type(key) is slice else owner[key]


def _missing(owner: Any, key: Any) -> Any:
    """The converted `__missing__` of a dict that lacks `key`, or None. It may add the key."""
    if not isinstance(owner, dict) or isinstance(key, PerExampleValue) or key in owner:
        return None
    if isinstance(owner, collections.defaultdict) and owner.default_factory:
        return lambda key: callee(owner.setdefault)(key, callee(owner.default_factory)())
    return special_method(owner, "__missing__")


class Items:
    """`Items(x)[key]` replaces `x[key]` where that is assigned or deleted."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, key: Any) -> Any:
        return item(self._owner, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        owner = self._owner
        if isinstance(owner, Tensor) and not special_method(owner, "__setitem__"):
            if type(value) is PerExampleScalar and value.kind and owner.is_floating_point():
                value = numbers.as_tensor(value, owner.dtype, owner.device)
            return specialize(operator.setitem, owner, _as_index(key), value, deep=True)
        return self._change("__setitem__", key, value)

    def __delitem__(self, key: Any) -> None:
        self._change("__delitem__", key)

    def _change(self, name: str, key: Any, *value: Any) -> None:
        owner = self._owner
        if type(owner) is PerExampleChoice:
            return specialize(lambda x: getattr(Items(x), name)(key, *value), owner)
        if (method := special_method(owner, name)) is not None:
            return method(key, *value)
        key = calls.as_integer(key) if isinstance(owner, list) else key
        if per_example.occurs_in(key):
            return specialize(lambda k: self._change(name, k, *value), key, deep=True)
        if not hasattr(type(owner), name):
            return operator.setitem(owner, key, None)  # Raises Python's own error.
        return callee(getattr(owner, name))(key, *value)


class Nonlocal:
    """`Nonlocal(lambda: x)["x"]` replaces a nonlocal `x` where that is assigned or deleted."""

    def __init__(self, variable: Any) -> None:
        self._cell = variable.__closure__[0]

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


def globals_of(variable: Any) -> Items:
    return Items(variable.__globals__)


def new_cells(variables: Any) -> None:
    for cell in variables.__closure__:
        new(cell)
