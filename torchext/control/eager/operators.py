"""Operators, f-strings, `with` and `except` in converted code. Each may call the user's Python."""

import operator
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import Tensor

from torchext.control.eager import (
    containers,
    foreign,
    iteration,
    numbers,
    per_example,
    py_builtins,
    trust,
)
from torchext.control.eager.branches import (
    Thunk,
    not_,
    specialize,
    specialize_choice,
    specialize_deep,
    to_bool,
)
from torchext.control.eager.merging import partial_dicts
from torchext.control.eager.numbers import COMPARISONS, OPERATORS
from torchext.control.eager.per_example import (
    KINDS,
    SCALARS,
    TENSORS,
    PerExampleChoice,
    PerExampleScalar,
)
from torchext.control.eager.run import Side, active
from torchext.control.eager.trust import is_users_method, on_class, special_method
from torchext.core.native import C

# An operator on these types runs no user code.
_OPERANDS = frozenset((*TENSORS, int, float, bool, PerExampleScalar))
_SCALARS = frozenset(SCALARS)
_SEQUENCES = (str, bytes, bytearray, tuple, list, deque)
_HASHED = (dict, set, frozenset, str, OrderedDict, MappingProxyType)
_NAMES = {function: name for name, function in OPERATORS.items()}
_SYMBOLS = dict(zip(numbers.BINARY, "+ - * / // % ** @ << >> & | ^ == != < <= > >=".split()))  # noqa: SIM905


def is_(a: Any, b: Any, /) -> Any:
    if type(a) in KINDS or type(b) in KINDS:
        is_bound = type(a) is PerExampleChoice and not a.is_partial
        if is_bound and type(b) in SCALARS and PerExampleScalar not in map(type, a.options):
            return per_example.selected(a.which, [x is b for x in a.options])
        if type(a) is PerExampleScalar and type(b) not in KINDS:
            return False if a.kind and a.kind is not type(b) else per_example.apply(is_, a, b)
        return specialize(is_, a, b)
    are_alike = type(a) is type(b) or (type(a) in TENSORS and type(b) in TENSORS)
    if a is not b and are_alike and type(a) not in SCALARS:
        active().check_identity(a, b)
    return a is b


def is_not(a: Any, b: Any, /) -> Any:
    return not_(is_(a, b))


def in_(element: Any, container: Any, /) -> Any:
    kind = type(container)
    if type(element) is str and kind in _HASHED and id(container) not in partial_dicts:
        return element in C.note_read(container)
    if (kind is list or kind is tuple) and _SCALARS.issuperset(map(type, (element, *container))):
        return element in C.note_read(container)
    if kind in KINDS:
        return specialize(partial(in_, element), container)
    if (method := special_method(container, "__contains__")) is not None:
        return to_bool(method(element))
    if issubclass(kind, Tensor) and type(element) in _OPERANDS:
        return to_bool(binary(operator.eq, container, element).any())
    if issubclass(kind, dict | set) and not (type(element) is PerExampleScalar and kind is set):
        return containers.call_method(container.__contains__, element)
    if issubclass(kind, _SEQUENCES[3:]) or not hasattr(kind, "__contains__"):
        items = container if kind is tuple or kind is list else ()
        if not (items and all(map(_is_compared_in_c, (element, *items)))):
            return C.callee(py_builtins.contains)(container, element)
        C.note_read(container)
    if type(element) is PerExampleScalar:
        return per_example.apply(container.__contains__, element)
    return specialize_deep(lambda x: containers.as_key(x) in container, element)


def _is_compared_in_c(value: Any) -> bool:
    kind = type(value)
    return (
        kind in SCALARS
        or (kind.__module__ == "torch" and not issubclass(kind, Tensor))
        or (issubclass(kind, type) and on_class(kind, "__eq__") is object.__eq__)
    )


def not_in(element: Any, container: Any, /) -> Any:
    return not_(in_(element, container))


def binary(function: Any, a: Any, b: Any, /) -> Any:
    """Applies one of the functions of `operator`."""
    if type(a) in _OPERANDS and type(b) in _OPERANDS:
        return numbers.operate(function, a, b) if _differs(a, b) else C.retried(function, a, b)
    if type(a) is PerExampleChoice or type(b) is PerExampleChoice:
        return specialize_choice(binary, function, a, b)
    name = _NAMES[function]
    names = f"__{name}__", f"__{COMPARISONS.get(name) or 'r' + name}__"
    # `object.__ne__` calls `__eq__`.
    for operand, method in zip(
        (a, b, a, b), (*names, "__eq__", "__eq__") if name == "ne" else names
    ):
        if type(operand) not in KINDS and is_users_method(on_class(type(operand), method)):
            return _by_methods(function, a, b, *names)
    return _in_c(function, a, b)


def _differs(a: Any, b: Any) -> bool:
    return type(a) is PerExampleScalar or type(b) is PerExampleScalar


def _by_methods(function: Any, a: Any, b: Any, own: str, reflected: str) -> Any:
    """Python's protocol for a binary operator."""
    name, left, right = _NAMES[function], type(a), type(b)
    turns = [(a, own, b), (b, reflected, a)]
    if name not in COMPARISONS and left is right:
        del turns[1]
    elif left is not right and type.__subclasscheck__(left, right):
        is_overridden = on_class(right, reflected) is not on_class(left, reflected)
        turns = turns[::-1] if name in COMPARISONS or is_overridden else turns
    # A sequence is concatenated or repeated only once the other operand has declined.
    is_last = name in ("add", "mul") and isinstance(a, _SEQUENCES) and not special_method(a, own)

    # Given itself, since a cycle would keep the operands alive.
    def from_turn(again: Any, i: int) -> Any:
        if i == len(turns):
            if is_last or name in ("eq", "ne"):
                return _in_c(function, a, b) if is_last else (is_ if name == "eq" else is_not)(a, b)
            kinds = f"'{left.__name__}' and '{right.__name__}'"
            if name in COMPARISONS:
                raise TypeError(f"'{_SYMBOLS[name]}' not supported between instances of {kinds}")
            raise TypeError(f"unsupported operand type(s) for {_SYMBOLS[name]}: {kinds}")
        owner, method, other = turns[i]
        if type(owner) is PerExampleScalar and isinstance(other, SCALARS):
            return specialize(binary, function, a, b)
        if type(owner) in KINDS or (is_last and owner is a and method == own):
            return again(again, i + 1)
        if (found := special_method(owner, method)) is None:
            if not any(method in x.__dict__ for x in type(owner).__mro__):
                return again(again, i + 1)
            found = trust.bound(on_class(type(owner), method), owner, type(owner))
            found = C.callee(found) if method == "__ne__" else found
        result = found(other)
        if not _may_decline(result):
            return result
        return specialize_choice(
            lambda x: again(again, i + 1) if x is NotImplemented else x, result
        )

    return from_turn(from_turn, 0)


def _may_decline(result: Any) -> bool:
    options = result.options if type(result) is PerExampleChoice else [result]
    return id(NotImplemented) in map(id, options)


def _in_c(function: Any, a: Any, b: Any) -> Any:
    name = _NAMES[function]
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return numbers.call(function, (a, b), {})
    for base in (list, tuple):
        if isinstance(a, base) and isinstance(b, base):
            if name in ("eq", "ne") and not per_example.is_data((a, b), type):
                is_equal = C.callee(py_builtins.are_equal)(a, b)
                return is_equal if name == "eq" else not_(is_equal)
            if name == "add":
                return function(a, b) if base is tuple else C.callee(py_builtins.concatenated)(a, b)
    if name == "mul" and any(isinstance(x, _SEQUENCES[3:]) for x in (a, b)):
        repeat = lambda a, b: containers.reading(a, lambda x: C.retried(function, x, b))  # noqa: E731
        pair = (a, b) if isinstance(a, _SEQUENCES) else (b, a)
        return specialize(repeat, pair[0], foreign.as_integer(pair[1]))
    if name == "or" and isinstance(a, dict) and isinstance(b, dict):
        return C.retried(function, iteration.mapping(a), iteration.mapping(b))
    if name in ("eq", "ne") and a is not b and type(a) is type(b):
        active().check_identity(*[a, b] * (type(a).__eq__ is object.__eq__))
    is_deep = any(per_example.members_of(x) is not None for x in (a, b)) or isinstance(a, str)
    has_text = isinstance(a, str) or isinstance(b, str)
    if is_deep and (name == "mod" or (name in COMPARISONS and not has_text)):
        return foreign.pure(function, a, b)
    active().reads.update((id(a), id(b)))
    if _differs(a, b) and all(map(per_example.is_scalar, (a, b))):
        return per_example.apply(function, a, b)
    return specialize(partial(C.retried, function), a, b)


def in_place(function: Any, update: Any, a: Any, b: Any, /) -> Any:
    """`update` is the in-place form of `function`."""
    kind = type(a)
    if kind in TENSORS and type(b) in _OPERANDS:
        return numbers.call(update, (a, b), {}) if type(b) is PerExampleScalar else update(a, b)
    if kind in SCALARS and type(b) in SCALARS:
        return update(a, b)
    if kind is PerExampleChoice or type(b) is PerExampleChoice:
        return specialize_choice(in_place, function, update, a, b)
    method = f"__{update.__name__}__"
    if not any(method in x.__dict__ for x in kind.__mro__):
        return binary(function, a, b)
    if issubclass(kind, Tensor) and not special_method(a, method):
        return numbers.call(update, (a, b), {})
    result = C.callee(trust.bound(on_class(kind, method), a, kind))(b)
    return binary(function, a, b) if result is NotImplemented else result


def unary(function: Any, a: Any, /) -> Any:
    if type(a) is PerExampleChoice:
        return specialize(partial(unary, function), a)
    if (method := special_method(a, f"__{_NAMES[function]}__")) is not None:
        return method()
    return numbers.call(function, (a,), {}) if isinstance(a, Tensor) else function(a)


# ---- f-strings


def format_field(value: Any, conversion: int, spec: Any) -> Any:
    """One field of an f-string."""
    if conversion >= 0:
        value = C.callee({"s": str, "r": repr, "a": ascii}[chr(conversion)])(value)
    return (
        format(value, spec)
        if type(value) in SCALARS and type(spec) is str
        else formatted(value, spec)
    )


def formatted(value: Any, spec: Any = "", /) -> Any:
    if type(value) is PerExampleChoice:
        return specialize_choice(formatted, value, spec)
    if (method := special_method(value, "__format__")) is not None:
        if type(text := specialize(method, spec)) in KINDS or isinstance(text, str):
            return text
        raise TypeError(f"__format__ must return a str, not {type(text).__name__}")
    if on_class(type(value), "__format__") is object.__format__ and type(value) not in KINDS:
        return C.callee(str)(value) if spec == "" else format(value, spec)
    is_number = isinstance(value, Tensor) and not value.dim()
    return foreign.pure(format, foreign.as_number(value) if is_number else value, spec)


def join_strings(*parts: Any) -> Any:
    differs = PerExampleScalar in map(type, parts)
    return per_example.apply(lambda *x: "".join(x), *parts) if differs else "".join(parts)


# ---- `with`, `raise` and `except`


def open_side() -> Side:
    return active().sides[-1]


def note_caught(side: Side) -> None:
    """In a handler. `side` was the open one at the start of its `try`."""
    active().check_is_innermost(side)


def resumed(side: Side, sent: Any) -> Any:
    """After a `yield` that has clean-up around it. `side` was the open one before."""
    if (now := open_side()) is not side and (side.fork or now.fork):
        reason = "a generator with a `try` or a `with` is left by only some examples"
        active().regroup(reason, "Collect its items in a list first")
    return sent


class _Manager:
    def __init__(self, enter: Thunk, leave: Callable[..., Any]) -> None:
        self._enter, self._leave = enter, leave

    def __enter__(self) -> Any:
        self._side = open_side()
        return self._enter()

    def __exit__(self, *exception: Any) -> Any:
        suppressed = self._leave(*exception)
        if exception[0] and (suppressed := bool(to_bool(suppressed))):
            note_caught(self._side)
        return suppressed


def context_manager(value: Any) -> Any:
    kind = type(value := per_example.resolved(value))
    enter, leave = on_class(kind, "__enter__"), on_class(kind, "__exit__")
    if enter is None or leave is None or not (is_users_method(enter) or is_users_method(leave)):
        return value
    enter, leave = trust.bound(enter, value, kind), trust.bound(leave, value, kind)
    return _Manager(C.callee(enter), C.callee(leave))


def as_exception(value: Any) -> Any:
    value = per_example.resolved(value)
    if not (isinstance(value, type) and issubclass(value, BaseException)):
        return value
    if not isinstance(made := C.callee(value)(), BaseException):
        wanted = "should have returned an instance of BaseException"
        raise TypeError(f"calling {value!r} {wanted}, not {type(made)!r}")
    return made
