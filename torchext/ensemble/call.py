"""One call of an ensemble: lends each member its tensors, and keeps what `forward` assigns."""

from collections.abc import Iterator
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils._named_member_accessor import _MISSING

from torchext._native import C
from torchext.ensemble import state
from torchext.transforms.value import trees


class Call:
    """`attributes` are the names of the plain attributes that `state.is_variable` accepted."""

    def __init__(self, stacked: nn.Module, size: int, attributes: set[str]) -> None:
        self.module = stacked
        self.size = size
        self.attributes = attributes
        self.modules = dict(stacked.named_modules())
        self._tables: list[dict[str, Any]] = [
            table
            for m in self.modules.values()
            for table in (m._parameters, m._modules, m._buffers, vars(m))
        ]
        self._before = list(map(dict.copy, self._tables))
        self._parameters: dict[str, Any] = {}
        self._variables: dict[str, Any] = {}
        for prefix, module in self.modules.items():
            for table, found in (
                (module._parameters, self._parameters),
                (module._buffers, self._variables),
            ):
                for key, tensor in table.items():
                    if tensor is not None:
                        found[state.joined(prefix, key)] = tensor
        for name in sorted(attributes):
            prefix, _, key = name.rpartition(".")
            if prefix in self.modules and key in vars(self.modules[prefix]):
                self._variables[name] = vars(self.modules[prefix])[key]
        # What is mapped. The first entry gives vmap the size, should a member have no tensors.
        self.tensors: dict[str, Tensor] = {"": torch.empty(size, 0)}
        self._labels: dict[int, str] = {}
        for name, value in (self._parameters | self._variables).items():
            if isinstance(value, Tensor):
                self._map(name, value)
            else:
                for i, tensor in enumerate(trees.tensors_in(value)):
                    self._map(f"{name}[{i}]", tensor)
        self._has_run = False
        self._assigned: set[str] = set()
        self._aliases: dict[str, list[str | None]] = {}
        self._new_buffers: set[str] = set()
        self._objects: dict[int, Any] = {}

    def _map(self, label: str, tensor: Tensor) -> None:
        # Tied names must get the same wrapper.
        if self._labels.setdefault(id(tensor), label) is label:
            self.tensors[label] = tensor

    def _own(self, value: Any, own: dict[str, Tensor]) -> Any:
        if isinstance(value, Tensor):
            return own[self._labels[id(value)]]
        return trees.map_tensors(lambda x: own[self._labels[id(x)]], value)

    def _place(self, name: str) -> tuple[dict[str, Any], str]:
        prefix, _, key = name.rpartition(".")
        module = self.modules[prefix]
        is_buffer = key in module._buffers or name in self._new_buffers
        return module._buffers if is_buffer else vars(module), key

    def begin(self, own: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Starts a run. Returns the tensors to swap in, and the containers that it has set."""
        if self._has_run:
            self.restore()
        self._has_run = True
        given, containers = {}, {}
        for name, value in (self._parameters | self._variables).items():
            if isinstance(value, Tensor):
                given[name] = own[self._labels[id(value)]]
            else:
                table, key = self._place(name)
                table[key] = containers[name] = self._own(value, own)
        return given, containers

    def end(self, own: dict[str, Tensor], after: dict[str, Any], output: Any) -> Any:
        """What the run returns: the output, and the values that `keep` needs stacked."""
        for name, tensor in self._parameters.items():
            if after[name] is not own[self._labels[id(tensor)]]:
                raise _changed_structure(name)
        assigned = self._changes()
        now, whole = {}, self._has_every_member(own[""])
        for name, value in self._variables.items():
            now[name] = after[name] if name in after else assigned.pop(name, value)
            if not _identical(now[name], self._own(value, own)):
                assigned[name] = now[name]
        self._assigned.update(assigned)
        self._note_aliases(own, now | assigned if assigned or not whole else {})
        if whole:
            return output, assigned
        # Other runs may assign others, and all must return the same names.
        return self._with_first_objects((output, dict(sorted((now | assigned).items()))))

    def _note_aliases(self, own: dict[str, Tensor], values: dict[str, Any]) -> None:
        """vmap returns a copy of an input, and the copy of a parameter would not be trained."""
        labels = {id(tensor): label for label, tensor in own.items()} if values else {}
        for name, value in values.items():
            found = [labels.get(id(x)) for x in trees.tensors_in(value)]
            earlier = self._aliases.get(name, found)
            self._aliases[name] = [a if a == b else None for a, b in zip(found, earlier)]

    def _with_first_objects(self, result: Any) -> Any:
        """vmap passes on an object that it cannot stack, provided all runs return the same one.

        One with a member's tensors inside raises when those are used, so the first run's will do.
        """
        leaves, structure = trees.flatten(result)
        places = [i for i, x in enumerate(leaves) if not isinstance(x, Tensor) and _hides_rows(x)]
        for i in places:
            leaves[i] = self._objects.setdefault(i, leaves[i])
        return trees.unflatten(structure, leaves) if places else result

    def _has_every_member(self, roster: Tensor) -> bool:
        if torch.compiler.is_compiling():
            return False
        level = C.level_of(roster)
        return isinstance(level, C.VmapLevel) and level.batch_size == self.size

    def _is_unchanged(self) -> bool:
        now, before = (
            chain.from_iterable(map(dict.values, x)) for x in (self._tables, self._before)
        )
        same_sizes = list(map(len, self._tables)) == list(map(len, self._before))
        return same_sizes and all(map(is_, now, before))

    def _changes(self) -> dict[str, Any]:
        """Apart from those to the tensors that `functional_call` has put back."""
        found: dict[str, Any] = {}
        if self._is_unchanged():
            return found
        owners = (owner for owner in self.modules.items() for _ in range(4))
        for (prefix, module), table, before in zip(owners, self._tables, self._before):
            for key in before | table:
                value = table.get(key, _MISSING)
                if value is not before.get(key, _MISSING) and not state.is_cache(module, key):
                    if table is module._parameters or table is module._modules:
                        raise _changed_structure(state.joined(prefix, key))
                    found[state.joined(prefix, key)] = value
                    if table is module._buffers:
                        self._new_buffers.add(state.joined(prefix, key))
        return found

    def restore(self) -> None:
        """Takes back all that a run has put in the modules."""
        if not self._is_unchanged():
            for table, before in zip(self._tables, self._before):
                table.clear()
                table.update(before)

    def keep(self, returned: dict[str, Any]) -> None:
        for name, value in returned.items():
            if name in self._assigned:
                table, key = self._place(name)
                if value is _MISSING:
                    table.pop(key, None)
                    continue
                table[key] = self._with_aliases(value, iter(self._aliases[name]))
                # Of a module's tables, only that of its attributes has this key.
                if "training" in table and state.is_variable(value):
                    self.attributes.add(name)

    def _with_aliases(self, value: Any, labels: Iterator[str | None]) -> Any:
        return trees.map_tensors(lambda x: self.tensors[at] if (at := next(labels)) else x, value)


def _hides_rows(value: Any, depth: int = 3) -> bool:
    if isinstance(value, Tensor):
        level = C.level_of(value)
        return isinstance(level, C.VmapLevel) and level.peel(value)[1]
    fields = getattr(value, "__dict__", None)
    if not depth or type(fields) is not dict:
        return False
    return any(_hides_rows(leaf, depth - 1) for leaf in trees.flatten(fields)[0])


def _identical(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, Tensor):
        return a is b
    (ours, structure), (theirs, their_structure) = trees.flatten(a), trees.flatten(b)
    return structure == their_structure and all(map(is_, ours, theirs))


def _changed_structure(name: str) -> RuntimeError:
    return RuntimeError(
        f"Ensemble: forward sets the parameter or submodule {name}, which no optimizer would "
        "follow. Make it in __init__, and change it in place. If fully_shard does this, apply it "
        "to the ensemble as a whole."
    )
