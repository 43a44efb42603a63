"""The plain Python state that modules and inputs lead to: containers, and objects' `__dict__`s."""

from collections import deque
from collections.abc import Iterable, Iterator
from operator import is_
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils._named_member_accessor import _MISSING as MISSING

from torchext.transforms.rejoining.varying import SCALARS

# What every module has: its tables, its hooks, its mode, and what `compile` leaves and copies drop.
MODULE_FIELDS = frozenset([*vars(nn.Module()), "_compiled_call_impl"])
# A longer container is a table, such as a vocabulary, and too slow to look through for each call.
MOST_ENTRIES = 1024
DEEPEST = 5
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)


def opened(value: Any) -> Any:
    """The container that holds its state, or None."""
    if isinstance(value, (*SCALARS, *_CODE, Tensor, nn.Module)):
        return None
    is_container = isinstance(value, dict | list | tuple | deque)
    holder = value if is_container else getattr(value, "__dict__", None)
    return holder if holder is not None and len(holder) <= MOST_ENTRIES else None


def entries(holder: Any) -> list[tuple[Any, Any]]:
    if not isinstance(holder, dict):
        return list(enumerate(holder))
    skipped = MODULE_FIELDS if "_modules" in holder else ()
    return [(key, value) for key, value in holder.items() if key not in skipped]


def held(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return holder.get(key, MISSING)
    return holder[key] if key < len(holder) else MISSING


def walk(roots: Iterable[Any]) -> Iterator[Any]:
    """`roots`, which are holders, and those that they lead to, each once."""
    seen: set[int] = set()
    level = list(roots)
    for _ in range(DEEPEST):
        level = list({id(x): x for x in level if x is not None and id(x) not in seen}.values())
        seen.update(map(id, level))
        yield from level
        level = [opened(value) for holder in level for _, value in entries(holder)]


def is_same(holder: Any, before: Any) -> bool:
    """Whether it holds the very objects that its `contents` did."""
    if isinstance(holder, dict):
        return list(holder) == list(before) and all(map(is_, holder.values(), before.values()))
    return len(holder) == len(before) and all(map(is_, holder, before))
