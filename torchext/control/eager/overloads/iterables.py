"""Builtins that make or consume iterables."""

import functools
import itertools
import operator
import types
from functools import partial
from typing import Any

from torchext.control.eager import (
    access,
    containers,
    foreign,
    iteration,
    operators,
    per_example,
    py_builtins,
    trust,
)
from torchext.control.eager.branches import (
    specialize,
    specialize_deep,
    to_bool,
)
from torchext.control.eager.foreign import Converted, pure
from torchext.control.eager.iteration import iterable
from torchext.control.eager.loops import Range
from torchext.control.eager.overloads import values
from torchext.control.eager.per_example import (
    KINDS,
    PerExampleChoice,
    PerExampleScalar,
    is_ragged,
)
from torchext.control.eager.run import new, viewing, viewing_copy
from torchext.core.native import C

_AS_THEY_ARE = iteration.PLAIN | {int}


def list_of(items: Any = (), /) -> Any:
    if type(items) is types.GeneratorType:
        return iteration.drained(items)
    if type(items) is list or iteration.is_plain_iterable(items):
        C.note_read(items)
        return new(list(items))
    return C.callee(py_builtins.list_of)(items)


def tuple_of(items: Any = (), /) -> Any:
    if type(items) is tuple:
        return items
    return containers.reading(items, tuple) if is_ragged(items := list_of(items)) else tuple(items)


def set_of(function: Any, items: Any = (), /) -> Any:
    # Their members are not hashed again.
    if type(items) in (set, frozenset, dict) and not containers.is_uneven(items):
        return C.retried(function, C.note_read(items))
    return specialize_deep(lambda x: C.retried(function, containers.as_key(x)), list_of(items))


def dict_of(source: Any = (), /, **more: Any) -> Any:
    if type(source) is dict and not containers.is_uneven(source):
        C.note_read(source)
    elif type(source) is not tuple or source:
        made = C.callee(py_builtins.dict_of)(source)
        for key, value in more.items():
            access.set_item(made, key, value)
        return made
    return new(dict(source, **more))


def iter_of(source: Any, /, *sentinel: Any) -> Any:
    if not sentinel:
        return iteration.as_iterator(source)
    return new(iter(Converted(source) if callable(source) else source, *sentinel))


def next_of(iterator: Any, /, *default: Any) -> Any:
    if type(iterator) is PerExampleChoice:
        return specialize(lambda x: next_of(x, *default), iterator)
    if not iteration.is_iterator(iterator):
        return next(iterator, *default)
    return iteration.whole_step(iteration.advanced, iterator, *default)


def reversed_of(items: Any, /) -> Any:
    if type(items) is PerExampleChoice:
        return specialize(lambda x: list_of(reversed_of(x)), items)
    if (own := trust.special_method(items, "__reversed__")) is not None:
        return own()
    if type(items) is list and is_ragged(items):
        C.note_read(items)
        entries = per_example.entries_of(items)[::-1]
        return _over_copy(new(per_example.from_entries(entries)), items)
    is_sequence = hasattr(type(items), "__len__") and not hasattr(type(items), "__reversed__")
    if is_sequence and trust.special_method(items, "__getitem__"):
        return C.callee(py_builtins.by_index_reversed)(items)
    if not containers.is_uneven(items):
        C.note_read(items)
        return (partial(viewing, items) if type(items) is list else new)(reversed(items))
    return _over_copy(containers.reading(items, lambda x: new(list(reversed(x)))), items)


def _over_copy(items: Any, *sources: Any) -> Any:
    return viewing_copy(iteration.as_iterator(items), *sources)


def _may_branch(items: Any) -> bool:
    return type(items) in (types.GeneratorType, PerExampleChoice) or containers.is_uneven(items)


def numbered(iterable: Any, start: Any = 0) -> Any:
    if _may_branch(iterable) or type(start) in KINDS:
        return C.callee(py_builtins.numbered)(iteration.started(iterable), start)
    return new(enumerate(iteration.for_iterator(iterable), start))


def structural(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Overloads an iterator that only rearranges items, and so accepts per-example ones."""
    if not kwargs and _AS_THEY_ARE.issuperset(map(type, args)):
        return new(function(*args))
    uneven = [x for x in args if type(x) is PerExampleChoice or containers.is_uneven(x)]
    if uneven and not any(iteration.is_iterator(x) or callable(x) for x in args):

        def given(case: Any) -> Any:
            own = (case if x is uneven[0] else x for x in args)
            return list_of(structural(function, *own, **kwargs))

        sources = [x for x in args if isinstance(x, containers.CONTAINERS)]
        if type(uneven[0]) is PerExampleChoice:
            return _over_copy(specialize(given, uneven[0]), *sources, *uneven[0].options)
        return _over_copy(containers.reading(uneven[0], given), *sources)

    def adapted(value: Any) -> Any:
        is_function = callable(value) and not hasattr(type(value), "__iter__")
        return Converted(value) if is_function else iteration.for_iterator(value)

    named = {key: adapted(x) if callable(x) else x for key, x in kwargs.items()}
    return new(function(*(x if per_example.is_scalar(x) else adapted(x) for x in args), **named))


def mapped(function: Any, /, *sources: Any, **options: Any) -> Any:
    if len(sources) == 1 and not options and _may_branch(sources[0]):
        return C.callee(py_builtins.mapped)(function, iteration.started(sources[0]))
    return new(map(Converted(function), *map(iteration.for_iterator, sources), **options))


def extreme(function: Any, beats: Any, /, *args: Any, **kwargs: Any) -> Any:
    key, has_default = kwargs.get("key"), "default" in kwargs
    if not args or set(kwargs) - {"key", "default"} or (has_default and len(args) > 1):
        return function(*args, **kwargs)
    items = args if len(args) > 1 else list_of(args[0])
    if key is None and items and all(map(per_example.is_scalar, items)):
        return pure(function, *items) if len(items) > 1 else items[0]
    found = C.callee(py_builtins.extreme)(items, key, beats)
    return specialize(lambda x: x[0] if x else function([], **kwargs), found)


def sum_of(items: Any, /, start: Any = 0) -> Any:
    items = list_of(items)
    if per_example.is_data((items, start)) or isinstance(start, str | bytes | bytearray):
        return pure(sum, items, start)  # Newer versions of Python round it otherwise than `+`.
    return C.callee(py_builtins.total)(items, start)


def sorted_of(items: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    def ordered(items: list[Any]) -> Any:
        keys = items if key is None else [C.callee(key)(x) for x in items]
        keys = list(map(foreign.as_number, keys))
        if per_example.is_data(keys, bytes):
            order = pure(_order, keys, reverse)
        else:
            order = _order(list(map(functools.cmp_to_key(_compare), keys)), reverse)
        return new([C.item(items, i) for i in order])

    return containers.reading(list_of(items), ordered)


def _compare(a: Any, b: Any) -> int:
    # A sort only ever asks for `<`.
    return -bool(to_bool(operators.binary(operator.lt, a, b)))


def _order(keys: list[Any], reverse: bool) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


def reduce(function: Any, items: Any, /, *start: Any) -> Any:
    items = items if start else iteration.as_iterator(items)
    first = start or tuple(itertools.islice(iterable(items), 1))
    if len(first) != 1:
        return functools.reduce(function, (), *start)  # Raises Python's own error.
    return C.callee(py_builtins.reduce)(function, items, *first)


def range_of(*args: Any) -> Any:
    return specialize(
        range, *(x if type(x) is int else values.via_method(operator.index, x) for x in args)
    )


def loop_range(function: Any, /, *args: Any) -> Any:
    """`range(...)` as the iterable of a `for`, where its bounds may differ between examples."""
    if function is not range or not 1 <= len(args) <= 3:
        return C.callee(function)(*args)
    bounds = [x if type(x) is int else values.via_method(operator.index, x) for x in args]
    start, stop, step = [0, *bounds, 1] if len(args) == 1 else [*bounds, 1][:3]
    if type(step) is int and step and PerExampleScalar in map(type, bounds):
        return Range(start, stop, step)
    return specialize(range, *bounds)
