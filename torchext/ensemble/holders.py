"""The plain Python state that modules and inputs lead to: containers, and objects' `__dict__`s."""

from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from torchext._torch.modules import CHILDREN, FIELDS, Slot
from torchext.control.eager.per_example import SCALARS
from torchext.ensemble.scalars import Scalars, collapsed, of_each

# A longer container is a table, such as a vocabulary, and too slow to look through for each call.
MOST_ENTRIES = 1024
DEEPEST = 5
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)


def opened(value: Any) -> Any:
    """The container or `__dict__` that holds the state of `value`, or None if it is not walked."""
    if isinstance(value, (*SCALARS, *_CODE, Tensor, nn.Module)):
        return None
    is_container = isinstance(value, dict | list | tuple | deque)
    holder = value if is_container else getattr(value, "__dict__", None)
    if holder is None or len(holder) <= MOST_ENTRIES:
        return holder
    # A long one still counts if it has numbers that differ, as a log of losses does.
    values = holder.values() if isinstance(holder, dict) else holder
    return holder if Scalars in map(type, values) else None


def entries(holder: Any) -> list[tuple[Any, Any]]:
    if not isinstance(holder, dict):
        return list(enumerate(holder))
    skipped = FIELDS if CHILDREN in holder else ()
    return [(key, value) for key, value in holder.items() if key not in skipped]


def walk(roots: Iterable[Any]) -> Iterator[Any]:
    """Yields the containers `roots`, and those that they lead to, each once."""
    seen: set[int] = set()
    level = list(roots)
    for _ in range(DEEPEST):
        level = list({id(x): x for x in level if x is not None and id(x) not in seen}.values())
        seen.update(map(id, level))
        yield from level
        level = [opened(value) for holder in level for _, value in entries(holder)]


# ---- Numbers that differ


def scalar_slots(modules: Iterable[nn.Module]) -> list[Slot]:
    """Every place in the modules that holds a `Scalars`."""
    return [
        (holder, key, value)
        for holder in walk(map(vars, modules))
        for key, value in entries(holder)
        if type(value) is Scalars
    ]


def _is_number(value: Any) -> bool:
    """None counts, since it may stand for a number that some members have yet to assign."""
    return value is None or (isinstance(value, int | float) and not isinstance(value, bool))


def other_numbers(module: nn.Module, other: nn.Module) -> list[Slot]:
    """The assignments that would give `module` the numbers of `other`, and change nothing else."""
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


def take_numbers(stacked: nn.Module, size: int, members: dict[int, nn.Module]) -> None:
    """Gives these members of `stacked` the numbers of those modules."""
    columns: dict[tuple[int, Any], Slot] = {}
    for i, member in members.items():
        for holder, key, number in other_numbers(stacked, member):
            if (id(holder), key) not in columns:
                columns[id(holder), key] = holder, key, of_each(holder[key], size)
            columns[id(holder), key][2][i] = number
    for holder, key, column in columns.values():
        holder[key] = collapsed(column)
