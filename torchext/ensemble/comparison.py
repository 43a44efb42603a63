"""Checks that the first member, given another's tensors, computes what that one does."""

import reprlib
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils.hooks import RemovableHandle

from torchext._torch.modules import FIELDS, TABLES, children, is_optimized_module, pre_hooks
from torchext.core import errors, swaps, trees
from torchext.core.transformed import describe, overlapping
from torchext.ensemble import holders, hooks, state

HOOKS = sorted(field for field in FIELDS if "hooks" in field)
_TENSOR_FACTS = ("shape", "dtype", "device", "layout", "requires_grad")
_ATOMS = (int, float, complex, str, bytes, set, frozenset, torch.dtype, torch.device)

# Each is a name, and what to say of it in the other member and in the first.
Differences = Iterator[tuple[str, str, str]]


def checked(members: Any) -> list[nn.Module]:
    """The members as a list, or an error that says why they cannot form an ensemble."""
    one_module = isinstance(members, nn.Module) and not isinstance(members, nn.ModuleList)
    if one_module or not hasattr(members, "__iter__"):
        raise errors.TypeError(
            f"Ensemble: members must be a list of modules, not one {type(members).__name__}. "
            "Write Ensemble([make_model() for _ in range(n)])."
        )
    members = list(members)
    if not members:
        raise errors.ValueError("Ensemble: members is empty. Pass at least one module.")
    # The first is compared too, since that also finds what refers back to it.
    for i, member in enumerate(members):
        check_usable(member, f"members[{i}]")
        check_alike(members[0], member, ("members[0]", f"members[{i}]"))
    return members


def check_usable(member: Any, name: str) -> None:
    if not isinstance(member, nn.Module):
        raise errors.TypeError(
            f"Ensemble: {name} must be a torch.nn.Module, but is {describe(member)}"
        )
    for problem in _problems(member, name):
        raise errors.ValueError(f"Ensemble: {problem}")


def check_alike(first: nn.Module, other: nn.Module, names: tuple[str, str]) -> None:
    with swaps.swapped(holders.other_numbers(first, other)):
        difference = next(_Comparison(first, other, names[0]).differences(), None)
    if difference:
        name, found, wanted = difference
        raise errors.ValueError(
            f"Ensemble: {_path(names[1], name)} {found}, but {_path(names[0], name)} {wanted}. "
            "Members may differ only in the values of their tensors, and in ints and floats "
            "outside tuples."
        )


def are_equal(a: Any, b: Any, name: str = "", own: Iterable[Tensor] = ()) -> bool:
    """Compares two values by their contents. Raises if `a` refers to one of `own`."""
    return _Values(name, own).same(a, b)


def variables(member: nn.Module) -> set[str]:
    """The plain attributes of which each run can have its own, as nothing else refers to them."""
    walk = _Comparison(member, member)
    next(walk.differences(), None)
    found = set()
    for prefix, module in member.named_modules():
        for key, value in state.attributes(module).items():
            name, inner = state.joined(prefix, key), list(map(id, state.containers_in(value)))
            shared = any(walk.visits[x] > 1 for x in inner)
            if walk.captured.intersection(inner) or (shared and trees.tensors_in(value)):
                raise errors.ValueError(
                    f"Ensemble: {_path('members[0]', name)} is a container that a function or "
                    "another attribute also holds, so members cannot each have their own. Keep "
                    "it in one attribute, and read it from self."
                )
            if not shared and state.is_variable(value):
                found.add(name)
    return found


def _path(root: str, name: str) -> str:
    parts = name.split(".") if name else ()
    return root + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in parts)


def _problems(member: nn.Module, root: str) -> Iterator[str]:
    for name, module in member.named_modules():
        wrapped = (torch.jit.ScriptModule, nn.DataParallel, nn.parallel.DistributedDataParallel)
        if isinstance(module, wrapped) or is_optimized_module(module):
            yield (
                f"{_path(root, name)} is a {type(module).__name__}. Pass plain modules, and wrap "
                "or compile the ensemble."
            )
    if holders.scalar_slots(member.modules()):
        yield (
            f"{root} holds an ensemble whose members differ in a number. Keep that in a buffer, or "
            "make one ensemble of all the members."
        )
    tensors = state.named_tensors(member)
    for name, tensor in tensors.items():
        if (own := hooks.of(tensor)) and _Comparison(member, member).refers_to_a_part(own):
            yield (
                f"{_path(root, name)} has a hook that refers to the member or its tensors, which "
                "the ensemble's copy would not follow. Let it capture a clone of what it needs."
            )
        if is_lazy(tensor):
            yield f"{_path(root, name)} is not initialized yet. Call each member once first."
        if state.is_sharded(tensor):
            yield f"{_path(root, name)} is sharded. Pass plain modules, and shard the ensemble."
    # Hooks such as `weight_norm`'s compute an attribute anew before every call.
    renewed = {id(x) for _, m, x in state.tensor_attributes(member) if pre_hooks(m)}
    buffers = {id(buffer) for buffer in member.buffers()}
    lasting = {id(x): (name, x) for name, x in tensors.items() if id(x) not in renewed}
    dense = [x for _, x in lasting.values() if x.layout is torch.strided and not x.is_meta]
    aliases = overlapping(dense)
    if names := [_path(root, name) for key, (name, _) in lasting.items() if key in aliases]:
        yield (
            f"{' and '.join(names)} share memory, which their stacks would not. Tie them as one "
            "tensor, or take the view in forward."
        )
    for key, (name, tensor) in lasting.items():
        if not tensor.is_leaf and key not in buffers:
            yield (
                f"{_path(root, name)} was computed from parameters, and its copy would not follow "
                "them. Compute it in forward, or detach it."
            )


class _Comparison:
    def __init__(self, first: nn.Module, other: nn.Module, root: str = "members[0]") -> None:
        self._root = root
        self._modules = [dict(x.named_modules(remove_duplicate=False)) for x in (first, other)]
        self._tensors = [state.named_tensors(x) for x in (first, other)]
        # By the id of a part of the first member, the other's part of that name.
        self._parts: dict[int, Any] = {}
        self._own_tensors = {id(tensor) for tensor in self._tensors[0].values()}
        # The pairs are kept, so that no id is used again.
        self._seen: dict[tuple[int, int], Any] = {}
        self._name = ""
        # By id: how often each container was reached, and those that a function holds.
        self.visits: Counter[int] = Counter()
        self.captured: set[int] = set()

    def differences(self) -> Differences:
        """Take only the first: the later steps assume that the earlier ones found none."""
        firsts, others = self._modules
        yield from _name_differences(firsts, others)
        for name, module in firsts.items():
            kinds = [type_before_parametrizations(x) for x in (others[name], module)]
            if kinds[0] is not kinds[1]:
                yield name, *(f"is a {kind.__name__}" for kind in kinds)  # type: ignore[misc]
            self._parts[id(module)] = others[name]
            for table in TABLES:
                self._parts[id(vars(module)[table])] = vars(others[name])[table]
        yield from _tensor_differences(*self._tensors)
        for name in dict.fromkeys(_ties(firsts, firsts).values()):
            yield from self._setting_differences(name, firsts[name], others[name])

    def refers_to_a_part(self, value: Any) -> bool:
        self._parts = {id(module): module for module in self._modules[0].values()}
        try:
            self.same(value, value, copied=False)
        except errors.ValueError:
            return True
        return False

    def _setting_differences(self, name: str, first: nn.Module, other: nn.Module) -> Differences:
        if list(children(first)) != list(children(other)):
            yield name, f"has {list(children(other))}", f"has {list(children(first))}"
        if first.training != other.training:
            modes = [f"is in {'train' if x.training else 'eval'} mode" for x in (other, first)]
            yield name, modes[0], modes[1]
        self._name = name
        for field in HOOKS:
            hooks = [list(vars(x)[field].values()) for x in (first, other)]
            if not self.same(hooks[0], hooks[1]):
                kind = field.strip("_").replace("_", " ")
                yield name, f"has the {kind} {_show(hooks[1])}", f"has {_show(hooks[0])}"
        firsts, others = state.attributes(first), state.attributes(other)
        for key in firsts | others:
            self._name = state.joined(name, key)
            both = key in firsts and key in others
            if not both or not self._same_attribute(firsts[key], others[key]):
                sides = others, firsts
                found, wanted = (f"is {_show(x[key])}" if key in x else "is missing" for x in sides)
                yield self._name, found, "differs from it" if found == wanted else wanted

    def _same_attribute(self, a: Any, b: Any) -> bool:
        if not trees.tensors_in(a):
            return self.same(a, b)
        self.visits.update(map(id, state.containers_in(a)))
        (ours, structure), (theirs, their_structure) = trees.flatten(a), trees.flatten(b)
        return structure == their_structure and all(
            isinstance(x, Tensor) or self.same(x, y) for x, y in zip(ours, theirs)
        )

    def same(self, a: Any, b: Any, copied: bool = True) -> bool:
        """`copied` is False inside a function, which a copy of the member would share."""
        if id(a) in self._own_tensors or (id(a) in self._parts and not copied):
            raise errors.ValueError(
                f"Ensemble: {_path(self._root, self._name)} holds a function or an object that "
                "refers to the member's own tensors, so every member would use the first one's. "
                "Use a method or a submodule, which reads them from self."
            )
        if id(a) in self._parts:
            return self._parts[id(a)] is b
        if a is None or isinstance(a, _ATOMS):
            return a is b or (isinstance(b, _ATOMS) and bool(a == b or (a != a and b != b)))
        if type(a) is not type(b) or isinstance(a, type | ModuleType):
            return a is b
        if isinstance(a, state.MUTABLE):
            self.visits[id(a)] += 1
            self.captured.update(() if copied else (id(a),))
        # A handle holds the number of a hook, and the hooks themselves are compared.
        if (id(a), id(b)) in self._seen or isinstance(a, RemovableHandle):
            return True
        self._seen[id(a), id(b)] = a, b
        if isinstance(a, Tensor):
            return a is b or (a.dtype == b.dtype and a.device == b.device and torch.equal(a, b))
        if isinstance(a, FunctionType):
            return a.__code__ is b.__code__ and self.same(_captured(a), _captured(b), False)
        if isinstance(a, weakref.ref):
            return self.same(a(), b(), copied)
        if type(a) is dict:
            return self.same(list(a.items()), list(b.items()), copied)
        if type(a) in (list, tuple):
            return len(a) == len(b) and all(self.same(x, y, copied) for x, y in zip(a, b))
        try:
            recipes = _reduced(a), _reduced(b)
        except Exception:
            # Each object refuses pickling in its own way.
            return a is b
        return self.same(*recipes, copied)


class _Values(_Comparison):
    """Compares two values in one module, so that identical objects are equal."""

    def __init__(self, name: str, own: Iterable[Tensor]) -> None:
        super().__init__(nn.Module(), nn.Module())
        self._name, self._own_tensors = name, set(map(id, own))

    def same(self, a: Any, b: Any, copied: bool = True) -> bool:
        return a is b or super().same(a, b, copied)


def _reduced(value: Any) -> Any:
    """What pickle or `copy` would rebuild `value` from."""
    parts = value.__reduce_ex__(4)
    if isinstance(parts, str):
        return id(value)
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _captured(function: FunctionType) -> list[Any]:
    found: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # Not assigned yet.
            found.append(None)
    return found


def _show(value: Any) -> str:
    if isinstance(value, list) and any(map(callable, value)):
        return f"[{', '.join(map(_show, value))}]"
    if callable(value) or type(value).__repr__ is object.__repr__:
        return getattr(value, "__name__", f"a {type(value).__name__}")
    return reprlib.repr(value)


def _name_differences(firsts: dict[str, Any], others: dict[str, Any]) -> Differences:
    for name in firsts | others:
        if name not in others:
            yield name, "is missing", "exists"
        if name not in firsts:
            yield name, "exists", "is missing"
    ties = [_ties(others, firsts), _ties(firsts, firsts)]
    for name in firsts:
        if ties[0][name] != ties[1][name]:
            texts = ["is not tied" if x[name] == name else f"is tied to {x[name]}" for x in ties]
            yield name, texts[0], texts[1]


def _ties(parts: dict[str, Any], order: Iterable[str]) -> dict[str, str]:
    """For each name, the first name of the same object."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(parts[name]), name) for name in order}


def _tensor_differences(firsts: dict[str, Tensor], others: dict[str, Tensor]) -> Differences:
    yield from _name_differences(firsts, others)
    for name, first in firsts.items():
        for fact in _TENSOR_FACTS:
            found, wanted = getattr(others[name], fact), getattr(first, fact)
            if found != wanted:
                found, wanted = (list(x) if fact == "shape" else x for x in (found, wanted))
                yield name, f"has {fact} {found}", f"has {fact} {wanted}"
