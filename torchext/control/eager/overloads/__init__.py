"""Overloads of builtins, and of the few of torch's functions that give Python values."""

import functools
import inspect
import itertools
import operator
import sys
import traceback
import types
import typing
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext.control.eager import (
    access,
    calls,
    foreign,
    iteration,
    numbers,
    operators,
    per_example,
    py_builtins,
)
from torchext.control.eager.branches import (
    not_,
    specialize,
    to_bool,
)
from torchext.control.eager.foreign import Converted, pure
from torchext.control.eager.overloads import iterables, stack, values
from torchext.control.eager.per_example import (
    TENSORS,
)
from torchext.control.eager.run import new
from torchext.core.native import C

# Each element of a `tolist()` becomes a `PerExampleScalar` of its own.
_MAX_LISTED = 256


def overload(replacement: Callable[..., Any], *functions: Any) -> None:
    """Registers an overload, which is given the function that was called, then its arguments."""
    calls.KNOWN.update({function: partial(replacement, function) for function in functions})


def _all_new(nested: Any, depth: int) -> Any:
    for inner in nested if depth > 1 else ():
        _all_new(inner, depth - 1)
    return new(nested)


def _tolist(tensor: Tensor) -> Any:
    if not C.varies(tensor) or tensor.numel() > _MAX_LISTED:
        return _all_new(C.retried(tensor.tolist), tensor.dim() if not C.varies(tensor) else 0)
    return new(list(map(_tolist, tensor))) if tensor.dim() else per_example.read(tensor)


def _all_match(compare: Any, function: Any, a: Any, b: Any, *rest: Any, **options: Any) -> Any:
    if type(a) in TENSORS and type(b) in TENSORS and (a.shape, a.dtype) == (b.shape, b.dtype):
        return to_bool(compare(a, b, *rest, **options).all())
    return numbers.call(function, (a, b, *rest), options)


def _getter(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`attrgetter`, `itemgetter` and `methodcaller`."""
    return C.callee(getattr(py_builtins, kind.__name__))(*args, **kwargs)


overload(values.via_method, int, float, complex, abs, str, repr, ascii, hash, round, operator.index)
overload(values.type_query, callable)
overload(iterables.set_of, set, frozenset)
overload(
    iterables.structural, zip, itertools.chain, itertools.count, itertools.islice, itertools.product
)
overload(iterables.structural, itertools.chain.from_iterable, itertools.zip_longest)
overload(pure, ord, chr, bin, hex, divmod, pow)
overload(foreign.output, print, warnings.warn)
overload(
    values.holds, slice, object, partial, property, staticmethod, classmethod, types.MethodType
)
overload(values.holds, itertools.repeat, traceback.format_stack, traceback.print_stack)
overload(values.refers, super, weakref.ref, weakref.proxy)
overload(stack.variables, locals, vars, dir)
overload(stack.reads_stack, inspect.currentframe, inspect.stack)
overload(stack.reads_stack, *(x for name, x in vars(sys).items() if name.startswith("_getframe")))
overload(stack.evaluates, eval, exec)
calls.KNOWN |= {
    globals: globals,
    typing.cast: lambda typ, val: val,
    sys.exc_info: sys.exc_info,
    bool: lambda value=False, /: to_bool(value),
    len: values.length,
    type: values.type_of,
    isinstance: C.is_instance,
    issubclass: lambda kind, kinds, /: specialize(
        lambda x: values.is_among(issubclass, x, kinds), kind
    ),
    id: values.id_of,
    format: operators.formatted,
    list: iterables.list_of,
    tuple: iterables.tuple_of,
    dict: iterables.dict_of,
    range: iterables.range_of,
    iter: iterables.iter_of,
    next: iterables.next_of,
    reversed: iterables.reversed_of,
    enumerate: iterables.numbered,
    map: iterables.mapped,
    filter: lambda keeps, items, /: C.callee(py_builtins.filtered)(keeps, iteration.started(items)),
    sorted: iterables.sorted_of,
    sum: iterables.sum_of,
    min: partial(iterables.extreme, min, operator.lt),
    max: partial(iterables.extreme, max, operator.gt),
    any: Converted(py_builtins.any_of),
    all: Converted(py_builtins.all_of),
    functools.reduce: iterables.reduce,
    getattr: access.get_attribute,
    hasattr: access.has_attribute,
    setattr: lambda owner, name, value, /: access.Attributes(owner).__setitem__(name, value),
    delattr: access.delete_attribute,
    operator.call: lambda function, /, *args, **kwargs: C.callee(function)(*args, **kwargs),
    operator.getitem: C.item,
    operator.setitem: access.set_item,
    operator.delitem: access.delete_item,
    operator.truth: to_bool,
    operator.not_: not_,
    operator.is_: operators.is_,
    operator.is_not: operators.is_not,
    operator.contains: lambda container, element, /: operators.in_(element, container),
    torch.equal: partial(_all_match, torch.eq, torch.equal),
    torch.allclose: partial(_all_match, torch.isclose, torch.allclose),
}
overload(_getter, operator.attrgetter, operator.itemgetter, operator.methodcaller)
overload(operators.binary, *(numbers.OPERATORS[name] for name in numbers.BINARY))
overload(operators.unary, operator.neg, operator.pos, operator.invert)
calls.TENSOR_OVERLOADS |= {
    "item": per_example.read,
    "tolist": _tolist,
    "is_nonzero": to_bool,
    "equal": calls.KNOWN[torch.equal],
    "allclose": calls.KNOWN[torch.allclose],
}
