"""The join of a fork: one value from the two that its sides have left. See Note [Rejoining]."""

import copy
import enum
import weakref
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchext.control.eager import per_example
from torchext.control.eager.per_example import SCALARS, TENSORS, PerExampleChoice, PerExampleScalar
from torchext.control.eager.run import DEAD, MERGE, MergeInfo, Run, Side
from torchext.core.containers import UNBOUND, contents, refill
from torchext.core.native import C

_CONTAINERS = (list, dict, deque, OrderedDict, defaultdict)
_MAX_OPTIONS = 4
# Immutable, and with no references to anything mutable.
_ATOMS = (*SCALARS, bytes, range, enum.Enum, torch.dtype, torch.device)
# The attributes that depend on a tensor's node in autograd's graph.
GRAPH_ATTRIBUTES = {"grad", "grad_fn", "is_leaf", "retain_grad", "retains_grad", "register_hook"}


def state_of(value: Any) -> Any:
    """The container that has all of `value`'s state; None if there is no such thing."""
    kind = type(value)
    if kind in _CONTAINERS:
        return value
    plain = kind.__new__ is object.__new__ and not per_example.has_slots(kind)
    return getattr(value, "__dict__", None) if plain or kind is SimpleNamespace else None


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


class Join:
    """Merges values after both subsets have closed. In each pair, the true side's is first."""

    def __init__(self, run: Run, fork: C.Fork, side: Side) -> None:
        """`side` is the one that ran first."""
        self._run, self._fork, self._side = run, fork, side
        # By the ids of their sources, which are kept alive beside them. Aliases stay aliases.
        self._merged: dict[tuple[int, int], tuple[Any, Any, Any]] = {}
        self._widened: dict[int, tuple[Any, Any]] = {}
        # For each container that was merged, the result.
        self._merged_into: dict[int, Any] = {}
        # Whether a value that we cannot see into may still refer to one of those containers.
        self._has_opaque = False

    def _refuse(self, what: str) -> NoReturn:
        reason = f"the branches leave {what}, which cannot be merged"
        self._fork.split(reason, "Have both leave values of one structure, shape and dtype")

    def _is_new(self, value: Any) -> bool:
        return self._run.is_newer(value, self._side)

    def merge(self, a: Any, b: Any) -> Any:
        if a is b:
            return a
        if known := self._merged.get((id(a), id(b))):
            return known[0]
        if a is DEAD or b is DEAD:
            return self._widen(b if a is DEAD else a, b is DEAD)
        merged = self._merge_alike(a, b) if self._can_merge(a, b) else self._make_choice(a, b)
        self._merged[id(a), id(b)] = merged, a, b
        return merged

    def merge_contents(self, a: Any, b: Any, owner: Any) -> Any:
        """Merges two states of one container, as `contents` gives them."""
        name = type(owner).__name__
        if isinstance(a, set):
            return a if a == b else self._refuse(f"a {name} with other members")
        if isinstance(a, dict):
            if _keys(a) != _keys(b):
                what = "keys" if isinstance(owner, dict) else "attributes"
                self._refuse(f"a {name} with other {what}")
            return {key: self.merge(value, b[key]) for key, value in a.items()}
        if len(a) != len(b):
            self._refuse(f"a {name} with {len(a)} items and with {len(b)}")
        return list(map(self.merge, a, b))

    def _can_merge(self, a: Any, b: Any) -> bool:
        if per_example.is_scalar(a):
            return per_example.is_scalar(b)
        if type(a) in TENSORS:
            return type(b) in TENSORS and _metadata(a) == _metadata(b) and a.layout is torch.strided
        if type(a) is not type(b):
            return False
        if isinstance(a, tuple):
            return len(a) == len(b) and (type(a) is not torch.Size or a == b)
        # Two objects from before the fork each keep their identity.
        if (first := state_of(a)) is None or not (self._is_new(a) or self._is_new(b)):
            return False
        return _structure(first) == _structure(state_of(b))

    def _record_merge(self, made: Tensor, *sources: Tensor) -> None:
        invalid = set(GRAPH_ATTRIBUTES) if made.requires_grad else set()
        for source in sources:
            earlier = self._run.merge_info(source)
            invalid.update(vars(source), earlier.invalid if earlier else ())
            if source.requires_grad != made.requires_grad:
                invalid.add("requires_grad")
            if type(source) is not Tensor:
                invalid.add("__class__")
        noncontiguous = [x for x in sources if not x.is_contiguous()] if len(sources) > 1 else []
        self._run.merges[id(made)] = MergeInfo(weakref.ref(made), invalid, noncontiguous)

    def _merge_tensors(self, a: Tensor, b: Tensor) -> Tensor:
        merged = self._fork.merge(a, b)
        if merged.grad_fn:
            merged.grad_fn.metadata[MERGE] = self._fork  # type: ignore[index]
        self._record_merge(merged, a, b)
        return merged

    def _merge_alike(self, a: Any, b: Any) -> Any:
        if isinstance(a, Tensor):
            return self._merge_tensors(a, b)
        if isinstance(a, tuple):
            return per_example.like(a, list(map(self.merge, a, b)))
        if per_example.is_scalar(a):
            return self._merge_scalars(a, b)
        is_builtin = type(a) in (*_CONTAINERS, SimpleNamespace)
        merged = copy.copy(a) if is_builtin else object.__new__(type(a))
        self._run.mark_new(merged)
        self._merged[id(a), id(b)] = merged, a, b
        held = self.merge_contents(contents(state_of(a)), contents(state_of(b)), a)
        refill(state_of(merged), held)
        for source in (a, b):
            self._freeze(source)
            earlier = self._merged_into.setdefault(id(source), merged)
            is_held = self._has_opaque or id(source) in self._widened or not self._is_new(source)
            if is_held or earlier is not merged:
                self._freeze(merged, earlier)
        return merged

    def _freeze(self, *values: Any) -> None:
        self._run.frozen.update(id(x) for value in values for x in (value, state_of(value)))

    def _merge_scalars(self, a: Any, b: Any) -> Any:
        if type(a) is type(b) is bool:
            return PerExampleScalar(self._fork.mask if a else self._fork.mask.logical_not())
        are_constants = type(a) is type(b) is not PerExampleScalar
        if are_constants and per_example.identity(a) == per_example.identity(b):
            return a
        a, b = (x if type(x) is PerExampleScalar else per_example.constant(x) for x in (a, b))
        if a.kind and a.kind is b.kind:
            return PerExampleScalar(self._fork.merge(a.tensor, b.tensor))
        a, b = self._widen(a, True), self._widen(b, False)
        mask = PerExampleScalar(self._fork.mask)
        return per_example.apply(lambda taken, x, y: x if taken else y, mask, a, b)

    def _make_choice(self, a: Any, b: Any) -> Any:
        which, ours = (a.which, a.options) if type(a) is PerExampleChoice else (0, [a])
        their_which, theirs = (b.which, b.options) if type(b) is PerExampleChoice else (0, [b])
        pairs, places = [[option, DEAD] for option in ours], []
        for option in theirs:
            free = ((i, x) for i, (x, y) in enumerate(pairs) if y is DEAD)
            alike = (i for i, x in free if x is option or self._can_merge(x, option))
            places.append(next(alike, len(pairs)))
            if places[-1] == len(pairs):
                pairs.append([DEAD, DEAD])
            pairs[places[-1]][1] = option
        if len(pairs) > _MAX_OPTIONS:
            self._refuse(f"{_describe(ours[0])} and {_describe(theirs[0])} in one variable")
        if type(their_which) is int:
            their_which = places[their_which]
        else:
            their_which = per_example.apply(places.__getitem__, self._widen(their_which, False))
        selector = self._merge_scalars(which, their_which)
        return PerExampleChoice(selector, [self.merge(*pair) for pair in pairs])

    def _widen(self, value: Any, side: bool) -> Any:
        """Extends to the whole batch a value that only the examples of `side` will use."""
        if value is DEAD or value is UNBOUND:
            return value
        if known := self._widened.get(id(value)):
            return known[0]
        wide = value
        if type(value) in TENSORS:
            wide = self._fork.widen(value, side)
            if wide is not value:
                self._record_merge(wide, value)
        elif type(value) is PerExampleScalar:
            wide = PerExampleScalar(self._fork.widen(value.tensor, side), value.table)
        elif type(value) is PerExampleChoice:
            which = self._widen(value.which, side)
            wide = PerExampleChoice(which, self._widen(tuple(value.options), side))
        elif isinstance(value, tuple):
            wide = per_example.like(value, [self._widen(item, side) for item in value])
        elif self._is_new(value) and (container := state_of(value)) is not None:
            self._widened[id(value)] = value, value
            if id(value) in self._merged_into:
                self._freeze(self._merged_into[id(value)])
            held = contents(container)
            for key in list(held) if isinstance(held, dict) else range(len(held)):
                held[key] = self._widen(held[key], side)
            refill(container, held)
        elif not isinstance(value, _ATOMS) and not self._has_opaque:
            self._has_opaque = True
            self._freeze(*self._merged_into.values())
        self._widened[id(value)] = wide, value
        return wide


def _keys(held: dict[Any, Any]) -> list[Any]:
    return [(type(key), key) for key in held]


def _structure(container: Any) -> tuple[Any, ...]:
    keys = _keys(container) if isinstance(container, dict) else len(container)
    return keys, getattr(container, "maxlen", None), getattr(container, "default_factory", None)


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.layout, tensor.is_nested or tensor.shape, tensor.dtype, tensor.device
