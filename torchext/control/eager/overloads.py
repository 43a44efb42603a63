"""Overloads of builtins, and of the few of torch's functions that give Python values."""

import collections
import copy
import dataclasses
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext.control.eager import access, calls, logs, numbers, operators, per_example, py_builtins
from torchext.control.eager.branches import specialize, to_bool
from torchext.control.eager.calls import Converted, callee, iterable, pure
from torchext.control.eager.loops import Range
from torchext.control.eager.per_example import TENSORS, PerExampleChoice, PerExampleScalar
from torchext.control.eager.run import abandon_if_in_branch, new, thread
from torchext.core.native import C

# Each element of a `tolist()` becomes a `PerExampleScalar` of its own.
_MAX_LISTED = 256
_PARAMETER = torch.nn.Parameter()


def _via_dunder(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Overloads a builtin that calls the special method of its name, as `len` does."""
    if len(args) != 1 or kwargs:
        return pure(function, *args, **kwargs)
    (value,) = args
    if type(value) is PerExampleChoice:
        return specialize(partial(_via_dunder, function), value)
    if (method := calls.special_method(value, f"__{function.__name__}__")) is not None:
        return method()
    value = calls.as_number(value) if function in (int, float, complex) else value
    if type(value) is PerExampleScalar:
        return value if function is value.kind else per_example.apply(function, value)
    if function is hash and (run := thread.run):
        run.check_keys(value)
    if function is len and (run := thread.run):
        logs.check_unread(run, value, deep=False)
        return len(value)
    return pure(function, value)


def _type_query(function: Any, value: Any, *rest: Any) -> Any:
    """Overloads a builtin that depends on its first argument's type, and not on its value."""
    if type(value) is PerExampleChoice:
        return specialize(partial(_type_query, function), value, *rest)
    # A merged tensor may stand for a parameter, which matters only if the answer differs.
    run = thread.run
    if run and run.merge_info(value) and function(value, *rest) != function(_PARAMETER, *rest):
        run.check_attribute(value, "__class__")
    if type(value) is not PerExampleScalar:
        return function(value, *rest)
    if value.kind:
        return function(value.kind(), *rest)
    samples = {type(x): x for x in value.values()}
    sample = per_example.apply(lambda x: samples[type(x)], value)
    return specialize(lambda x: function(x, *rest), sample)


def _structural(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Overloads a builtin that only rearranges items, and so accepts per-example ones."""
    given = list(args)
    for i, value in enumerate(args):
        if function in (map, filter) and i == 0:
            given[i] = value and Converted(value)
        elif function is reversed:
            given[i] = per_example.resolve_choice(value)
            logs.check_unread(thread.run, value, deep=False)
        elif not per_example.is_scalar(value):
            keyed = isinstance(function, type) and issubclass(function, dict)
            given[i] = calls.items_or_mapping(value) if keyed else iterable(value)
    return new(function(*given, **kwargs))


def _id(value: Any) -> int:
    if run := thread.run:
        run.check_identity(value)
    return id(value)


def _next(iterator: Any, *default: Any) -> Any:
    is_iterator = isinstance(iterator, Iterator | PerExampleChoice)
    return next(iterable(iterator) if is_iterator else iterator, *default)


def _extreme(function: Any, beats: Any, *args: Any, **kwargs: Any) -> Any:
    items = list(args) if len(args) > 1 else [x for given in args for x in iterable(given)]
    key = kwargs.get("key")
    if not items or set(kwargs) - {"key", "default"}:
        return function(*([items] if len(args) == 1 else args), **kwargs)
    if key is None and all(map(per_example.is_scalar, items)):
        return pure(function, *items) if len(items) > 1 else items[0]
    keys = items if key is None else [callee(key)(x) for x in items]
    return callee(py_builtins.extreme)(items, keys, beats)


def _sum(items: Any, /, start: Any = 0) -> Any:
    items = list(iterable(items))
    if per_example.is_data((items, start)):
        return pure(sum, items, start)  # Newer versions of Python round it otherwise than `+`.
    return callee(py_builtins.total)(items, start)


def _range(*args: Any) -> range:
    return range(*per_example.concretize(list(map(calls.as_integer, args))))


def loop_range(function: Any, *args: Any) -> Any:
    """`range(...)` as the iterable of a `for`, where its bounds may differ between examples."""
    if function is not range or not 1 <= len(args) <= 3:
        return callee(function)(*args)
    bounds = list(map(calls.as_integer, args))
    start, stop, step = [0, *bounds, 1] if len(args) == 1 else [*bounds, 1][:3]
    integers = all(map(per_example.is_integer, bounds))
    if integers and type(step) is int and step and PerExampleScalar in map(type, bounds):
        return Range(start, stop, step)
    return _range(*bounds)


def _copied(function: Any, original: Any, /, **changes: Any) -> Any:
    if type(original) is PerExampleChoice:
        return specialize(partial(_copied, function, **changes), original)
    logs.check_unread(thread.run, original, deep=False)
    if hasattr(original, "__copy__" if function is copy.copy else "__post_init__"):
        abandon_if_in_branch(f"copies a {type(original).__name__}")
    made = function(original, **changes)
    return made if made is original else new(made)


def _all_new(nested: Any, depth: int) -> Any:
    for inner in nested if depth > 1 else ():
        _all_new(inner, depth - 1)
    return new(nested)


def _tolist(tensor: Tensor) -> Any:
    if not C.varies(tensor) or tensor.numel() > _MAX_LISTED:
        return _all_new(tensor.tolist(), tensor.dim())
    return new(list(map(_tolist, tensor))) if tensor.dim() else per_example.read(tensor)


def _all_match(compare: Any, function: Any, a: Any, b: Any, *rest: Any, **options: Any) -> Any:
    if type(a) in TENSORS and type(b) in TENSORS and (a.shape, a.dtype) == (b.shape, b.dtype):
        return to_bool(compare(a, b, *rest, **options).all())
    return calls.trusted(function, a, b, *rest, **options)


def overload(replacement: Callable[..., Any], *functions: Any) -> None:
    """Registers an overload, which is given the function that was called, then its arguments."""
    calls.OVERLOADS.update({function: partial(replacement, function) for function in functions})


overload(_via_dunder, int, float, complex, len, abs, str, repr, hash, round)
overload(lambda function, value: pure(function, calls.as_integer(value)), operator.index)
overload(_type_query, isinstance, callable, type)
overload(_structural, list, tuple, dict, set, frozenset)
overload(_structural, zip, enumerate, reversed, iter, map, filter)
overload(_structural, collections.deque, collections.OrderedDict, collections.defaultdict)
overload(_structural, itertools.chain, itertools.count, itertools.islice, itertools.product)
overload(pure, sorted, divmod, pow, format, ascii, ord, chr, issubclass)
overload(calls.output, print, warnings.warn)
overload(_copied, copy.copy, dataclasses.replace)
overload(operator.call, slice, super, object, partial)
calls.OVERLOADS |= {
    bool: lambda value=False: to_bool(value),
    id: partial(specialize, _id),
    range: _range,
    next: _next,
    sum: _sum,
    min: partial(_extreme, min, operator.lt),
    max: partial(_extreme, max, operator.gt),
    any: Converted(py_builtins.any_of),
    all: Converted(py_builtins.all_of),
    getattr: access.get_attribute,
    hasattr: access.has_attribute,
    setattr: lambda owner, name, value: access.Attributes(owner).__setitem__(name, value),
    torch.equal: partial(_all_match, torch.eq, torch.equal),
    torch.allclose: partial(_all_match, torch.isclose, torch.allclose),
}
calls.OVERLOADS |= {numbers.OPERATORS[x]: partial(operators.binary, x) for x in numbers.BINARY}
calls.TENSOR_OVERLOADS |= {
    "item": per_example.read,
    "tolist": _tolist,
    "is_nonzero": to_bool,
    "equal": calls.OVERLOADS[torch.equal],
    "allclose": calls.OVERLOADS[torch.allclose],
}
