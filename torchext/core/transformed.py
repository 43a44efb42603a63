"""What all transforms have in common: being a function, and naming the user's arguments."""

import functools
import inspect
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchext.core import errors, trees
from torchext.core.native import C
from torchext.core.scopes import check_callable


class Transformed:
    """A transformed function. Unlike a closure, it can be pickled and deep-copied."""

    def __init__(self, name: str, func: Callable[..., Any]) -> None:
        check_callable(name, func, f"{name}(f)(x), and not {name}(f(x))")
        if not is_dynamo_compiling():
            functools.update_wrapper(self, func, updated=())
        self._name = name
        self._func = func

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        inner = self._func
        plain = isinstance(inner, Transformed) or not hasattr(inner, "__qualname__")
        return f"{self._name}({inner if plain else inner.__qualname__})"


def innermost_function(func: Any) -> Any:
    """What a transformed function, a method, a `partial` or a module ends by calling."""
    while found := [name for kind, name in _HOLDS_A_FUNCTION if isinstance(func, kind)]:
        func = getattr(func, found[0])
    return func


_HOLDS_A_FUNCTION = (
    (Transformed, "_func"),
    (types.MethodType, "__func__"),
    (functools.partial, "func"),
    (torch.nn.Module, "forward"),
)


def argument_name(func: Callable[..., Any], position: int) -> str:
    try:
        signature = inspect.signature(getattr(func, "forward", func))
    except (TypeError, ValueError):
        return f"args[{position}]"
    named = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    return named[position] if position < len(named) else f"args[{position}]"


def argument_paths(
    func: Callable[..., Any], structure: trees.Structure, positions: list[int] | None = None
) -> list[str]:
    """The path to each leaf of a tuple of arguments, from the parameter's name where it has one."""
    assert structure is not None
    return [
        path
        for position, child in zip(positions or range(len(structure[2])), structure[2])
        for path in trees.paths(child, argument_name(func, position))
    ]


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{'an' if dtype[0] == 'i' else 'a'} {dtype} tensor of shape {list(value.shape)}"
    return "None" if value is None else f"of type {type(value).__name__}"


def is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def overlapping(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of those that may share an element with another."""
    by_memory = defaultdict(list)
    for tensor in tensors:
        by_memory[C.memory_identity(tensor)].append(tensor)
    found: set[int] = set()
    for group in (group for group in by_memory.values() if len(group) > 1):
        reach = furthest = 0
        spans = [(*_span(plain), id(x)) for x in group if (plain := C.innermost(x)).numel()]
        for begin, end, key in sorted(spans):
            if begin < reach:
                found |= {key, furthest}
            if end > reach:
                reach, furthest = end, key
    return found


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    begin = int(tensor.storage_offset())
    return begin * tensor.itemsize, (begin + last + 1) * tensor.itemsize


def check_chunk_size(name: str, chunk_size: int | None) -> None:
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise errors.ValueError(
            f"{name}: chunk_size must be a positive int or None, not {chunk_size!r}"
        )
