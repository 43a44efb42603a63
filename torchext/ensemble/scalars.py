"""Python numbers in which the members differ, such as a dropout rate or a running average.

The stacked module holds a `Scalars` in the number's place, which may be in a container or an
object such as a config. A run gets a `Varying` there, so the number stays a Python number.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from torchext.ensemble.holders import DEEPEST, entries, opened, walk
from torchext.transforms.rejoining.varying import SCALARS, identity
from torchext.transforms.value.swaps import Slot


class Scalars(tuple[Any, ...]):
    """One value for each member."""

    __slots__ = ()


def collapsed(values: Sequence[Any]) -> Any:
    """The value itself, if all members have the same."""
    alike = all(x is values[0] for x in values) or len(set(map(identity, values))) == 1
    return values[0] if alike else Scalars(values)


def of_each(value: Any, size: int) -> list[Any]:
    return list(value) if type(value) is Scalars else [value] * size


def slots(modules: Iterable[nn.Module]) -> list[Slot]:
    """Where they hold `Scalars`."""
    return [
        (holder, key, value)
        for holder in walk(map(vars, modules))
        for key, value in entries(holder)
        if type(value) is Scalars
    ]


def _is_number(value: Any) -> bool:
    """None may be one that some members have yet to assign."""
    return value is None or (isinstance(value, int | float) and not isinstance(value, bool))


def differences(module: nn.Module, other: nn.Module) -> list[Slot]:
    """Where `other` has another number than `module`, or `module` has `Scalars`, with that number.

    Any other difference is passed over.
    """
    found: list[Slot] = []
    seen: set[int] = set()
    others = dict(other.named_modules(remove_duplicate=False))
    level = [(vars(x), vars(others[name])) for name, x in module.named_modules() if name in others]
    for _ in range(DEEPEST):
        pairs, level = level, []
        for ours, theirs in pairs:
            if ours is None or ours is theirs or type(ours) is not type(theirs) or id(ours) in seen:
                continue
            seen.add(id(ours))
            given = dict(entries(theirs))
            for key, a in (entry for entry in entries(ours) if entry[0] in given):
                b = given[key]
                if not isinstance(b, SCALARS):
                    level.append((opened(a), opened(b)))
                elif not isinstance(ours, tuple) and (
                    type(a) is Scalars or (_is_number(a) and _is_number(b) and a != b)
                ):
                    found.append((ours, key, b))
    return found


def take(stacked: nn.Module, size: int, members: dict[int, nn.Module]) -> None:
    """Gives these members of `stacked` the numbers of those modules."""
    columns: dict[tuple[int, Any], Slot] = {}
    for i, member in members.items():
        for holder, key, number in differences(stacked, member):
            if (id(holder), key) not in columns:
                columns[id(holder), key] = holder, key, of_each(holder[key], size)
            columns[id(holder), key][2][i] = number
    for holder, key, column in columns.values():
        holder[key] = collapsed(column)
