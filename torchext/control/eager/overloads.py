"""Overloads of builtins, and of the few of torch's functions that give Python values."""

import abc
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
    containers,
    foreign,
    iteration,
    numbers,
    operators,
    per_example,
    py_builtins,
    trust,
)
from torchext.control.eager.branches import (
    not_,
    specialize,
    specialize_choice,
    specialize_deep,
    to_bool,
)
from torchext.control.eager.containers import CONTAINERS
from torchext.control.eager.foreign import Converted, pure
from torchext.control.eager.iteration import iterable
from torchext.control.eager.loops import Range
from torchext.control.eager.merging import attributes_of
from torchext.control.eager.per_example import (
    KINDS,
    SCALARS,
    TENSORS,
    PerExampleChoice,
    PerExampleScalar,
    is_ragged,
)
from torchext.control.eager.run import active, new
from torchext.core.native import C

# Each element of a `tolist()` becomes a `PerExampleScalar` of its own.
_MAX_LISTED = 256
_PLAIN_METACLASSES = (type, abc.ABCMeta, type(Tensor))
_PARAMETER = torch.nn.Parameter()
# The special methods that a builtin tries in turn, where they are not just the one of its name.
_METHODS = {
    int: ("__int__", "__index__", "__trunc__"),
    float: ("__float__", "__index__"),
    complex: ("__complex__", "__float__", "__index__"),
    str: ("__str__", "__repr__"),
    ascii: ("__repr__",),
}


def overload(replacement: Callable[..., Any], *functions: Any) -> None:
    """Registers an overload, which is given the function that was called, then its arguments."""
    calls.KNOWN.update({function: partial(replacement, function) for function in functions})


# ---- One value


class _Answered:
    """Has Python check and convert what a special method has returned."""

    def __init__(self, answer: Any) -> None:
        self._answer = answer

    def _give(self) -> Any:
        return self._answer

    __int__ = __index__ = __float__ = __complex__ = __len__ = __hash__ = _give
    __str__ = __repr__ = __abs__ = __round__ = _give


def _via_method(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Overloads a builtin that calls a special method, as `len` does."""
    if not args or kwargs or (len(args) > 1 and function is not round):
        return pure(function, *args, **kwargs)
    value, kind = args[0], type(args[0])
    if kind in SCALARS or (function is operator.index and issubclass(kind, int)):
        return pure(function, *args) if len(args) > 1 else function(value)
    if kind is PerExampleScalar:
        return value if function is value.kind else pure(function, *args)
    if kind is PerExampleChoice:
        return specialize_choice(partial(_via_method, function), *args)
    for name in _METHODS.get(function) or [f"__{function.__name__}__"]:
        if (method := trust.special_method(value, name)) is not None:
            answer = method(*args[1:])
            if function in (abs, round):
                return answer
            answer = foreign.as_number(answer) if function is len else answer
            check = lambda x: function(x if name == "__index__" else _Answered(x))  # noqa: E731
            return specialize_choice(
                lambda x: per_example.apply(check, x) if type(x) is PerExampleScalar else check(x),
                answer,
            )
        if trust.on_class(kind, name) not in (None, object.__str__):
            break
    if issubclass(kind, Tensor) and function not in (str, repr, ascii, hash):
        is_number = function in (int, float, complex, operator.index) and value.numel() == 1
        if (
            is_number
            and C.varies(value)
            and not (function is operator.index and value.is_floating_point())
        ):
            return _via_method(function, per_example.read(value))
        return numbers.call(function, args, {})
    if function is len:
        return containers.length(value) if issubclass(kind, CONTAINERS) else len(value)
    return hash(containers.as_key(value)) if function is hash else pure(function, *args)


def _length(value: Any, /) -> Any:
    kind = type(value)
    if kind is tuple or kind is torch.Size or kind is str or kind in TENSORS:
        return len(value)
    return containers.length(value) if kind in CONTAINERS else _via_method(len, value)


def _type_query(function: Any, value: Any, /, *rest: Any) -> Any:
    """Overloads a builtin that depends on its first argument's type, and not on its value."""
    kind = type(value)
    if kind is PerExampleScalar:
        if value.kind:
            return _type_query(function, value.kind(), *rest)
        samples = {type(x): x for x in value.values()}
        answers = {key: _type_query(function, x, *rest) for key, x in samples.items()}
        return per_example.apply(lambda x: answers[type(x)], value)
    if kind is PerExampleChoice:
        if value.is_partial or PerExampleScalar in map(type, value.options):
            return specialize(lambda x: _type_query(function, x, *rest), value, kinds=[kind])
        answers = [_type_query(function, x, *rest) for x in value.options]  # type: ignore[assignment]
        return per_example.selected(value.which, answers)  # type: ignore[arg-type]
    # A merged tensor may stand for a parameter, which matters only if the answer differs.
    if kind is Tensor and (run := active()).merge_info(value):
        if function(value, *rest) != function(_PARAMETER, *rest):
            run.check_attribute(value, "__class__")
    if rest and type(rest[0]) is not type:
        return _is_among(function, value, *rest)
    return function(value, *rest)


def _isinstance(value: Any, kinds: Any, /) -> Any:
    kind = type(value)
    # Whatever a merged tensor stands for is a tensor.
    is_plain = kinds is Tensor or (kind is not Tensor and type(kinds) in _PLAIN_METACLASSES)
    return (
        isinstance(value, kinds)
        if is_plain and kind not in KINDS
        else _type_query(isinstance, value, kinds)
    )


def _is_among(function: Any, value: Any, kinds: Any) -> Any:
    """`isinstance` or `issubclass`, for which a metaclass may have a method."""
    if type(kinds) is tuple and any(type(x) not in _PLAIN_METACLASSES for x in kinds):
        for kind in kinds:
            if per_example.resolved(_is_among(function, value, kind)):
                return True
        return False
    if type(kinds) is tuple or type(kinds) in _PLAIN_METACLASSES:
        return function(value, kinds)
    name = "__instancecheck__" if function is isinstance else "__subclasscheck__"
    own = (function is not isinstance or type(value) is not kinds) and trust.special_method(
        kinds, name
    )
    return to_bool(own(value)) if own else specialize(partial(function, value), kinds)


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        return _type_query(type, *args)
    active().unconverted("a class is made")
    if len(args) == 3 and type(args[2]) is dict:
        # Python would take it from this frame.
        args = *args[:2], {"__module__": sys._getframe(1).f_globals.get("__name__")} | args[2]
    return type(*args, **kwargs)


def _id(value: Any, /) -> int:
    active().check_identity(value)
    return id(value)


def _holds(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Overloads what only keeps its arguments."""
    return new(function(*args, **kwargs))


def _refers(function: Any, /, *args: Any) -> Any:
    return specialize(function, *args)


# ---- Iterables


def _list(items: Any = (), /) -> Any:
    if type(items) is list or iteration.is_plain_iterable(items):
        C.note_read(items)
        return new(list(items))
    return C.callee(py_builtins.list_of)(items)


def _tuple(items: Any = (), /) -> Any:
    return items if type(items) is tuple else containers.reading(_list(items), tuple)


def set_of(function: Any, items: Any = (), /) -> Any:
    # Their members are not hashed again.
    if type(items) in (set, frozenset, dict) and not containers.is_uneven(items):
        return C.retried(function, C.note_read(items))
    return specialize_deep(lambda x: C.retried(function, containers.as_key(x)), _list(items))


def _dict(source: Any = (), /, **more: Any) -> Any:
    if type(source) is dict and not containers.is_uneven(source):
        C.note_read(source)
    elif type(source) is not tuple or source:
        made = C.callee(py_builtins.dict_of)(source)
        for key, value in more.items():
            access.set_item(made, key, value)
        return made
    return new(dict(source, **more))


def _iter(source: Any, /, *sentinel: Any) -> Any:
    if not sentinel:
        return iteration.as_iterator(source)
    return new(iter(Converted(source) if callable(source) else source, *sentinel))


def _next(iterator: Any, /, *default: Any) -> Any:
    if type(iterator) is PerExampleChoice:
        return specialize(lambda x: _next(x, *default), iterator)
    if not iteration.is_iterator(iterator):
        return next(iterator, *default)
    return iteration.whole_step(iteration.advanced, iterator, *default)


def _reversed(items: Any, /) -> Any:
    if type(items) is PerExampleChoice:
        return specialize(lambda x: _list(_reversed(x)), items)
    if (own := trust.special_method(items, "__reversed__")) is not None:
        return own()
    if type(items) is list and is_ragged(items):
        C.note_read(items)
        entries = per_example.entries_of(items)[::-1]
        return iteration.as_iterator(new(per_example.from_entries(entries)))
    is_sequence = hasattr(type(items), "__len__") and not hasattr(type(items), "__reversed__")
    if is_sequence and trust.special_method(items, "__getitem__"):
        return C.callee(py_builtins.by_index_reversed)(items)
    if not containers.is_uneven(items):
        C.note_read(items)
        return new(reversed(items))
    return iteration.as_iterator(containers.reading(items, lambda x: new(list(reversed(x)))))


def _may_branch(items: Any) -> bool:
    return type(items) in (types.GeneratorType, PerExampleChoice) or containers.is_uneven(items)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if _may_branch(iterable) or type(start) in KINDS:
        return C.callee(py_builtins.numbered)(iteration.started(iterable), start)
    return _structural(enumerate, iterable, start)


def _structural(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Overloads an iterator that only rearranges items, and so accepts per-example ones."""
    uneven = [x for x in args if type(x) is PerExampleChoice or containers.is_uneven(x)]
    if uneven and not any(iteration.is_iterator(x) or callable(x) for x in args):

        def given(case: Any) -> Any:
            own = (case if x is uneven[0] else x for x in args)
            return _list(_structural(function, *own, **kwargs))

        use = (
            specialize
            if type(uneven[0]) is PerExampleChoice
            else lambda f, x: containers.reading(x, f)
        )
        return iteration.as_iterator(use(given, uneven[0]))

    def adapted(value: Any) -> Any:
        is_function = callable(value) and not hasattr(type(value), "__iter__")
        return Converted(value) if is_function else iterable(value)

    named = {key: adapted(x) if callable(x) else x for key, x in kwargs.items()}
    return new(function(*(x if per_example.is_scalar(x) else adapted(x) for x in args), **named))


def _mapped(function: Any, /, *sources: Any) -> Any:
    if len(sources) == 1 and _may_branch(sources[0]):
        return C.callee(py_builtins.mapped)(function, iteration.started(sources[0]))
    return new(map(Converted(function), *map(iterable, sources)))


def _extreme(function: Any, beats: Any, /, *args: Any, **kwargs: Any) -> Any:
    key, has_default = kwargs.get("key"), "default" in kwargs
    if not args or set(kwargs) - {"key", "default"} or (has_default and len(args) > 1):
        return function(*args, **kwargs)
    items = args if len(args) > 1 else _list(args[0])
    if key is None and items and all(map(per_example.is_scalar, items)):
        return pure(function, *items) if len(items) > 1 else items[0]
    found = C.callee(py_builtins.extreme)(items, key, beats)
    return specialize(lambda x: x[0] if x else function([], **kwargs), found)


def _sum(items: Any, /, start: Any = 0) -> Any:
    items = _list(items)
    if per_example.is_data((items, start)) or isinstance(start, str | bytes | bytearray):
        return pure(sum, items, start)  # Newer versions of Python round it otherwise than `+`.
    return C.callee(py_builtins.total)(items, start)


def _sorted(items: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    def ordered(items: list[Any]) -> Any:
        keys = items if key is None else [C.callee(key)(x) for x in items]
        keys = list(map(foreign.as_number, keys))
        if per_example.is_data(keys, bytes):
            order = pure(_order, keys, reverse)
        else:
            is_less = lambda i, j: -bool(to_bool(operators.binary(operator.lt, keys[i], keys[j])))  # noqa: E731
            order = sorted(range(len(keys)), key=functools.cmp_to_key(is_less), reverse=reverse)
        return new([C.item(items, i) for i in order])

    return containers.reading(_list(items), ordered)


def _order(keys: list[Any], reverse: bool) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


def _reduce(function: Any, items: Any, /, *start: Any) -> Any:
    items = items if start else iteration.as_iterator(items)
    first = start or tuple(itertools.islice(iterable(items), 1))
    if len(first) != 1:
        return functools.reduce(function, (), *start)  # Raises Python's own error.
    return C.callee(py_builtins.reduce)(function, items, *first)


def _range(*args: Any) -> Any:
    return specialize(
        range, *(x if type(x) is int else _via_method(operator.index, x) for x in args)
    )


def loop_range(function: Any, /, *args: Any) -> Any:
    """`range(...)` as the iterable of a `for`, where its bounds may differ between examples."""
    if function is not range or not 1 <= len(args) <= 3:
        return C.callee(function)(*args)
    bounds = [x if type(x) is int else _via_method(operator.index, x) for x in args]
    start, stop, step = [0, *bounds, 1] if len(args) == 1 else [*bounds, 1][:3]
    if type(step) is int and step and PerExampleScalar in map(type, bounds):
        return Range(start, stop, step)
    return specialize(range, *bounds)


# ---- The stack


def _locals(function: Any, /, *args: Any) -> Any:
    """`locals()`, `vars()` and `dir()`, without the variables of converted code."""
    if args:
        return specialize(partial(_of_object, function), *args)
    own = {key: x for key, x in sys._getframe(1).f_locals.items() if not key.startswith(".")}
    if PerExampleChoice in map(type, own.values()):
        containers.partial_dicts.add(id(own))
    return containers.settled(new(own), lambda: new(sorted(own))) if function is dir else own


def _of_object(function: Any, value: Any) -> Any:
    if function is vars and attributes_of(value) is not None:
        return access.attribute(value, "__dict__")
    if (own := trust.special_method(value, "__dir__")) is not None and function is dir:
        return _sorted(own())
    return containers.settled(attributes_of(value) or {}, partial(C.retried, function, value))


def _reads_stack(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = active()
    run.hit_unconvertible = True
    reason = f"{function.__name__} reads the stack, where converted code has other frames"
    run.regroup(reason, "Pass the callee what it looks for")


def _evaluates(
    function: Any, source: Any, namespace: Any = None, /, *rest: Any, **more: Any
) -> Any:
    """`eval` and `exec`."""
    active().unconverted(f"{function.__name__} runs code that cannot be converted")
    if namespace is None:
        caller = sys._getframe(1)
        namespace, rest = (
            caller.f_globals,
            rest if any(x is not None for x in rest) else (caller.f_locals,),
        )
    return function(source, namespace, *rest, **more)


# ---- Tensors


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


overload(_via_method, int, float, complex, abs, str, repr, ascii, hash, round, operator.index)
overload(_type_query, callable)
overload(set_of, set, frozenset)
overload(_structural, zip, itertools.chain, itertools.count, itertools.islice, itertools.product)
overload(_structural, itertools.chain.from_iterable, itertools.zip_longest)
overload(pure, ord, chr, bin, hex, divmod, pow)
overload(foreign.output, print, warnings.warn)
overload(_holds, slice, object, partial, property, staticmethod, classmethod, types.MethodType)
overload(_holds, itertools.repeat, traceback.format_stack, traceback.print_stack)
overload(_refers, super, weakref.ref, weakref.proxy)
overload(_locals, locals, vars, dir)
overload(_reads_stack, sys._getframe, inspect.currentframe, inspect.stack)
overload(_evaluates, eval, exec)
calls.KNOWN |= {
    globals: globals,
    typing.cast: lambda typ, val: val,
    sys.exc_info: sys.exc_info,
    bool: lambda value=False, /: to_bool(value),
    len: _length,
    type: _type,
    isinstance: _isinstance,
    issubclass: lambda kind, kinds, /: specialize(lambda x: _is_among(issubclass, x, kinds), kind),
    id: partial(specialize, _id),
    format: operators.formatted,
    list: _list,
    tuple: _tuple,
    dict: _dict,
    range: _range,
    iter: _iter,
    next: _next,
    reversed: _reversed,
    enumerate: _enumerate,
    map: _mapped,
    filter: lambda keeps, items, /: C.callee(py_builtins.filtered)(keeps, iteration.started(items)),
    sorted: _sorted,
    sum: _sum,
    min: partial(_extreme, min, operator.lt),
    max: partial(_extreme, max, operator.gt),
    any: Converted(py_builtins.any_of),
    all: Converted(py_builtins.all_of),
    functools.reduce: _reduce,
    getattr: access.get_attribute,
    hasattr: access.has_attribute,
    setattr: access.set_attribute,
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
