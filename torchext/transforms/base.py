"""What all transforms have in common: being a function, and naming the user's arguments."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext import _native
from torchext._native import C
from torchext.lazy import Lazy
from torchext.transforms import trees
from torchext.transforms.stand_ins import built

Argnums = int | tuple[int, ...]

_started = False


def start() -> None:
    """Connects the C++ to the rules written in Python, the first time that it is called."""
    global _started
    if not _started:
        _native.require("transforms")
        # Not at the top: these use the transforms, and plain torch code should not pay for them.
        from torchext.transforms import callbacks

        callbacks.connect()
        _started = True


class Transformed:
    """A transformed function. Unlike a closure, it can be pickled and deep-copied."""

    def __init__(self, name: str, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise TypeError(
                f"{name}: func must be callable, not {type(func).__name__}. "
                f"Write {name}(f)(x), and not {name}(f(x))."
            )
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


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors may share an element."""
    one, other = C.innermost(one), C.innermost(other)
    shared = torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]
    if not shared or not one.numel() or not other.numel():
        return False

    def span(tensor: Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        begin = int(tensor.storage_offset())
        return begin * tensor.itemsize, (begin + last + 1) * tensor.itemsize

    (begin, end), (other_begin, other_end) = span(one), span(other)
    return begin < other_end and other_begin < end


def check_chunk_size(name: str, chunk_size: int | None) -> None:
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ValueError(f"{name}: chunk_size must be a positive int or None, not {chunk_size!r}")


def check_argnums(name: str, argnums: Argnums) -> None:
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or any(type(number) is not int for number in numbers):
        raise TypeError(
            f"{name}: argnums must be an int or a non-empty tuple of ints, not {argnums!r}"
        )


def positions_of(name: str, argnums: Argnums, count: int) -> list[int]:
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not all(-count <= number < count for number in numbers):
        raise ValueError(
            f"{name}: argnums={argnums} is out of range for a call with {count} positional "
            "arguments. Pass what is to be differentiated by position."
        )
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"{name}: argnums={argnums} names an argument twice")
    return positions


class Differentiated:
    """The arguments that a derivative is taken with respect to, flattened and checked."""

    def __init__(
        self,
        name: str,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        argnums: Argnums,
        keep_stand_ins: bool = False,
    ) -> None:
        self._name = name
        self._args = args
        self._single = not isinstance(argnums, tuple)
        self._func = func
        self._positions = positions_of(name, argnums, len(args))
        chosen = tuple([args[i] for i in self._positions])
        self.leaves, self.structure = trees.flatten(chosen)
        self.has_stand_ins = Lazy in map(type, self.leaves)
        if self.has_stand_ins and not keep_stand_ins:
            self.leaves, self.structure = trees.flatten(built(chosen))
            self.has_stand_ins = False
        for i, leaf in enumerate(self.leaves):
            if type(leaf) is not Lazy:
                self.check(leaf, i)

    def check(self, leaf: Any, position: int) -> None:
        if not is_differentiable(leaf):
            raise TypeError(
                f"{self._name}: {self.path(position)} is {describe(leaf)}, but only floating-point "
                "and complex tensors have derivatives. Convert it, or pass it in an argument that "
                "is not differentiated."
            )

    def path(self, leaf: int) -> str:
        return argument_paths(self._func, self.structure, self._positions)[leaf]

    def replaced(self, leaves: Any) -> tuple[Any, ...]:
        """All of the call's arguments, with `leaves` in place of ours."""
        args = list(self._args)
        for position, value in zip(self._positions, trees.unflatten(self.structure, leaves)):
            args[position] = value
        return tuple(args)

    def shaped(self, leaves: Any) -> Any:
        """`leaves` in the structure that `argnums` asks for."""
        chosen = trees.unflatten(self.structure, leaves)
        return chosen[0] if self._single else chosen


def split_aux(name: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(
            f"{name}: with has_aux=True, func must return a pair (output, aux), but its result "
            f"is {describe(result)}"
        )
    return result


def flatten_outputs(name: str, output: Any) -> tuple[list[Tensor], trees.Structure]:
    leaves, structure = trees.flatten(built(output))
    for i, leaf in enumerate(leaves):
        if not is_differentiable(leaf):
            raise TypeError(
                f"{name}: {trees.paths(structure, 'output')[i]} is {describe(leaf)}, but only "
                "floating-point and complex tensors have derivatives. Return it beside the "
                "output, with has_aux=True."
            )
    if not leaves:
        raise TypeError(f"{name}: func returned no tensors")
    return leaves, structure


def flatten_matching(
    name: str, what: str, tree: Any, like: list[Tensor], structure: trees.Structure, of: str
) -> list[Tensor]:
    """Flattens tangents or cotangents, which must match the tensors that they belong to."""
    leaves = trees.flatten_like(built(tree), structure)
    if leaves is None:
        given = trees.paths(trees.flatten(tree)[1], what)
        raise ValueError(
            f"{name}: {what} must have the structure of the {of}. Expected "
            f"{', '.join(trees.paths(structure, what))}, but got {', '.join(given) or 'nothing'}."
        )
    for i, (leaf, partner) in enumerate(zip(leaves, like)):
        if not isinstance(leaf, Tensor) or leaf.shape != partner.shape:
            raise ValueError(
                f"{name}: {trees.paths(structure, what)[i]} is {describe(leaf)}, but must be "
                f"{describe(partner)}, like {trees.paths(structure, of)[i]}"
            )
    return leaves
