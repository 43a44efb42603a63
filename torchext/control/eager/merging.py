"""The join of a fork: one value from the two that its sides have left. See Note [Rejoining]."""

import copy
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchext.control.eager import per_example
from torchext.control.eager.changes import Change, Contents, Entry, Members, Order, Tail
from torchext.control.eager.per_example import TENSORS, PerExampleChoice, PerExampleScalar
from torchext.control.eager.run import DEAD, MERGE, MergeInfo, Run, Side, new
from torchext.core.containers import contents, is_same, refill
from torchext.core.native import C

_CONTAINERS = (list, dict, deque, OrderedDict, defaultdict)
_NUMBERS = (PerExampleScalar, bool, int, float)
# A choice with more options than this loses those that no example has.
_MANY_OPTIONS = 4
# The attributes that depend on a tensor's node in autograd's graph.
GRAPH_ATTRIBUTES = {"grad", "grad_fn", "is_leaf", "retain_grad", "retains_grad", "register_hook"}
# The methods that tell how a tensor lies in memory.
LAYOUT_ATTRIBUTES = {"stride", "is_contiguous", "dim_order"}
# The ids of the dicts that may have a key which only some examples have. It outlives the run, as
# those may for a backward pass. A stale id costs only a look at that dict.
partial_dicts: set[int] = set()
# `vars(value)` or None, with no `__getattribute__` of the user's run.
attributes_of = C.attributes_of


def state_of(value: Any) -> Any:
    """The container that has all of `value`'s state; None if there is no such thing."""
    kind = type(value)
    if kind in _CONTAINERS:
        return value
    plain = kind.__new__ is object.__new__ and not per_example.has_slots(kind)
    return attributes_of(value) if plain or kind is SimpleNamespace else None


def blank_like(value: Any) -> Any:
    """An object of the type of one that has a `state_of`, for that to be filled in."""
    is_builtin = type(value) in (*_CONTAINERS, SimpleNamespace)
    return copy.copy(value) if is_builtin else object.__new__(type(value))


def note_sources(run: Run, merged: Tensor, sources: Sequence[Tensor]) -> None:
    """In a loop, `merged` might be any of those tensors itself."""
    invalid = set(GRAPH_ATTRIBUTES) if merged.requires_grad else set()
    known, noncontiguous = run.objects.tensor_aliases, []
    aliases = {id(merged): weakref.ref(merged)}
    for source in sources:
        earlier = run.merge_info(source)
        invalid.update(vars(source), earlier.invalid if earlier else ())
        if source.requires_grad != merged.requires_grad:
            invalid.add("requires_grad")
        if type(source) is not Tensor:
            invalid.add("__class__")
        if not source.is_contiguous():
            noncontiguous.append(source)
            invalid.update(() if source.stride() == merged.stride() else LAYOUT_ATTRIBUTES)
        for reference in (weakref.ref(source), *known.get(id(source), ())):
            if (alias := reference()) is not None:
                aliases[id(alias)] = reference
    run.objects.merges[id(merged)] = MergeInfo(aliases[id(merged)], invalid, noncontiguous)
    group = list(aliases.values())
    known.update(dict.fromkeys(aliases, group))


class Join:
    """Merges values after both subsets have closed. In each pair, the true side's is first."""

    def __init__(self, run: Run, fork: C.Fork, side: Side) -> None:
        """`side` is the one that ran first."""
        self._run, self._fork, self._side = run, fork, side
        # By the ids of their sources, which are kept alive beside them. Aliases stay aliases.
        self._merged: dict[tuple[int, int], tuple[Any, Any, Any]] = {}
        # Whether objects that can be changed keep their identity, as options of a choice.
        self.keeps_objects = False

    def merge(self, a: Any, b: Any) -> Any:
        if a is b or b is DEAD:
            return a
        if a is DEAD:
            return b
        if known := self._merged.get((id(a), id(b))):
            return known[0]
        if type(a) in _NUMBERS and type(b) in _NUMBERS:
            merged = self._merge_scalars(a, b)
        elif self._kind_of(a) == self._kind_of(b) and self._may_copy(a, b):
            merged = self._merge_alike(a, b)
        else:
            merged = self._make_choice(a, b)
        self._merged[id(a), id(b)] = merged, a, b
        return merged

    def merge_into(self, change: Change, a: Any, b: Any) -> None:
        """Sets a place that either side has changed."""
        kind = type(change.owner)
        if type(change) is Order:
            merged = self._merge_orders(a, b, change.owner)
        elif type(change) is Tail or (type(change) is Contents and issubclass(kind, deque)):
            if per_example.is_ragged(merged := self._merge_items(a, b)):
                self._run.will_be_uneven(change.owner)
        elif type(change) is Members:
            merged = self._merge_members(a, b, change.old)
        else:
            merged = self.merge(a, b)
            if type(change) is Entry and type(merged) is PerExampleChoice:
                partial_dicts.add(id(change.table))
                if merged.is_partial:
                    self._run.will_be_uneven(change.table)
        change.left = change.old
        if merged is not change.old:
            self._run.will_change(change)
            change.set(merged)

    def _merge_members(self, a: list[Any], b: list[Any], old: list[Any]) -> list[Any]:
        ours, theirs, before = (list(map(_key_of, x)) for x in (a, b, old))
        # The second side began with a set that was filled again, and so will the join's be.
        if ours != theirs or (ours != before and not all(is_same(set(x), x) for x in (a, old))):
            what = "other members" if set(ours) != set(theirs) else "its members in another order"
            reason = f"the branches leave a set with {what}, which cannot be merged"
            self._fork.split(reason, "Make a new one in each branch")
        return a

    def _merge_orders(self, a: list[Any], b: list[Any], table: Any) -> list[Any]:
        shorter, longer = sorted((a, b), key=len)
        merged = list(dict.fromkeys([*longer, *shorter]))
        places = list(map(dict(zip(merged, range(len(merged)))).__getitem__, shorter))
        # Keys such as 1 and 1.0 are one to a dict, but not to what lists them.
        are_twins = any(
            key is not merged[i] and per_example.is_data(key) and repr(key) != repr(merged[i])
            for key, i in zip(shorter, places)
        )
        if are_twins or places != sorted(places):
            self._run.objects.unordered.add(id(table))
        return merged

    def _merge_items(self, a: list[Any], b: list[Any]) -> list[Any]:
        """Each example sees only its own side's items, so any pairing of the two is right."""
        ours, theirs = per_example.entries_of(a), per_example.entries_of(b)
        missing = [(False, DEAD)] * abs(len(ours) - len(theirs))
        shorter, longer = sorted((ours, theirs), key=len)
        at_front = shorter and shorter[-1][1] is longer[-1][1] and shorter[0][1] is not longer[0][1]
        shorter[:] = missing + shorter if at_front else shorter + missing
        entries = [(self.merge(p, q), self.merge(x, y)) for (p, x), (q, y) in zip(ours, theirs)]
        return per_example.from_entries(entries)

    def _kind_of(self, value: Any) -> object:
        """Only values of one kind can be merged."""
        kind = type(value)
        if kind in TENSORS:
            is_dense = value.layout is torch.strided and not value.is_nested
            may_copy = is_dense and not per_example.is_borrowed(value)
            return (value.shape, value.dtype, value.device) if may_copy else id(value)
        if kind is PerExampleChoice:
            return id(value)
        if per_example.is_scalar(value):
            return PerExampleScalar
        if kind in (torch.Size, bytes, range, torch.device):
            return kind, value
        if issubclass(kind, tuple):
            return (kind, len(value)) if per_example.is_rebuilt(kind) else id(value)
        if (state := state_of(value)) is None:
            return id(value)
        keys = tuple(map(_key_of, state)) if isinstance(state, dict) else len(state)
        return kind, keys, getattr(state, "maxlen", None), id(getattr(state, "default_factory", 0))

    def _may_copy(self, a: Any, b: Any) -> bool:
        """For two values of one kind."""
        if type(a) in TENSORS or per_example.is_scalar(a) or state_of(a) is None:
            return True
        # Two objects from before the fork each keep their identity.
        return not self.keeps_objects and any(self._run.is_newer(x, self._side) for x in (a, b))

    def _merge_alike(self, a: Any, b: Any) -> Any:
        if type(a) in TENSORS:
            return self._merge_tensors(a, b)
        if per_example.is_scalar(a):
            return self._merge_scalars(a, b)
        if isinstance(a, tuple) and type(a) is not torch.Size:
            return per_example.like(a, list(map(self.merge, a, b)))
        return a if state_of(a) is None else self._merge_objects(a, b)

    def _merge_tensors(self, a: Tensor, b: Tensor) -> Tensor:
        merged = self._fork.merge(a, b)
        if merged.grad_fn:
            merged.grad_fn.metadata[MERGE] = self._fork  # type: ignore[index]
        note_sources(self._run, merged, (a, b))
        return merged

    def _merge_objects(self, a: Any, b: Any) -> Any:
        merged = blank_like(a)
        self._merged[id(a), id(b)] = merged, a, b
        ours, theirs, state = state_of(a), state_of(b), state_of(merged)
        if isinstance(state, dict):
            refill(state, {key: self.merge(value, theirs[key]) for key, value in ours.items()})
            if PerExampleChoice in map(type, state.values()):
                partial_dicts.add(id(state))
        else:
            refill(state, self._merge_items(contents(ours), contents(theirs)))
        for group in ((merged, a, b), (state, ours, theirs)):
            new(group[0])
            self._run.objects.aliases.add(*group)
        if not self._run.objects.unordered.isdisjoint(map(id, (ours, theirs))):
            self._run.objects.unordered.add(id(state))
        return merged

    def _merge_scalars(self, a: Any, b: Any) -> Any:
        if a is True and b is False:
            return PerExampleScalar(self._fork.mask)
        are_constants = type(a) is type(b) is not PerExampleScalar
        if are_constants and per_example.identity(a) == per_example.identity(b):
            return a
        if (kind := per_example.held_kind(a)) and kind is per_example.held_kind(b):
            a = a.tensor if type(a) is PerExampleScalar else a
            b = b.tensor if type(b) is PerExampleScalar else b
            return PerExampleScalar(self._fork.select(a, b))
        a, b = (widened(x) if type(x) is PerExampleScalar else x for x in (a, b))
        mask = PerExampleScalar(self._fork.mask)
        return per_example.apply(lambda taken, x, y: x if taken else y, mask, a, b)

    def _make_choice(self, a: Any, b: Any) -> Any:
        which, ours = (a.which, a.options) if type(a) is PerExampleChoice else (0, [a])
        their_which, theirs = (b.which, b.options) if type(b) is PerExampleChoice else (0, [b])
        pairs, places = [[option, DEAD] for option in ours], []
        free: dict[object, list[int]] = defaultdict(list)
        for i, option in enumerate(ours):
            free[self._kind_of(option)].append(i)
        for option in theirs:
            alike = free[self._kind_of(option)]
            found = [i for i in alike if ours[i] is option or self._may_copy(ours[i], option)]
            if found:
                alike.remove(place := next((i for i in found if ours[i] is option), found[0]))
                pairs[place][1] = option
            else:
                place = len(pairs)
                pairs.append([DEAD, option])
            places.append(place)
        if isinstance(their_which, int):
            their_which = places[their_which]
        elif places != list(range(len(places))):
            their_which = per_example.apply(places.__getitem__, widened(their_which))
        selector = self._merge_scalars(which, their_which)
        if len(pairs) > _MANY_OPTIONS and type(selector) is not int:
            selector, used = per_example.cases_of(widened(selector))
            pairs = [pairs[i] for i in used]
        if type(selector) is int:
            return self.merge(*pairs[selector])
        return PerExampleChoice(selector, [self.merge(*pair) for pair in pairs])


def _key_of(key: Any) -> object:
    return (type(key), key) if per_example.is_data(key) else id(key)


def widened(scalar: PerExampleScalar) -> PerExampleScalar:
    """For all the examples of the open subset. Those that lacked it get a value that is valid."""
    return PerExampleScalar(C.Fork.widen(scalar.tensor), scalar.table)
