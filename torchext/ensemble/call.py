"""One call of an ensemble: swaps in each run's tensors, and keeps what the members assign.

A *run* is one execution of the mapped function, for all the members or for a part of them.
"""

from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchext._torch.modules import Slot, buffers, children, parameters
from torchext.control.eager.run import new
from torchext.core import errors, swap_record, swaps, trees
from torchext.core.containers import UNBOUND
from torchext.core.native import C
from torchext.ensemble import holders, state
from torchext.ensemble.parts import Part, SharedSnapshot
from torchext.ensemble.scalar_swap import ScalarSwap
from torchext.ensemble.usage import CallUsage


class Call:
    def __init__(self, members: state.Members, has_scalars: bool, inputs: Any, dims: Any) -> None:
        """`inputs` is `(args, kwargs)`, and `dims` their `in_dims`."""
        self.module, self.size, self.attributes, usage = members
        self.given = inputs, dims
        self.modules = dict(self.module.named_modules())
        slots = holders.scalar_slots(self.modules.values()) if has_scalars else []
        self.scalars = ScalarSwap(slots, self.size)
        self._frame = C.current_frame()
        self._tables: list[dict[str, Any]] = [
            table
            for m in self.modules.values()
            for table in (parameters(m), children(m), buffers(m), vars(m))
        ]
        self._before = list(map(dict.copy, self._tables))
        self._parameters: dict[str, Slot] = {}
        self._variables: dict[str, Slot] = {}
        for prefix, module in self.modules.items():
            tables = parameters(module), buffers(module)
            for table, found in zip(tables, (self._parameters, self._variables)):
                for key, tensor in table.items():
                    if tensor is not None:
                        found[state.joined(prefix, key)] = table, key, tensor
        for name in sorted(self.attributes):
            prefix, _, key = name.rpartition(".")
            if prefix in self.modules and key in (table := vars(self.modules[prefix])):
                self._variables[name] = table, key, table[key]
        # The mapped tensors. The first has the members' indices.
        self.tensors: dict[str, Tensor] = {"": torch.arange(self.size, device="cpu")}
        # The one row of each shared parameter, which is not mapped.
        self._weights: dict[str, Tensor] = {}
        self._labels: dict[int, str] = {}
        for name, (*_, value) in (self._parameters | self._variables).items():
            if isinstance(value, Tensor):
                self._map(name, value)
            else:
                for i, tensor in enumerate(trees.tensors_in(value)):
                    self._map(f"{name}[{i}]", tensor)
        self._usage = CallUsage(usage, self.tensors, self._parameters.keys())
        self._has_run = False
        self.part: Part
        self._snapshot: SharedSnapshot | None = None
        self._assigned: set[str] = set()
        self._aliases: dict[str, list[str | None]] = {}
        self._new_buffers: set[str] = set()
        self._objects: dict[int, Any] = {}

    def _map(self, label: str, tensor: Tensor) -> None:
        # Tied names must get the same wrapper.
        if self._labels.setdefault(id(tensor), label) is not label:
            return
        if tensor.requires_grad:
            state.unshare(tensor)
        if state.is_shared(tensor):
            self._weights[label] = tensor[0]
        else:
            self.tensors[label] = tensor

    def _for_run(self, value: Any) -> Any:
        """`value`, with this run's tensor in place of each stack."""
        if isinstance(value, Tensor):
            return self._own[self._labels[id(value)]]
        return trees.map_tensors(self._for_run, value)

    # ---- One run

    def begin(self, own: dict[str, Tensor], args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Returns the arguments for this run, and the record of its swap."""
        if self._has_run:
            self.restore()
            # A run that has followed its first member leaves its writes to what all share.
            level = self.part.level
            if level and level.revoke_writes(trees.tensors_in(self._unmapped())):
                C.run_in_frame(self._frame, level.undo_writes, ())
        self._has_run = True
        self.part, self._own = Part(own[""], self.size), own | self._weights
        if not self.part.is_whole:
            args, kwargs = C.run_in_frame(self._frame, self._rewind, (args, kwargs))
        self._inputs = args, kwargs
        numbers = self.scalars.swap_in(self.part)
        slots = (self._parameters | self._variables).values()
        swapped = [(table, key, self._for_run(value)) for table, key, value in slots]
        swaps.assign(swapped)
        # Converted code takes an older list for a log, which gets every member's entries.
        for value in (value for *_, value in swapped if not isinstance(value, Tensor)):
            for container in state.containers_in(value):
                new(container)
        return args, kwargs, swap_record.recorded(swapped + numbers)

    def _rewind(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self._snapshot:
            return self._snapshot.rewind(args, kwargs)
        objects = [
            value
            for prefix, module in self.modules.items()
            for key, value in state.attributes(module).items()
            if state.joined(prefix, key) not in self.attributes
        ]
        self._snapshot = SharedSnapshot(self._unmapped(), objects, self._weights.values())
        return args, kwargs

    def _unmapped(self) -> list[Any]:
        leaves, dims, _ = trees.flatten_beside(*self.given)
        return [leaf for leaf, dim in zip(leaves, dims) if dim is None]

    def end(self, get_output: Callable[[], Any]) -> Any:
        """Undoes the swap. Returns the output and the assigned values, for vmap to stack."""
        output, part = get_output(), self.part
        _check_can_be_stacked(output)
        now, assigned = {}, {}
        for name, (table, key, tensor) in self._parameters.items():
            if table.get(key) is not self._for_run(tensor):
                raise _changed_structure(name)
            table[key] = tensor
        for name, (table, key, value) in self._variables.items():
            now[name], table[key] = table.get(key, UNBOUND), value
            if not trees.are_same(now[name], self._for_run(value)):
                assigned[name] = now[name]
        self.scalars.swap_out(part)
        if not self._is_unchanged():
            assigned |= self._changes(part)
            self.restore()
        for holder, key, old in self._snapshot.changed_attributes() if self._snapshot else ():
            self.scalars.note_assignment(part, holder, key, old)
        self._assigned.update(assigned)
        self._note_aliases(now | assigned if assigned or not part.is_whole else {})
        # Other runs may assign others, and all must return the same names.
        kept = assigned if part.is_whole else dict(sorted((now | assigned).items()))
        result = output, {k: self.scalars.taken_out(part, k, value) for k, value in kept.items()}
        self._usage.add_run(part, result, self._own, self._inputs)
        return result if part.is_whole else self._with_first_objects(result)

    def _note_aliases(self, values: dict[str, Any]) -> None:
        """Notes which assigned tensors are stacks: vmap returns copies, which would not train."""
        labels = {id(tensor): label for label, tensor in self._own.items()} if values else {}
        for name, value in values.items():
            found = [labels.get(id(x)) for x in trees.tensors_in(value)]
            earlier = self._aliases.get(name, found)
            self._aliases[name] = [a if a == b else None for a, b in zip(found, earlier)]

    def _with_first_objects(self, result: Any) -> Any:
        """Replaces each object that hides batched tensors with the first run's.

        vmap returns an object that it cannot stack only if all runs return the same one. Its
        tensors raise when they are used, so any run's will do.
        """
        leaves, structure = trees.flatten(result)
        for i, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor) and _hides_batched(leaf):
                leaves[i] = self._objects.setdefault(i, leaf)
        return trees.unflatten(structure, leaves) if self._objects else result

    def _is_unchanged(self) -> bool:
        # Not a `Snapshot`, whose Python call for each table would slow every small call.
        now = chain.from_iterable(map(dict.values, self._tables))
        before = chain.from_iterable(map(dict.values, self._before))
        same_sizes = list(map(len, self._tables)) == list(map(len, self._before))
        return same_sizes and all(map(is_, now, before))

    def _changes(self, part: Part) -> dict[str, Any]:
        """What the run has set in the modules, by name. Call it after undoing the swap."""
        found: dict[str, Any] = {}
        owners = (owner for owner in self.modules.items() for _ in range(4))
        for (prefix, module), table, before in zip(owners, self._tables, self._before):
            for key in before | table:
                value, old = table.get(key, UNBOUND), before.get(key, UNBOUND)
                if value is old or state.is_cache(module, key):
                    continue
                if table is parameters(module) or table is children(module):
                    raise _changed_structure(state.joined(prefix, key))
                if table is buffers(module):
                    self._new_buffers.add(state.joined(prefix, key))
                elif self.scalars.note_assignment(part, table, key, old):
                    continue
                found[state.joined(prefix, key)] = value
        return found

    def restore(self) -> None:
        """Returns the modules to their state before the call."""
        self.scalars.restore()
        if not self._is_unchanged():
            for table, before in zip(self._tables, self._before):
                # Not cleared, since another thread may be about to call the ensemble.
                for key in table.keys() - before.keys():
                    del table[key]
                table.update(before)

    # ---- After the last run

    def commit(self, result: tuple[Any, dict[str, Any]]) -> None:
        """Stores the stacked values of what the members have assigned."""
        self._usage.watch(result)
        if self._snapshot:
            self._snapshot.finish()
        returned = {k: value for k, value in result[1].items() if k in self._assigned}
        for name, value in self.scalars.put_back(returned).items():
            prefix, _, key = name.rpartition(".")
            module = self.modules[prefix]
            is_buffer = key in buffers(module) or name in self._new_buffers
            table = buffers(module) if is_buffer else vars(module)
            if value is UNBOUND:
                table.pop(key, None)
                continue
            table[key] = self._with_aliases(name, value)
            if not is_buffer and state.is_variable(value):
                self.attributes.add(name)

    def _with_aliases(self, name: str, value: Any) -> Any:
        labels = iter(self._aliases[name])
        slots = (self._parameters | self._variables).values()
        held = {self._labels[id(x)]: x for *_, each in slots for x in trees.tensors_in(each)}
        return trees.map_tensors(lambda x: held[at] if (at := next(labels)) else x, value)


def _hides_batched(value: Any, depth: int = 3) -> bool:
    if isinstance(value, Tensor):
        level = C.level_of(value)
        return isinstance(level, C.VmapLevel) and level.peel(value)[1]
    fields = getattr(value, "__dict__", None)
    if not depth or type(fields) is not dict:
        return False
    return any(_hides_batched(leaf, depth - 1) for leaf in trees.flatten(fields)[0])


def _check_can_be_stacked(output: Any) -> None:
    """Allows an object beside tensors, which the caller may ignore, such as a key-value cache."""
    leaves = trees.flatten(output)[0]
    objects = [x for x in leaves if not isinstance(x, Tensor)]
    for each in objects:
        is_wanted = len(objects) == len(leaves) or isinstance(each, Distribution)
        if is_wanted and _hides_batched(each):
            raise errors.TypeError(
                f"Ensemble: each member returns a {type(each).__name__}, and those cannot be "
                "stacked. Return its tensors, or use it inside the call, as in "
                "ensemble.map(lambda member, x, y: member(x).log_prob(y))."
            )


def _changed_structure(name: str) -> RuntimeError:
    return RuntimeError(
        f"Ensemble: forward sets the parameter or submodule {name}, which no optimizer would "
        "follow. Make it in __init__, and change it in place. If fully_shard does this, apply it "
        "to the ensemble as a whole."
    )
