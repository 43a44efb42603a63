"""Iterators in converted code. Advancing one is a change that cannot be undone."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from types import GeneratorType
from typing import Any

from torch import Tensor

from torchext.control.eager import containers, per_example, py_builtins, trust
from torchext.control.eager.branches import specialize
from torchext.control.eager.per_example import PerExampleChoice, PerExampleScalar
from torchext.control.eager.run import active, new, viewing
from torchext.core.native import C

_VIEWS = [
    type(view)
    for x in (dict[Any, Any](), OrderedDict[Any, Any]())
    for view in (x.keys(), x.values(), x.items())
]
# What C can always iterate over unwatched.
PLAIN = frozenset((*_VIEWS, tuple, range, str, *per_example.TENSORS))
COLLECTIONS = PLAIN | {dict, set, frozenset}


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and type(value) not in weakref.ProxyTypes


def unwrapped(iterator: Any) -> tuple[Any, Any]:
    """The iterator itself, and its `__next__` if that is the user's Python."""
    iterator = iterator.iterator if type(iterator) is Tracked else iterator
    return iterator, trust.special_method(iterator, "__next__")


def advanced(iterator: Any, *default: Any) -> Any:
    """`next`. A converted generator may come back with a branch of its own still open."""
    iterator, own_next = unwrapped(iterator)
    if own_next is None:
        active().will_advance(iterator)
        return next(iterator, *default)
    try:
        return own_next()
    except StopIteration:
        if not default:
            raise
        return default[0]


def drained(generator: Any) -> list[Any]:
    """`list(generator)`. An item that comes from inside a branch is for its examples alone."""
    items: list[Any] = new([])
    side = (run := active()).sides[-1]
    run.will_advance(generator)
    for item in generator:
        is_for_all = run.sides[-1] is side and not per_example.is_ragged(items)
        (list.append if is_for_all else containers.append)(items, item)
    run.check_is_innermost(side)
    return items


class Tracked:
    """An iterator, for C code to advance."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def __iter__(self) -> "Tracked":
        return self

    def __next__(self) -> Any:
        return whole_step(advanced, self.iterator)

    def __getattr__(self, name: str) -> Any:
        return C.callee(getattr(self.iterator, name))


def whole_step(advance: Any, *args: Any) -> Any:
    """Advances an iterator for a caller that needs an item for each open example."""
    run = active()
    side = run.sides[-1]
    try:
        return advance(*args)
    finally:
        run.check_is_innermost(side)


def started(value: Any) -> Any:
    """`iter(value)`. A list, whose length may differ, is returned as it is."""
    kind = type(value)
    if kind is list or kind is GeneratorType:
        C.note_read(value)
        return value
    if kind in (PerExampleChoice, PerExampleScalar):
        items: list[Any] = new([])
        specialize(lambda x: C.callee(items.extend)(x), value)
        return items
    if (own := trust.special_method(value, "__iter__")) is not None:
        iterator = own()
        if type(iterator) is PerExampleChoice or per_example.is_ragged(iterator):
            return started(iterator)
        return iterator if is_iterator(iterator) else iter(_Returns(iterator))
    if not hasattr(kind, "__iter__") and trust.special_method(value, "__getitem__"):
        return C.callee(py_builtins.by_index)(value)
    if issubclass(kind, containers.CONTAINERS):
        if containers.is_uneven(value):
            return started(containers.reading(value, lambda x: new(list(x))))
        C.note_read(value)
    elif issubclass(kind, Tensor) and kind not in per_example.TENSORS:
        return new(C.callee(kind.__iter__)(value))
    iterator = iter(value)
    return iterator if iterator is value else new(iterator)


class _Returns:
    """Has Python raise its own error for an `__iter__` that returns no iterator."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __iter__(self) -> Any:
        return self._value


def is_plain_iterable(value: Any) -> bool:
    """Whether C can iterate over it to its end unwatched."""
    kind = type(value)
    if kind in PLAIN:
        return True
    if kind in containers.CONTAINERS and not containers.is_uneven(value):
        C.note_read(value)
        return True
    return False


def iterable(value: Any) -> Any:
    """What C is to iterate over in place of `value`. The examples must agree on its length."""
    if type(value) is tuple or is_plain_iterable(value):
        return value
    if type(value) is PerExampleChoice:
        return iterable(per_example.resolved(specialize(lambda x: tuple(iterable(x)), value)))
    if not any(hasattr(type(value), name) for name in ("__iter__", "__getitem__")):
        return value  # The caller has its own error for it.
    if type(source := started(value)) is not list:
        return source if type(source) is Tracked else Tracked(source)
    return [*source[:-1], *source[-1].concretize()] if per_example.is_ragged(source) else source


def for_iterator(value: Any) -> Any:
    """The same for an iterator in C, which goes through it later."""
    source = iterable(value)
    return viewing(source, iter(source)) if type(source) is list else source


def mapping(value: Any) -> Any:
    """What C is to read keys and values from in place of `value`, as for `**`."""
    if type(value) is not dict:
        if not hasattr(type(value := per_example.resolved(value)), "keys"):
            return value
        if not isinstance(value, dict) or trust.special_method(value, "__iter__"):
            value = per_example.resolved(C.callee(py_builtins.dict_of)(value))
    C.note_read(value)
    if not containers.is_uneven(value):
        return value
    return per_example.resolved(containers.settled(value, partial(_copied, value)))


def _copied(table: dict[Any, Any]) -> dict[Any, Any]:
    return new(dict(table))


def as_iterator(value: Any) -> Iterator[Any]:
    """`iter(value)`. For a list whose length differs, a generator that branches."""
    source = started(value)
    if type(source) is not list:
        return source
    return (
        C.callee(py_builtins.each_of)(source)
        if per_example.is_ragged(source)
        else viewing(source, iter(source))
    )
