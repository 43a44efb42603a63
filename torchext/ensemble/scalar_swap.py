"""Swaps each `Scalars` for a run's own numbers, and collects those that the members assign."""

from typing import Any

from torchext._torch.modules import Slot
from torchext.control.eager import per_example
from torchext.control.eager.per_example import SCALARS, PerExampleScalar
from torchext.core import containers, swaps, trees
from torchext.core.native import C
from torchext.ensemble import scalars, state
from torchext.ensemble.parts import Part
from torchext.ensemble.scalars import Scalars

# Marks a number's place in a container that vmap stacks, as it would refuse numbers that differ.
_TAKEN_OUT = object()


class ScalarSwap:
    def __init__(self, slots: list[Slot], size: int) -> None:
        self._slots, self._size = slots, size
        self._swapped: list[Slot] = []
        # Whether the members differ in any number, before the call or after it.
        self.differ = bool(slots)
        # By the holder's id and the key: the slot, with a list of every member's value.
        self._assigned: dict[tuple[int, Any], Slot] = {}
        # By a variable's name: each member's scalars in it.
        self._inside: dict[str, dict[int, Any]] = {}

    def swap_in(self, part: Part) -> list[Slot]:
        self._swapped = [(holder, key, _of_part(each, part)) for holder, key, each in self._slots]
        swaps.assign(self._swapped)
        return self._swapped

    def swap_out(self, part: Part) -> None:
        for (holder, key, each), (*_, swapped) in zip(self._slots, self._swapped):
            if containers.value_at(holder, key) is swapped:
                holder[key] = each
            else:
                self.note_assignment(part, holder, key, each)
        self._swapped = []

    def restore(self) -> None:
        swaps.assign(self._slots if self._swapped else ())
        self._swapped = []

    def note_assignment(self, part: Part, holder: Any, key: Any, old: Any) -> bool:
        """If the run has left a scalar there, records that, puts `old` back, and returns True."""
        if not isinstance(value := containers.value_at(holder, key), (*SCALARS, PerExampleScalar)):
            return False
        slot = holder, key, scalars.of_each(old, self._size)
        column = self._assigned.setdefault((id(holder), key), slot)[2]
        for member, own in zip(part.members(), _of_each(value, part)):
            column[member] = own
        swaps.assign([(holder, key, old)])
        return True

    def taken_out(self, part: Part, name: str, value: Any) -> Any:
        """Records the scalars in a variable, and returns it with placeholders for `put_back`."""
        leaves, structure = trees.flatten(value)
        places = [i for i, x in enumerate(leaves) if isinstance(x, (*SCALARS, PerExampleScalar))]
        if not places:
            return value
        each = zip(*(_of_each(leaves[i], part) for i in places))
        self._inside.setdefault(name, {}).update(zip(part.members(), each))
        for i in places:
            leaves[i] = _TAKEN_OUT
        return trees.unflatten(structure, leaves)

    def put_back(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Makes the assignments that were recorded, and returns `variables` with their scalars."""
        filled = dict(variables)
        for name in self._inside.keys() & variables.keys():
            columns = zip(*(self._inside[name][member] for member in range(self._size)))
            leaves, structure = trees.flatten(variables[name])
            each = (self._collapsed(next(columns), name) if x is _TAKEN_OUT else x for x in leaves)
            filled[name] = trees.unflatten(structure, each)
            _check_can_be_swapped(filled[name], name)
        assigned = self._assigned.values()
        swaps.assign([(holder, key, self._collapsed(each, key)) for holder, key, each in assigned])
        return filled

    def _collapsed(self, values: Any, name: Any) -> Any:
        if not all(isinstance(x, SCALARS) for x in values):
            raise RuntimeError(
                f"Ensemble: only some members assign a number to {name}. Give it one in __init__."
            )
        value = scalars.collapsed(values)
        self.differ |= type(value) is Scalars
        return value


def _of_part(each: Scalars, part: Part) -> Any:
    values = [each.values[member] for member in part.members()]
    if type(value := scalars.collapsed(values)) is not Scalars:
        return value
    return per_example.gathered(C.examples_of([part.numbers]), values)


def _of_each(value: Any, part: Part) -> list[Any]:
    count = len(part.members())
    if type(value) is not PerExampleScalar:
        return [value] * count
    examples = C.examples_of([value.tensor, part.numbers])
    if examples.count != count:
        raise RuntimeError(
            "Ensemble: a member keeps a number that differs between the examples of an enclosing "
            "vmap. Return it as a tensor."
        )
    return value.column(examples, 0)


def _check_can_be_swapped(value: Any, name: str) -> None:
    for holder in state.containers_in(value, (tuple,)):
        if Scalars in map(type, holder):
            raise RuntimeError(
                f"Ensemble: {name} holds a tuple with a number that differs between the members. "
                "Use a list or a dict."
            )
