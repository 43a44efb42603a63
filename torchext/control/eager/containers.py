"""Lists, deques, dicts and sets in converted code. Examples may differ in what those hold.

A list whose length differs ends in `OptionalItems`. A key that only some examples have holds a
choice with an `UNBOUND` option. Both keep their identity, so that every alias sees them.
"""

import contextlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from torchext.control.eager import per_example, trust
from torchext.control.eager.branches import Thunk, by_cases, specialize, specialize_deep
from torchext.control.eager.changes import Contents, Entry, Members, Order, Tail, base_of
from torchext.control.eager.merging import partial_dicts
from torchext.control.eager.per_example import (
    KINDS,
    OptionalItems,
    PerExampleChoice,
    is_ragged,
)
from torchext.control.eager.run import Run, active, new, viewing, viewing_copy
from torchext.core.containers import UNBOUND, contents
from torchext.core.native import C

CONTAINERS = (list, dict, set, deque)
# Those, and the subclasses that have no Python.
KINDS_IN_C = frozenset((*CONTAINERS, OrderedDict, defaultdict))
# In `Run.writes`: every example has overwritten the place before it read it.
RESET = "reset"

_UNORDERED = (
    "a dict is used whose keys are in another order in some examples",
    "Give it all its keys before the branch",
)
_READERS = frozenset(
    """get keys values items index count copy union intersection difference symmetric_difference
    issubset issuperset isdisjoint __getitem__ __len__ __contains__ __iter__ __reversed__ __eq__
    __ne__ __repr__ __add__ __mul__ __or__ __reduce__ __reduce_ex__ __sizeof__""".split()  # noqa: SIM905
)
# Of a dict's methods, those whose first argument is the one key that they use.
_KEYED = frozenset(
    "get pop setdefault move_to_end __getitem__ __setitem__ __delitem__ __contains__".split()  # noqa: SIM905
)
_VIEWS = frozenset(["keys", "values", "items"])
_LOOKING = _VIEWS | {"get", "__contains__"}
_EXTENDING = frozenset(["__init__", "extend", "extendleft", "__iadd__"])
_INDEXED = frozenset(["pop", "insert", "__setitem__", "__delitem__"])
_COMPARING = frozenset(["index", "count", "remove", "__contains__", "__eq__", "__ne__"])


# ---- Recording changes


def will_change(container: Any, start: int = 0) -> None:
    """Before any change, or one to a list's items from `start` on. A dict may gain no key."""
    if not (run := active()).records(container):
        return
    if isinstance(container, list):
        # A loop over a long list must not copy its tail for each item.
        earlier = run.sides[-1].changes.get(id(container))
        if not (type(earlier) is Tail and earlier.start <= start):
            run.record(Tail(container, start))
    elif isinstance(container, dict):
        for change in (
            Order(container),
            *(Entry(container, x, container) for x in dict.keys(container)),
        ):
            run.record(change)
    else:
        run.record((Members if isinstance(container, set) else Contents)(container))


@contextlib.contextmanager
def changing(held: list[Any]) -> Iterator[None]:
    """Around C code that may change those containers in any way."""
    run = active()
    keys = [(x, set(dict.keys(x))) for x in held if isinstance(x, dict) and run.records(x)]
    for container in held:
        will_change(container)
    try:
        yield
    finally:
        for table, before in keys:
            for key in dict.keys(table) - before:
                (change := Entry(table, key, table)).old = UNBOUND
                run.record(change)


def will_set(run: Run, table: dict[Any, Any], key: Any, owner: Any, reorders: bool = False) -> None:
    if run.records(owner):
        run.record(Entry(table, key, owner))
        is_recorded = id(table) in run.sides[-1].changes
        if not is_recorded and (reorders or not dict.__contains__(table, key)):
            run.record(Order(table))


# ---- Members that differ


def partial_keys(table: dict[Any, Any]) -> list[Any]:
    entries = dict.items(table) if id(table) in partial_dicts else ()
    return [key for key, value in entries if is_partial(value)]


def is_partial(value: Any) -> bool:
    return type(value) is PerExampleChoice and value.is_partial


def is_uneven(value: Any) -> bool:
    """Whether it is a container in which the examples have different members."""
    if not issubclass(type(value), dict):
        return is_ragged(value)
    is_partial = id(value) in partial_dicts and bool(partial_keys(value))
    return is_partial or id(value) in active().objects.unordered


def check_order(value: Any) -> None:
    """Before C is given `value`, and may go through any dict or attributes in it."""
    unordered, waiting, seen = active().objects.unordered, [value], {}
    while unordered and waiting:
        if id(each := waiting.pop()) in unordered:
            active().regroup(*_UNORDERED)
        if id(each) not in seen:
            seen[id(each)] = each
            is_namespace = isinstance(each, SimpleNamespace)
            waiting += [vars(each)] if is_namespace else per_example.members_of(each) or ()


def with_key(table: dict[Any, Any], key: Any, owner: Any, use: Thunk) -> Any:
    """Calls `use` in subsets where all the examples have `key`, or none has."""
    if id(table) not in partial_dicts or not is_partial(choice := dict.get(table, key)):
        return use()

    def given(value: Any) -> Any:
        will_set(active(), table, key, owner, reorders=value is UNBOUND)
        Entry(table, key, owner).set(value)
        return with_key(table, key, owner, use)

    return by_cases(*per_example.cases_of(choice), given)


def settled(container: Any, use: Thunk) -> Any:
    """Calls `use` in subsets where `container` has the same members in all the examples."""
    if isinstance(container, dict):
        if id(container) in active().objects.unordered:
            active().regroup(*_UNORDERED)
        keys = partial_keys(container)
        again = partial(settled, container, use)
        return with_key(container, keys[0], container, again) if keys else use()
    if not is_ragged(container):
        return use()

    def given(items: list[Any]) -> Any:
        _replace_last(container, items)
        return use()

    which, cases = contents(container)[-1].cases()
    return by_cases(which, cases, given)


def _replace_last(sequence: Any, items: list[Any]) -> None:
    base: Any = list if isinstance(sequence, list) else deque
    will_change(sequence, base.__len__(sequence) - 1)
    base.pop(sequence)
    base.extend(sequence, items)


def _replace_all(sequence: list[Any], items: list[Any]) -> None:
    will_change(sequence)
    Tail(sequence, 0).set(items)


def reading(container: Any, use: Callable[[Any], Any]) -> Any:
    """The same for a `use` that only reads, and so may be given a copy."""
    C.note_read(container)
    if type(container) is not list or not is_ragged(container):
        return settled(container, lambda: use(container))
    which, cases = container[-1].cases()
    if len(cases) == 1:
        _replace_last(container, cases[0])
        return use(container)
    return by_cases(which, cases, lambda items: use(new([*container[:-1], *items])))


def length(container: Any) -> Any:
    C.note_read(container)
    if (
        type(container) in CONTAINERS
        and not is_ragged(container)
        and id(container) not in partial_dicts
    ):
        return len(container)
    if type(container) is not list or not is_ragged(container):
        base = next(x for x in CONTAINERS if isinstance(container, x))
        is_even = not (partial_keys(container) if base is dict else is_ragged(container))
        return base.__len__(container) if is_even else settled(container, lambda: length(container))
    which, cases = container[-1].cases()
    if len(cases) == 1:
        _replace_last(container, cases[0])
        return len(container)
    return per_example.selected(which, [len(container) - 1 + len(x) for x in cases])


# ---- Keys


def as_key(value: Any) -> Any:
    """Checks a value that C is about to hash and compare."""
    if type(value) in per_example.SCALARS:
        return value
    if type(value) in per_example.TENSORS:
        active().check_identity(value)
        return value
    if type(value) is type or type(value) is type(Tensor):
        return value
    value, run = per_example.concretize(value), active()
    for each in per_example.leaves_of(value):
        if type(each) in per_example.SCALARS:
            continue
        if type(each).__eq__ in (object.__eq__, Tensor.__eq__):
            run.check_identity(each)
        trust.check_methods(each, "__hash__", "__eq__")
    return value


def _check_comparable(*values: Any) -> None:
    run = active()
    for each in per_example.leaves_of(values):
        if type(each) not in per_example.SCALARS and type(each) not in KINDS:
            run.check_identity(each)
            trust.check_methods(each, "__eq__", "__lt__")


# ---- Methods


def append(items: list[Any], item: Any, /) -> None:
    (run := active()).check_is_uncopied(items)
    if not is_ragged(items):
        if run.records(items):
            run.record(Tail(items, list.__len__(items)))
        return list.append(items, item)
    last = list.__getitem__(items, -1)
    _replace_last(items, [OptionalItems([*last.entries, (True, item)])])


def store(container: Any, key: Any, value: Any) -> bool:
    """`container[key] = value`, if it is a plain list or dict in which no member differs."""
    run, kind = active(), type(container)
    if kind is list and type(key) is int and 0 <= key < len(container) and not is_ragged(container):
        run.check_is_uncopied(C.note_read(container))
        will_change(container, key)
    elif kind is dict and type(key) in per_example.SCALARS and id(container) not in partial_dicts:
        run.check_is_uncopied(container)
        will_set(run, container, key, container)
    else:
        return False
    container[key] = value
    return True


def last_items(items: list[Any], count: int) -> list[Any] | None:
    """The last `count` items, if every example has just those. Otherwise None."""
    entries = per_example.entries_of(items[-count:])[-count:]
    is_certain = len(entries) == count and all(has_it is True for has_it, _ in entries)
    return [item for _, item in entries] if is_certain else None


def call_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a C method of a list, a dict, a set or a deque."""
    owner, name = method.__self__, method.__name__
    if name not in _READERS:
        active().check_is_uncopied(owner)
    if isinstance(owner, dict):
        is_even = id(owner) not in partial_dicts and id(owner) not in active().objects.unordered
        if is_even and name in _LOOKING and (not args or type(args[0]) in per_example.SCALARS):
            C.note_read(owner)
            found = method(*args, **kwargs)
            return viewing(owner, found) if name in _VIEWS else found
        return _call_dict_method(method, owner, name, args, kwargs)
    if isinstance(owner, list) and not kwargs:
        if name == "append" and len(args) == 1:
            return append(owner, *args)
        if name in ("extend", "__iadd__") and len(args) == 1:
            added = C.callee(list)(args[0])
            if is_ragged(added):
                active().will_be_uneven(owner)
            start = list.__len__(owner) - is_ragged(owner)
            will_change(owner, start)
            tail = Tail(owner, start)
            entries = per_example.entries_of(tail.old) + per_example.entries_of(added)
            tail.set(per_example.from_entries(entries))
            return owner if name == "__iadd__" else None
        if name == "insert" and len(args) == 2 and type(args[0]) is int and args[0] == 0:
            will_change(owner)
            return method(*args)
    if name == "pop" and isinstance(owner, set) and active().records(owner):
        # Where it has got to is a state of the set that nothing shows.
        active().abandon_if_in_branch("pops from a set from before it")
    if name == "sort" and not args:
        ordered = C.callee(sorted)(owner, **kwargs)
        return specialize(partial(_replace_all, owner), ordered)
    if name == "clear":
        _note_reset(owner)
        will_change(owner)
        return method(*args, **kwargs)
    if isinstance(owner, set) and name not in ("add", "remove", "discard", "__contains__"):
        args = tuple(
            x if type(x) in (set, frozenset, dict) and not is_uneven(x) else C.callee(tuple)(x)
            for x in args
        )
    elif name in _EXTENDING:
        args = (*(C.callee(list)(x) for x in args[:1]), *args[1:])
    elif name == "__setitem__" and args and type(args[0]) is slice:
        args = args[0], *(C.callee(list)(x) for x in args[1:])
    return settled(owner, lambda: _call_settled(method, owner, name, args, kwargs))


def _note_reset(container: Any) -> None:
    run = active()
    if run.innermost_branch():
        C.note_read(container)  # The other examples keep what earlier ones have put there.
    elif id(container) not in run.reads:
        run.writes.setdefault(id(container), RESET)


def appended_count(items: Any) -> int:
    """How many of a list's last items the run has put there. Reading those shows no other's."""
    starts = (x.start for side in active().sides if type(x := side.changes.get(id(items))) is Tail)
    return len(items) - min(starts, default=len(items))


def _call_settled(method: Any, owner: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name in _COMPARING and not isinstance(owner, set):
        _check_comparable(args, owner)
    # What is only stored may differ. A list of items to store must have one length.
    is_last_stored = name in ("append", "appendleft", "insert", "__setitem__")
    has_items = not isinstance(owner, set) and (name in _EXTENDING or slice in map(type, args[:1]))
    keys, stored = (args[:-1], args[-1:]) if is_last_stored and not has_items else (args, ())

    def call(*keys: Any) -> Any:
        if isinstance(owner, set):
            as_key(tuple(x for x in keys if type(x) is not dict))
        is_list = isinstance(owner, list)
        pops_last = is_list and name == "pop" and not keys
        if not (pops_last and appended_count(owner) and id(owner) not in active().reads):
            C.note_read(owner)
        if name in _READERS:
            return C.retried(method, *keys, **kwargs)
        index = -1 if pops_last else keys[0] if keys and name in _INDEXED else 0
        size = list.__len__(owner) if is_list else 0
        will_change(owner, slice(index, None).indices(size)[0] if type(index) is int else 0)
        return method(*keys, *stored, **kwargs)

    if not has_items:
        return specialize_deep(call, *keys)
    if not any(map(is_ragged, keys)):
        return call(*keys)
    items = next(filter(is_ragged, keys))
    return reading(
        items,
        lambda own: _call_settled(
            method, owner, name, [own if x is items else x for x in args], kwargs
        ),
    )


def _call_dict_method(method: Any, table: Any, name: str, args: Any, kwargs: Any) -> Any:
    run = active()
    if name in _KEYED and args:
        if type(args[0]) not in per_example.SCALARS and per_example.occurs_in(args[0]):
            return specialize_deep(
                lambda key: call_method(method, key, *args[1:], **kwargs), args[0]
            )
        key = as_key(args[0])
        if name != "__setitem__":
            C.note_read(table)

        def call() -> Any:
            if name == "__getitem__" and not dict.__contains__(table, key):
                return _missing(method, table, key)
            if name not in _READERS:
                will_set(run, table, key, table, name not in ("__setitem__", "setdefault"))
            if name == "setdefault":
                _share_default(table, key, args[-1])
            return method(*args, **kwargs)

        return with_key(table, key, table, call)
    if name in ("update", "__init__", "__ior__"):
        if name == "__init__" and isinstance(table, defaultdict):
            method(*args[:1])
            args = args[1:]
        for key, value in C.callee(dict)(*args, **kwargs).items():
            # An OrderedDict stores through its subclass's `__setitem__`.
            is_virtual = isinstance(table, OrderedDict)
            C.callee((type(table) if is_virtual else dict).__setitem__)(table, key, value)
        return table if name == "__ior__" else None
    if name == "clear":
        _note_reset(table)
        will_change(table)
        return method(*args, **kwargs)

    def call_whole() -> Any:
        if name not in _READERS:
            with changing([table]):
                return method(*args, **kwargs)
        if name not in _VIEWS:
            return C.retried(method, *args, **kwargs)
        if not was_uneven:
            return viewing(table, method(*args, **kwargs))
        # A view of the dict itself would show it as it is after the join.
        copied = dict(base_of(table).items(table))
        return new(list(copied.values()) if name == "values" else getattr(copied, name)())

    C.note_read(table)
    was_uneven = is_uneven(table)
    result = settled(table, call_whole)
    return viewing_copy(result, table) if was_uneven and name in _VIEWS else result


def _missing(method: Any, table: Any, key: Any) -> Any:
    if (own := trust.special_method(table, "__missing__")) is not None:
        return own(key)
    if isinstance(table, defaultdict) and (factory := table.default_factory) is not None:
        value = C.callee(factory)()
        _share_default(table, key, value)
        C.callee(table.__setitem__)(key, value)
        return value
    return method(key)


def _share_default(table: Any, key: Any, default: Any) -> None:
    """In a loop the first example would put it into a dict from outside, for the others to find."""
    run = active()
    is_outside = not run.is_newer(table, run.sides[0]) and run.writes.get(id(table)) is not RESET
    if is_outside and isinstance(default, CONTAINERS) and not dict.__contains__(table, key):
        run.objects.created_at.pop(id(default), None)
