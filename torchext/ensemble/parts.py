"""Members that run in parts: in chunks, or in groups that agree."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext._torch.modules import Slot
from torchext.control.eager import per_example
from torchext.core.containers import Snapshot, is_same, refill, value_at
from torchext.core.native import C
from torchext.core.transformed import overlapping
from torchext.ensemble import holders

# An input with at most this many elements is cheaper to copy than to compare.
_ALWAYS_COPIED = 1 << 16


class Part:
    """The members of one run."""

    def __init__(self, numbers: Tensor, size: int) -> None:
        """`numbers` is the run's view of the mapped `arange(size)`."""
        level = C.level_of(numbers)
        is_ours = isinstance(level, C.VmapLevel) and level.peel(numbers)[1]
        # None for a member that runs by itself, on plain tensors.
        self.level: C.VmapLevel | None = level if is_ours else None  # type: ignore[assignment]
        self.numbers, self._size = numbers, size
        self.is_whole = self.level is not None and self.level.batch_size == size
        self._plain = C.innermost(numbers)

    def members(self) -> Sequence[int]:
        if self.is_whole:
            return range(self._size)
        return C.run_in_frame(None, lambda: self._plain.reshape(-1).tolist(), ())


class SharedSnapshot:
    """A snapshot of what the members share, before the first part. Use it outside their level.

    Every part must find what the first one found. A member's change to an input or an object that
    all share so happens once, as it does when they run together.
    """

    def __init__(self, inputs: list[Any], objects: list[Any], weights: Iterable[Tensor]) -> None:
        """`inputs` are those that all members get, and `objects` their shared attributes."""
        of_inputs, of_objects = list(holders.walk([inputs])), list(holders.walk([objects]))
        self._holders = Snapshot(of_inputs + of_objects)
        self._of_attributes = set(map(id, of_objects))
        tensors = {id(x): x for x in _tensors_in(of_inputs)}
        # Inputs that alias each other cannot be copied, as their copies would not.
        apart = tensors.keys() - aliases_among(tensors.values())
        self._inputs = {k: (tensors[k], _version(tensors[k]), tensors[k].clone()) for k in apart}
        shared = *tensors.values(), *_tensors_in(of_objects), *weights
        self._guarded = [(x, _version(x)) for x in shared if id(x) not in apart]
        # The inputs that the latest part has a copy of, by the copy's id. It is kept alive.
        self._copied: dict[int, tuple[Tensor, Tensor]] = {}
        # By a list's id: what the earlier parts appended.
        self._appended: dict[int, list[Any]] = {}

    def rewind(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Restores the snapshot, and returns the next part's arguments.

        An input that was written to is replaced by a copy: restoring it would spoil earlier graphs.
        """
        if any(_version(x) != version for x, version in self._guarded):
            raise RuntimeError(
                "Ensemble: the members run in parts, and each would repeat a write to a tensor "
                "that they share. Keep it in a buffer, or write to a clone()."
            )
        for holder, before in self._holders.changed():
            if type(holder) is list and is_same(holder[: len(before)], before):
                self._appended.setdefault(id(holder), []).extend(holder[len(before) :])
            refill(holder, before)
        copies = {
            key: copy.clone()
            for key, (x, version, copy) in self._inputs.items()
            if version is None or _torch.version_of(x) != version or _may_be_written_unseen(x, copy)
        }
        self._copied = {id(copy): (self._inputs[key][0], copy) for key, copy in copies.items()}
        _substitute(holders.walk([given := [args, kwargs]]), copies)
        return given[0], given[1]

    def changed_attributes(self) -> Iterator[Slot]:
        """The entries of `objects` that are no longer what they were, with what they were."""
        for holder, before in self._holders:
            if id(holder) in self._of_attributes and not is_same(holder, before):
                # What is appended to a list is a log.
                for key, _ in list(holders.entries(holder if isinstance(holder, dict) else before)):
                    if value_at(holder, key) is not (old := value_at(before, key)):
                        yield holder, key, old

    def finish(self) -> None:
        """Puts the caller's own tensors back, and gives each list what every part appended."""
        _substitute((x for x, _ in self._holders), {k: x for k, (x, _) in self._copied.items()})
        for original, copy in self._copied.values():
            # The run that wrote to the original may have been abandoned, and undone.
            _, version, before = self._inputs[id(original)]
            was_undone = _version(original) != version and original.equal(before)
            if was_undone and not original.equal(copy):
                original.data.copy_(copy.detach())
        for holder, before in self._holders:
            if id(holder) in self._appended:
                holder[len(before) : len(before)] = self._appended[id(holder)]


def aliases_among(tensors: Iterable[Tensor]) -> set[int]:
    dense = {id(x): x for x in tensors if x.layout is torch.strided and not x.is_nested}
    can_overlap = len(dense) > 1 and not torch.compiler.is_compiling()
    return overlapping(dense.values()) if can_overlap else set()


def _may_be_written_unseen(tensor: Tensor, before: Tensor) -> bool:
    """A write through `.data` changes no version. Comparing spares a copy, but syncs a device."""
    if torch.compiler.is_compiling() or not tensor.is_cpu or tensor.numel() <= _ALWAYS_COPIED:
        return True
    return tensor.layout is torch.strided and not torch.equal(tensor, before)


def _tensors_in(found: list[Any]) -> list[Tensor]:
    return [x for holder in found for _, x in holders.entries(holder) if isinstance(x, Tensor)]


def _substitute(found: Iterable[Any], replacements: dict[int, Tensor]) -> None:
    def replaced(value: Any) -> Any:
        if not isinstance(value, tuple):
            return replacements.get(id(value), value)
        items = list(map(replaced, value))
        return value if is_same(items, value) else per_example.like(value, items)

    for holder in list(found) if replacements else ():
        for key, value in holders.entries(holder):
            if not isinstance(holder, tuple) and (new := replaced(value)) is not value:
                holder[key] = new


def _version(tensor: Tensor) -> int | None:
    return None if C.innermost(tensor).is_inference() else _torch.version_of(tensor)
