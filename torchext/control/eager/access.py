"""Attributes, subscripts and outer variables in converted code.

Each may call the user's Python, which must be converted too, or change an object, which must be
recorded first. See Note [Rejoining].
"""

import operator
from functools import partial
from types import FunctionType, MemberDescriptorType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from torchext._torch import modules
from torchext.control.eager import autograd, containers, foreign, numbers, per_example, trust
from torchext.control.eager.branches import specialize, specialize_choice, specialize_deep
from torchext.control.eager.changes import Contents, Entry, Field, base_of
from torchext.control.eager.containers import RESET, is_partial, will_set
from torchext.control.eager.merging import attributes_of, partial_dicts
from torchext.control.eager.per_example import (
    KINDS,
    SCALARS,
    TENSORS,
    PerExampleChoice,
    PerExampleScalar,
    PerExampleValue,
)
from torchext.control.eager.run import Run, active, new
from torchext.control.eager.trust import is_users_method, on_class, special_method
from torchext.core.containers import UNBOUND
from torchext.core.native import C

# ---- Reading attributes


def attribute(owner: Any, name: str, default: Any = UNBOUND) -> Any:
    kind = type(owner)
    if kind in TENSORS and (name == "grad" or name not in vars(owner)):
        if name == "grad":
            return autograd.grad_of(owner)
        active().check_attribute(owner, name)
        return getattr(owner, name) if default is UNBOUND else getattr(owner, name, default)
    if kind in KINDS:
        return _of_per_example(owner, name, default)
    active().reads.add(name)
    try:
        try:
            own = special_method(owner, "__getattribute__")
            found = own(name) if own else look_up(owner, name)
        except AttributeError:
            if on_class(kind, "__getattr__") is None:
                raise
            found = missing_attribute(owner, name)
    except AttributeError:
        if default is UNBOUND:
            raise
        return default
    return chosen_attribute(found, owner, name, default)


def chosen_attribute(found: Any, owner: Any, name: str, default: Any = UNBOUND) -> Any:
    """`found`, unless that stands for an attribute which only some examples have."""
    for table in _tables_of(owner) if is_partial(found) else ():
        if dict.get(table, name) is found:
            return containers.with_key(table, name, owner, partial(attribute, owner, name, default))
    return found


def own_attribute(owner: Any, name: str) -> Any:
    """`object.__getattribute__`."""
    found = C.look_up(owner, name)
    return chosen_attribute(found, owner, name) if type(found) is PerExampleChoice else found


def missing_attribute(owner: Any, name: str) -> Any:
    found = on_class(type(owner), "__getattr__")
    if found is nn.Module.__getattr__ or found is None:
        return (found or object.__getattribute__)(owner, name)
    return C.callee(trust.bound(found, owner, type(owner)))(name)


def _of_per_example(owner: Any, name: str, default: Any) -> Any:
    # These need no fork, as they compute nothing.
    is_free = name in ("shape", "dtype", "device", "ndim") or callable(getattr(Tensor, name, None))
    if (
        is_free
        and type(owner) is PerExampleChoice
        and all(type(x) in TENSORS for x in owner.options)
    ):
        return per_example.selected(owner.which, [attribute(x, name) for x in owner.options])
    if type(owner) is PerExampleScalar and name != "__class__":
        kinds = {owner.kind} if owner.kind else set(map(type, owner.table or ()))
        if len(kinds) == 1 and callable(method := getattr(kinds.pop(), name, None)):
            return partial(foreign.pure, method, owner)
    return specialize(lambda x: attribute(x, name, default), owner)


def _tables_of(owner: Any) -> list[dict[str, Any]]:
    if (table := attributes_of(owner)) is None:
        return []
    more = (table.get(x) for x in modules.TABLES) if issubclass(type(owner), nn.Module) else ()
    return [table, *(x for x in more if x is not None)]


def look_up(owner: Any, name: str) -> Any:
    """The `__getattribute__` of `owner`'s base in C, with any descriptor converted."""
    kind = type(owner)
    if kind is super and owner.__self_class__ and name != "__class__":
        bases, instance = owner.__self_class__.__mro__, owner.__self__
        for base in bases[bases.index(owner.__thisclass__) + 1 :]:
            if name in base.__dict__:
                instance = None if instance is owner.__self_class__ else instance
                return _described(base.__dict__[name], instance, owner.__self_class__)
    found = on_class(kind, name)
    is_class = issubclass(kind, type)
    if found is not None and _is_described(found):
        is_data = any(hasattr(type(found), x) for x in ("__set__", "__delete__"))
        own = on_class(owner, name) if is_class else (attributes_of(owner) or {}).get(name)
        if is_data or own is None:
            return _described(found, owner, kind)
    elif is_class and not hasattr(type(found), "__set__"):
        if _is_described(own := on_class(owner, name)):
            return _described(own, None, owner)
    elif issubclass(kind, Tensor) and hasattr(type(found), "__set__"):
        return (
            autograd.grad_of(owner) if name == "grad" else numbers.call(found.__get__, (owner,), {})
        )
    elif kind is ModuleType and name not in (table := vars(owner)) and "__getattr__" in table:
        return foreign.call(getattr, owner, name)  # It only imports.
    methods: Any = (x.__getattribute__ for x in kind.__mro__)
    return next(x for x in methods if not is_users_method(x))(owner, name)


def _is_described(found: Any) -> bool:
    """Whether reading it through an instance may run Python."""
    return isinstance(found, property) or is_users_method(on_class(type(found), "__get__"))


def _described(found: Any, instance: Any, kind: type) -> Any:
    is_property = on_class(type(found), "__get__") is property.__get__
    if is_property and instance is not None and found.fget is not None:
        return C.callee(found.fget)(instance)
    return trust.bound(found, instance, kind)


def get_attribute(owner: Any, name: Any, /, *default: Any) -> Any:
    if type(name) is not str:
        is_valid = type(name) in KINDS or isinstance(name, str)
        use = lambda x: get_attribute(owner, str(x), *default)  # noqa: E731
        return specialize(use, name) if is_valid else getattr(owner, name, *default)
    if not default:
        return C.attribute(owner, name)
    # An error is for all the open examples only where those cannot differ in having it.
    if (
        type(owner) in KINDS
        or id(attributes_of(owner)) in partial_dicts
        or _is_uneven_module(owner)
    ):
        return attribute(owner, name, *default)
    side = active().sides[-1]
    try:
        return C.attribute(owner, name)
    except AttributeError:
        active().check_is_innermost(side)
        return default[0]


def _is_uneven_module(owner: Any) -> bool:
    is_module = partial_dicts and issubclass(type(owner), nn.Module)
    return bool(is_module) and not partial_dicts.isdisjoint(map(id, _tables_of(owner)))


def has_attribute(owner: Any, name: Any, /) -> Any:
    if type(owner) is PerExampleChoice:
        return specialize_choice(lambda x: has_attribute(x, name), owner)
    found = get_attribute(owner, name, missing := object())
    if type(found) is not PerExampleChoice:
        return found is not missing
    return per_example.selected(found.which, [x is not missing for x in found.options])


# ---- Changing attributes


def set_attribute(owner: Any, name: Any, value: Any, /) -> None:
    if type(owner) in KINDS or type(name) in KINDS:
        return specialize(lambda x, y: set_attribute(x, y, value), owner, name)
    found = on_class(type(owner), "__setattr__")
    if found is object.__setattr__ and on_class(type(owner), name) is None:
        if (table := attributes_of(owner)) is not None:
            _will_store(table, name, owner)
        return found(owner, name, value)
    is_plain = not is_users_method(found) and found.__name__ == "__setattr__"
    if is_plain or found is nn.Module.__setattr__:
        return set_plainly(owner, name, value, partial(found, owner))
    C.callee(trust.bound(found, owner, type(owner)))(name, value)


def delete_attribute(owner: Any, name: Any, /) -> None:
    if type(owner) in KINDS or type(name) in KINDS:
        return specialize(delete_attribute, owner, name)
    C.callee(trust.bound(on_class(type(owner), "__delattr__"), owner, type(owner)))(name)


def set_plainly(owner: Any, name: str, value: Any, store: Any = None) -> None:
    """`store` is the `__setattr__` of `owner`'s base in C, or that of modules."""
    store = store or partial(object.__setattr__, owner)
    found = on_class(type(owner), name)
    if (setter := _setter(found, "__set__", "fset")) is not None:
        setter(owner, value)
        return None
    is_tensor = issubclass(type(owner), Tensor)
    if is_tensor and name == "grad":
        return autograd.set_grad(owner, value)
    if is_tensor and name == "requires_grad" and attribute(owner, name) is value:
        return None
    if not _will_change(owner, name, found):
        value = per_example.concretize(value)
    elif issubclass(type(owner), nn.Module) and type(value) in KINDS:
        # A module would refuse it for a buffer.
        store = next((x.__setitem__ for x in _tables_of(owner)[1:] if name in x), store)
    store(name, value)


def delete_plainly(owner: Any, name: str, delete: Any) -> None:
    found = on_class(type(owner), name)
    if (deleter := _setter(found, "__delete__", "fdel")) is not None:
        deleter(owner)
        return

    def remove() -> None:
        _will_change(owner, name, found, reorders=True)
        delete(name)

    containers.with_key(attributes_of(owner) or {}, name, owner, remove)


def _setter(found: Any, method: str, part: str) -> Any:
    if found is None or type(found) is FunctionType:
        return None
    if (own := special_method(found, method)) is None and isinstance(found, property):
        return getattr(found, part) and C.callee(getattr(found, part))
    return own


def _will_store(table: dict[str, Any], name: str, owner: Any, reorders: bool = False) -> None:
    run = active()
    # The examples that lack it will have it last.
    if id(table) in partial_dicts and is_partial(table.get(name)) and next(reversed(table)) != name:
        run.objects.unordered.add(id(table))
    will_set(run, table, name, owner, reorders)


def _will_change(owner: Any, name: str, found: Any, reorders: bool = False) -> bool:
    """Records the change, and returns whether the attribute can hold a per-example value."""
    run, kind = active(), type(owner)
    is_described = hasattr(type(found), "__set__")
    if not is_described and (tables := _tables_of(owner)):
        if issubclass(kind, Tensor):
            run.check_is_unaliased(owner)
        for table in tables:
            _will_store(table, name, owner, reorders and name in table)
        return True
    is_slot = type(found) is MemberDescriptorType and per_example.has_slots(kind)
    if is_slot or (issubclass(kind, type) and not is_described):
        run.will_change(Field(owner, name))
        return True
    if issubclass(kind, Tensor):
        run.check_attribute(owner, name)
        will_change_tensor(owner, f"sets `{name}` of")
    elif run.records(owner):
        run.abandon_if_in_branch(f"sets an attribute of a {kind.__name__}")
    return False


def will_change_tensor(tensor: Tensor, how: str) -> None:
    active().check_is_unaliased(tensor)
    if C.predates_branch(tensor):
        active().abandon_if_in_branch(f"{how} a tensor from before it")


def will_change_attributes(owner: Any) -> None:
    """Before trusted code changes any of them."""
    if (run := active()).records(owner):
        run.abandon_if_in_branch(f"changes a {type(owner).__name__} from before it")


class _Place:
    """Stands for an owner in an assignment or a `del`. `is_sum` is for `+=` and `-=`."""

    __slots__ = ("_is_sum", "_old", "_owner")

    def __init__(self, owner: Any, is_sum: bool = False) -> None:
        self._owner, self._is_sum = owner, is_sum

    def _read_unnoticed(self, get: Any, key: Any, mark: Any) -> Any:
        """A running total is only added to, and so no example's result depends on it."""
        reads = active().reads
        was_read = mark in reads
        self._old = get(self._owner, key)
        if self._is_sum and not was_read and per_example.is_scalar(self._old):
            reads.discard(mark)
        return self._old

    def _note_write(self, run: Run, key: tuple[int, Any], mark: Any, value: Any) -> None:
        """See `outside.py`."""
        if type(value) is list and not value:
            run.stored_empty[id(value)] = value
        if self._is_sum:
            run.writes.setdefault(key, (mark, self._old))
        elif run.writes.get(key) is not RESET:
            is_reset = key not in run.writes and run.reads.isdisjoint((mark, key[0]))
            run.writes[key] = RESET if is_reset and not run.innermost_branch() else None


def _only_stores(kind: type, name: Any) -> bool:
    """Whether setting that attribute does no more than put the value in a table or a slot."""
    return (
        on_class(kind, "__setattr__") is object.__setattr__
        and type(name) is str
        and type(on_class(kind, name)) in (NoneType, MemberDescriptorType)
        and not issubclass(kind, (Tensor, PerExampleValue))
    )


class Attributes(_Place):
    """`Attributes(x)["name"]` replaces `x.name`."""

    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        return self._read_unnoticed(C.attribute, name, name)

    def __setitem__(self, name: str, value: Any) -> None:
        owner, run, kind = self._owner, active(), type(self._owner)
        if kind in TENSORS and name == "grad":
            return autograd.set_grad(owner, value)
        is_even = not partial_dicts or id(attributes_of(owner)) not in partial_dicts
        if is_even and _only_stores(kind, name) and not run.records(owner):
            return setattr(owner, name, value)
        if kind not in KINDS and type(name) is str and not run.is_newer(owner, run.sides[0]):
            table = attributes_of(owner)
            self._note_write(run, (id(owner if table is None else table), name), name, value)
        set_attribute(owner, name, value)

    def __delitem__(self, name: str) -> None:
        delete_attribute(self._owner, name)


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


def item(owner: Any, key: Any, /) -> Any:
    kind = type(owner)
    if kind in KINDS:
        if kind is PerExampleScalar and per_example.is_data(key):
            return foreign.pure(operator.getitem, owner, key)
        return specialize(lambda x: item(x, key), owner)
    if kind not in TENSORS and (method := special_method(owner, "__getitem__")) is not None:
        return method(key)
    if issubclass(kind, Tensor):
        return numbers.call(operator.getitem, (owner, _as_index(key)), {})
    if kind is list and type(key) is int and key >= 0 and not per_example.is_ragged(owner):
        return C.note_read(owner)[key]
    if issubclass(kind, dict):
        return containers.call_method(base_of(owner).__getitem__.__get__(owner), key)
    if issubclass(kind, type) and not hasattr(kind, "__getitem__"):
        return (
            C.callee(own)(key)
            if (own := attribute(owner, "__class_getitem__", None))
            else owner[key]
        )
    if kind is list and type(key) is int and key < 0:
        is_own = per_example.is_ragged(owner) or -key <= containers.appended_count(owner)
        if is_own and (last := containers.last_items(owner, -key)):
            return last[0]
    if issubclass(kind, containers.CONTAINERS):
        return containers.reading(owner, lambda items: _element(items, key))
    return _element(owner, key)


def _element(items: Any, key: Any) -> Any:
    if type(key) is int:
        return items[key]
    if isinstance(items, list | tuple):
        key = C.callee(operator.index)(key) if hasattr(type(key), "__index__") else key
        if type(key) is PerExampleScalar and all(isinstance(x, SCALARS) for x in items):
            return per_example.apply(items.__getitem__, key)

    def get(key: Any) -> Any:
        for leaf in per_example.leaves_of(key):
            trust.check_methods(leaf, "__index__")
        return C.retried(operator.getitem, items, key)

    return specialize_deep(get, key)


class Items(_Place):
    """`Items(x)[key]` replaces `x[key]`."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self._owner, dict) and type(key) in SCALARS:
            return self._read_unnoticed(C.item, key, id(self._owner))
        self._is_sum = False
        return C.item(self._owner, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        owner, run = self._owner, active()
        if (
            isinstance(owner, dict)
            and type(key) in SCALARS
            and not run.is_newer(owner, run.sides[0])
        ):
            self._note_write(run, (id(owner), key), id(owner), value)
        set_item(owner, key, value)

    def __delitem__(self, key: Any) -> None:
        delete_item(self._owner, key)


def set_item(owner: Any, key: Any, value: Any, /) -> None:
    if isinstance(owner, Tensor) and not special_method(owner, "__setitem__"):
        if type(value) is PerExampleScalar and value.kind and owner.is_floating_point():
            value = numbers.as_tensor(value, owner.dtype, owner.device)
        return numbers.call(operator.setitem, (owner, _as_index(key), value), {})
    _change_item(operator.setitem, owner, key, value)


def delete_item(owner: Any, key: Any, /) -> None:
    _change_item(operator.delitem, owner, key)


def _change_item(change: Any, owner: Any, key: Any, *value: Any) -> None:
    kind = type(owner)
    if kind in KINDS:
        again = set_item if value else delete_item
        return specialize(lambda x: again(x, key, *value), owner)
    if (found := on_class(kind, f"__{change.__name__}__")) is None:
        return change(owner, key, *value)  # Raises Python's own error.
    if value and containers.store(owner, key, *value):
        return None
    key = foreign.as_integer(key) if issubclass(kind, list) else key
    C.callee(trust.bound(found, owner, kind))(key, *value)


# ---- Variables


def will_assign(variable: FunctionType, name: str, value: Any = None) -> Any:
    """Before a nonlocal or a global is bound or deleted. `variable` is a lambda that reads it."""
    if variable.__closure__:
        active().will_change(Contents(variable.__closure__[0]))
    else:
        active().will_change(Entry(variable.__globals__, name, variable.__globals__))
    return value


def new_cells(variables: FunctionType) -> None:
    for cell in variables.__closure__ or ():
        new(cell)


def if_bound(value: Any) -> Any:
    return value.concretize() if is_partial(value) else value
