"""The back end: the names that `control/convert/` writes into converted code."""

import contextlib
import operator
import types
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchext.control.eager import numbers as eager_numbers
from torchext.control.fused import calls, numbers
from torchext.control.fused import flow as flow_module
from torchext.control.fused.calls import as_key, callee
from torchext.control.fused.flow import Indexed, flow, new, truth
from torchext.control.fused.numbers import Number, kind_of
from torchext.control.fused.program import Unfusable
from torchext.control.fused.recording import Traced
from torchext.core.native import C

_TENSORS = Traced, Tensor, torch.nn.Parameter
_PLAIN = frozenset([*_TENSORS, bool, int, float])
_OF_THE_GRAPH = "grad", "grad_fn", "is_leaf"
_MISSING, _ABSENT = object(), object()


def _refuse(what: str, *_: Any) -> NoReturn:
    raise Unfusable(what)


def _is_python(kind: type, *names: str) -> bool:
    return any(type(C.on_class(kind, name)) is types.FunctionType for name in names)


# ---- Operators


def _binary(name: str, function: Any, a: Any, b: Any) -> Any:
    if type(a) in _PLAIN and type(b) in _PLAIN:
        return function(a, b)
    if type(a) is Number or type(b) is Number:
        if kind_of(a) and kind_of(b):
            return numbers.binary(name, a, b)
        if not (isinstance(a, Tensor) or isinstance(b, Tensor)):
            raise Unfusable("a number that differs meets what is no number")
        return function(*numbers.promoted([a, b]))
    if isinstance(a, Tensor) and isinstance(b, float):
        return function(a, b)  # It may be NumPy's.
    stem = name.rstrip("_")
    for each in (x for x in (a, b) if not isinstance(x, Tensor)):
        if _is_python(type(each), f"__{stem}__", f"__r{stem}__", "__eq__") or _is_array(each):
            raise Unfusable(f"it has an operator on an object of type {type(each).__name__}")
    if type(a) is list and function is not getattr(operator, name):
        return function(_own(a), calls.iterable(b) if name == "add" else b)
    result = getattr(operator, name)(a, b) if not isinstance(a, Tensor) else function(a, b)
    if function is not getattr(operator, name) and _is_mutable(a):
        raise Unfusable(f"it changes a {type(a).__name__} in place")
    return new(result) if type(result) is list else result


def _is_array(value: Any) -> bool:
    return type(value) in (Indexed, calls.Once) or hasattr(type(value), "__array__")


def _is_mutable(value: Any) -> bool:
    return not isinstance(value, Tensor | int | float | str | tuple)


def _unary(name: str, value: Any) -> Any:
    if type(value) is Number:
        return numbers.unary(name, value)
    if not (isinstance(value, Tensor) or kind_of(value)):
        raise Unfusable(f"it has an operator on an object of type {type(value).__name__}")
    return getattr(operator, name)(value)


def _not(value: Any) -> Any:
    return (
        numbers.computed(bool, "!{0}", value)
        if type(value := truth(value)) is Number
        else not value
    )


def _is(a: Any, b: Any) -> bool:
    def is_joined(x: Any) -> bool:
        return type(x) is Number or (type(x) is Traced and flow().buffers[x.place.buffer].is_joined)

    may_be_one = isinstance(a, Tensor) == isinstance(b, Tensor) and a is not None and b is not None
    if a is not b and may_be_one and (is_joined(a) or is_joined(b) or type(a) in (list, dict)):
        raise Unfusable("it asks whether two values are one, after a join")
    return a is b


def _in(item: Any, items: Any) -> Any:
    if type(items) in (dict, set) and type(item) is not Number:
        return as_key(item) in items
    if isinstance(item, Tensor | Number) or isinstance(items, Tensor):
        tests = [calls.BACK_END.eq(item, each) for each in calls.iterable(items)]
        return callee(any)(tests)
    if _is_python(type(items), "__contains__"):
        return truth(callee(type(items).__contains__)(items, item))
    return item in (items if type(items) in (str, range) else calls.iterable(items))


# ---- Attributes and subscripts


def _attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if (kind is Traced and name[0] == "_") or (name in _OF_THE_GRAPH and isinstance(owner, Tensor)):
        raise Unfusable(f"it reads a tensor's `{name}`")
    if kind is Traced:
        return getattr(owner, name)
    if kind is types.ModuleType or isinstance(owner, Tensor):
        return flow().met(getattr(owner, name), name)
    if kind in (Number, Indexed, calls.Once) or _is_python(kind, "__getattribute__"):
        raise Unfusable(f"it reads `{name}` of an object that the recording cannot follow")
    home = owner.__self_class__ if kind is super else owner if isinstance(owner, type) else kind
    found = C.on_class(home, name)
    if type(found) is property and home is kind:
        return callee(found.fget)(owner)
    is_stored = name in getattr(owner, "__dict__", ())
    is_module = (
        isinstance(owner, torch.nn.Module) and kind.__getattr__ is torch.nn.Module.__getattr__
    )
    is_computed = type(found) is property or _is_python(type(found), "__get__")
    if not is_stored and found is None and not is_module and _is_python(kind, "__getattr__"):
        return callee(kind.__getattr__)(owner, name)
    if is_computed and not is_stored and not isinstance(found, calls.Transformed):
        raise Unfusable(f"`{name}` is computed by a descriptor, which may keep it")
    return flow().met(getattr(owner, name), name)


def _getattr(owner: Any, name: str, default: Any = _MISSING) -> Any:
    try:
        return _attribute(owner, name)
    except AttributeError:
        if default is _MISSING:
            raise
        return default


def _own(value: Any) -> Any:
    if not flow().owns(value):
        what = type(value).__name__
        raise Unfusable(f"it changes a {what} that is older than its loop or branch")
    return value


class _Attributes:
    def __init__(self, owner: Any, _: bool = False) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return _attribute(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        kind = type(_own(self._owner))
        if _is_python(kind, "__setattr__") or type(C.on_class(kind, name)) is property:
            raise Unfusable(f"`{name}` is set by code of its own")
        setattr(self._owner, name, value)


def _resolved(tensor: Tensor, key: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """Applies the integers that differ, as torch would first, and leaves the rest of the key."""

    def index_of(item: Any) -> Any:
        is_integer = isinstance(item, Tensor) and not item.dim() and item.dtype is torch.int64
        return numbers.read(item) if is_integer else item

    def width(item: Any) -> int:
        if isinstance(item, Tensor) and item.dtype is torch.bool:
            return item.dim()
        return 0 if item is None or item is ... or type(item) is bool else 1

    items = [*map(index_of, key if type(key) is tuple else (key,))]
    if Number not in map(type, items):
        return tensor, tuple(items) if type(key) is tuple else items[0]
    if (spare := tensor.dim() - sum(map(width, items))) < 0 or list in map(type, items):
        raise Unfusable("a tensor has too many indices, or a list beside one that differs")
    dim = 0
    for item in items:
        tensor = calls.select(tensor, dim, item) if type(item) is Number else tensor
        dim += 0 if type(item) is Number else spare if item is ... else width(item)
    return tensor, tuple(item for item in items if type(item) is not Number)


def _item(owner: Any, key: Any) -> Any:
    if isinstance(owner, Tensor):
        owner, key = _resolved(owner, key)
        return owner if type(key) is tuple and not key else owner[key]
    if _is_python(type(owner), "__getitem__"):
        return callee(type(owner).__getitem__)(owner, key)
    if not isinstance(owner, list | tuple | dict | str | range) or hasattr(
        type(owner), "__missing__"
    ):
        raise Unfusable(f"it subscripts an object of type {type(owner).__name__}")
    return new(owner[key]) if type(key) is slice else owner[as_key(key)]


class _Items:
    def __init__(self, owner: Any, _: bool = False) -> None:
        self._owner = owner

    def __getitem__(self, key: Any) -> Any:
        return _item(self._owner, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(owner := self._owner, Tensor):
            owner, key = _resolved(owner, key)
            is_number = type(value) is Number
            owner[key] = numbers.as_tensor(value, owner.dtype, owner.device) if is_number else value
        elif type(owner) in (list, dict):
            _own(owner)[as_key(key)] = value
        else:
            raise Unfusable(f"it writes into an object of type {type(owner).__name__}")


# ---- Statements


def _new_cells(state: Any) -> None:
    for cell in state.__closure__:
        new(cell)


def _will_assign(state: Any, name: str, value: Any = None) -> Any:
    if not (state.__closure__ and flow().owns(state.__closure__[0])):
        raise Unfusable(f"it assigns to `{name}`, which is older than its loop or branch")
    return value


def _format_field(value: Any, conversion: int, spec: str) -> str:
    if type(value) in (bool, int, float, str):
        return format(
            {-1: value, 114: repr(value), 115: str(value), 97: ascii(value)}[conversion], spec
        )
    return calls.blank()


def _context_manager(manager: Any) -> Any:
    if type(manager) not in (
        torch.no_grad,
        torch.enable_grad,
        torch.set_grad_enabled,
        contextlib.nullcontext,
    ):
        raise Unfusable(f"it enters a {type(manager).__name__}")
    return manager


def _as_exception(error: Any) -> Any:
    flow().is_raising = True
    return error


def _open_side() -> None:
    flow().has_handlers = True


def _names() -> dict[str, Any]:
    names: dict[str, Any] = {}
    for name in eager_numbers.BINARY:
        function = eager_numbers.OPERATORS[name]
        names[function.__name__] = partial(_binary, function.__name__, function)
        if name in eager_numbers.ARITHMETIC:
            names[f"i{name}"] = partial(_binary, function.__name__, getattr(operator, f"i{name}"))
    names |= {name: partial(_unary, name) for name in ("neg", "pos", "invert")}
    patterns = "match_sequence", "match_mapping", "match_class"
    names |= dict.fromkeys(patterns, partial(_refuse, "it matches a pattern"))
    return names | {
        **{"if_stmt": flow_module.if_stmt, "Loop": flow_module.Loop, "DEAD": flow_module.DEAD},
        **{"callee": callee, "iterable": calls.iterable, "new": new, "slice": slice},
        **{"to_bool": truth, "not_": _not, "is_": _is, "in_": _in, "as_key": as_key},
        **{"attribute": _attribute, "item": _item, "Attributes": _Attributes, "Items": _Items},
        **{"new_cells": _new_cells, "will_assign": _will_assign, "open_side": _open_side},
        **{"format_field": _format_field, "context_manager": _context_manager},
        **dict.fromkeys(("if_bound", "of_first"), lambda value: value),
        "as_exception": _as_exception,
        "is_not": lambda a, b: not _is(a, b),
        "not_in": lambda item, items: _not(_in(item, items)),
        "loop_range": lambda function, *bounds: callee(function)(*bounds),
        "started": lambda items: tuple(calls.iterable(items)),
        "mapping": lambda items: items if type(items) is dict else _refuse("it unpacks a mapping"),
        "append": lambda items, item: _own(items).append(item),
        "put": lambda items, key, value: _Items(items).__setitem__(key, value),
        "set_of": lambda items: {*map(as_key, items)},
        "join_strings": lambda *parts: "".join(parts),
        "resumed": lambda _, sent: sent,
        "note_caught": partial(_refuse, "it catches an exception"),
        "unconverted": _refuse,
    }


vars(calls.BACK_END).update(_names())
calls.OVERLOADS[getattr] = _getattr
calls.OVERLOADS[hasattr] = lambda owner, name: _getattr(owner, name, _ABSENT) is not _ABSENT
