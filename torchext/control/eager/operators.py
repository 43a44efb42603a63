"""Operators, f-strings and `with` in converted code. Each may call the user's Python."""

import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from torchext.control.eager import branches, calls, logs, numbers, per_example
from torchext.control.eager.branches import Thunk, if_exp, not_, specialize, specialize_choice
from torchext.control.eager.calls import CONTAINERS, callee, special_method
from torchext.control.eager.numbers import COMPARISONS, OPERATORS
from torchext.control.eager.per_example import PerExampleChoice, PerExampleScalar, PerExampleValue
from torchext.control.eager.run import abandon_if_in_branch, new, thread

# An operator on these types runs no user code.
_OPERANDS = frozenset((*per_example.TENSORS, int, float, bool, PerExampleScalar))
_COLLECTIONS = (tuple, list, set, frozenset, dict, range, str)


def _identical(a: Any, b: Any) -> Any:
    if type(a) is PerExampleScalar and a.kind and b is None:
        return False
    if isinstance(a, PerExampleValue) or isinstance(b, PerExampleValue):
        return specialize(_identical, a, b)
    if a is not b and type(a) is type(b) and (run := thread.run):
        run.check_identity(a, b)
    return a is b


def _contains(element: Any, container: Any) -> Any:
    if (method := special_method(container, "__contains__")) is not None:
        return branches.to_bool(method(element))
    if isinstance(container, PerExampleValue):
        return specialize(partial(_contains, element), container)
    container = calls.iterable(container)
    if (run := thread.run) and not per_example.is_scalar(element):
        run.check_keys(element, *(container if isinstance(container, (tuple, *CONTAINERS)) else ()))
    is_lookup = type(element) is PerExampleScalar and isinstance(container, _COLLECTIONS)
    if is_lookup and all(isinstance(x, per_example.SCALARS) for x in container):
        return per_example.apply(container.__contains__, element)
    return specialize(operator.contains, container, element)


_OTHERS: dict[str, Callable[[Any, Any], Any]] = {
    "is": _identical,
    "is not": lambda a, b: not_(_identical(a, b)),
    "in": _contains,
    "not in": lambda a, b: not_(_contains(a, b)),
}


def binary(name: str, a: Any, b: Any) -> Any:
    if (function := OPERATORS.get(name)) is None:
        return _OTHERS[name](a, b)
    if type(a) in _OPERANDS and type(b) in _OPERANDS:
        # A tensor's operator would reach `operate` too, but only after a slow exception.
        return numbers.operate(function, a, b) if type(b) is PerExampleScalar else function(a, b)
    if type(a) is PerExampleChoice or type(b) is PerExampleChoice:
        return specialize_choice(binary, name, a, b)
    own = special_method(a, f"__{name}__")
    reflected = special_method(b, f"__{COMPARISONS.get(name) or 'r' + name}__")
    if own and not (reflected and type(b) is not type(a) and isinstance(b, type(a))):
        result = own(b)
        result = reflected(a) if result is NotImplemented and reflected else result
    elif reflected and per_example.is_scalar(a):
        result = reflected(a)
    else:
        result = NotImplemented
        if own or reflected:
            abandon_if_in_branch(f"applies an operator to a {type(b).__name__}")
    if result is not NotImplemented:
        return result
    if run := thread.run:
        logs.check_unread(run, (a, b))
        if name in ("eq", "ne") and type(a) is type(b):
            run.check_keys(a, b)
    if isinstance(a, str) and name == "mod":
        return callee(a.__mod__)(b)
    result = function(a, b)
    return new(result) if type(result) in CONTAINERS else result


def in_place(name: str, a: Any, b: Any) -> Any:
    if type(a) is PerExampleChoice or type(b) is PerExampleChoice:
        return specialize_choice(in_place, name, a, b)
    if not hasattr(type(a), method := f"__i{name}__"):
        return binary(name, a, b)
    if isinstance(a, Tensor) and not special_method(a, method):
        function = getattr(operator, method)
        return numbers.call(function, (a, b), {}) if type(b) is PerExampleScalar else function(a, b)
    result = callee(getattr(a, method))(calls.iterable(b) if isinstance(a, CONTAINERS) else b)
    return binary(name, a, b) if result is NotImplemented else result


def unary(name: str, a: Any) -> Any:
    if type(a) is PerExampleChoice:
        return specialize(partial(unary, name), a)
    method = None if type(a) in _OPERANDS else special_method(a, f"__{name}__")
    return method() if method else OPERATORS[name](a)


def compare_chain(names: tuple[str, ...], left: Any, *rest: Thunk) -> Any:
    """`left < middle < right`"""
    result = binary(names[0], left, middle := rest[0]())
    if len(rest) == 1:
        return result
    return if_exp(result, lambda: compare_chain(names[1:], middle, *rest[1:]), lambda: result)


# ---- f-strings, `with` and `except`


def format_field(value: Any, conversion: int, spec: Any) -> Any:
    """One field of an f-string."""
    if conversion >= 0:
        value = callee({"s": str, "r": repr, "a": ascii}[chr(conversion)])(value)
    is_number = isinstance(value, Tensor) and not value.dim()
    return callee(format)(calls.as_number(value) if is_number else value, spec)


def join_strings(*parts: Any) -> Any:
    differs = PerExampleScalar in map(type, parts)
    return per_example.apply(lambda *x: "".join(x), *parts) if differs else "".join(parts)


class _Manager:
    def __init__(self, enter: Thunk, leave: Callable[..., Any]) -> None:
        self._enter, self._leave = enter, leave

    def __enter__(self) -> Any:
        return self._enter()

    def __exit__(self, *exception: Any) -> Any:
        suppressed = self._leave(*exception)
        if exception[0] and suppressed:
            note_caught(exception[1])
        return suppressed


def context_manager(value: Any) -> Any:
    value = per_example.concretize(value) if isinstance(value, PerExampleValue) else value
    kind = type(value)
    if not hasattr(kind, "__enter__") or kind.__module__.startswith("torch._C"):
        return value
    return _Manager(callee(kind.__enter__.__get__(value)), callee(kind.__exit__.__get__(value)))


def note_caught(error: BaseException | None = None) -> None:
    """Notes that `error` was handled. It defaults to that of the running `except` block."""
    error = sys.exception() if error is None else error
    # Unconverted code may have been given a value that differs, and refused it for its type.
    # A `NameError` may stand for an `UnboundLocalError`, which another handler would have taken.
    if (run := thread.run) and (
        (run.has_per_example and isinstance(error, TypeError)) or type(error) is NameError
    ):
        run.level.note_error()
