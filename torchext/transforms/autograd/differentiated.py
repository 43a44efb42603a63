"""What the derivatives have in common: choosing and checking inputs, outputs and tangents."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from torchext.core import errors, trees
from torchext.core.native import C
from torchext.core.transformed import Transformed, argument_paths, describe, is_differentiable
from torchext.lazy import Lazy
from torchext.transforms.lazy_inputs import built

Argnums = int | tuple[int, ...]


class Derivative(Transformed):
    """A transformed function that differentiates with respect to some of its arguments."""

    def __init__(
        self, name: str, func: Callable[..., Any], argnums: Argnums, has_aux: bool
    ) -> None:
        super().__init__(name, func)
        numbers = argnums if isinstance(argnums, tuple) else (argnums,)
        if not numbers or any(type(number) is not int for number in numbers):
            raise errors.TypeError(
                f"{name}: argnums must be an int or a non-empty tuple of ints, not {argnums!r}"
            )
        self._argnums = argnums
        self._has_aux = has_aux


def positions_of(name: str, argnums: Argnums, count: int) -> list[int]:
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not all(-count <= number < count for number in numbers):
        raise errors.ValueError(
            f"{name}: argnums={argnums} is out of range for a call with {count} positional "
            "arguments. Pass what is to be differentiated by position."
        )
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise errors.ValueError(f"{name}: argnums={argnums} names an argument twice")
    return positions


class Differentiated:
    """The arguments that a derivative is taken with respect to, flattened and checked."""

    def __init__(
        self,
        name: str,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        argnums: Argnums,
        keep_lazy: bool = False,
    ) -> None:
        self._name = name
        self._args = args
        self._single = not isinstance(argnums, tuple)
        self._func = func
        self._positions = positions_of(name, argnums, len(args))
        chosen = tuple([args[i] for i in self._positions])
        self.leaves, self.structure = trees.flatten(chosen)
        self.has_lazy = Lazy in map(type, self.leaves)
        if self.has_lazy and not keep_lazy:
            self.leaves, self.structure = trees.flatten(built(chosen))
            self.has_lazy = False
        for i, leaf in enumerate(self.leaves):
            if type(leaf) is not Lazy:
                self.checked(leaf, i)

    def checked(self, leaf: Any, position: int) -> Tensor:
        if not is_differentiable(leaf):
            raise errors.TypeError(
                f"{self._name}: {self.path(position)} is {describe(leaf)}, but only floating-point "
                "and complex tensors have derivatives. Convert it, or pass it in an argument that "
                "is not differentiated."
            )
        return leaf

    def shaped_results(self, leaves: list[Any], others: Iterable[Any]) -> Any:
        """Like `shaped`, with a copy of each leaf that aliases another, or one of `others`."""
        C.unshare(leaves, others)
        return self.shaped(leaves)

    def flatten_tangents(self, tangents: Any) -> list[Tensor]:
        like = self.leaves, self.structure, "primals"
        return flatten_matching(self._name, "tangents", tangents, *like)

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
        raise errors.TypeError(
            f"{name}: with has_aux=True, func must return a pair (output, aux), but its result "
            f"is {describe(result)}"
        )
    return result


def flatten_outputs(name: str, output: Any) -> tuple[list[Tensor], trees.Structure]:
    leaves, structure = trees.flatten(built(output))
    for i, leaf in enumerate(leaves):
        if not is_differentiable(leaf):
            raise errors.TypeError(
                f"{name}: {trees.paths(structure, 'output')[i]} is {describe(leaf)}, but only "
                "floating-point and complex tensors have derivatives. Return it beside the "
                "output, with has_aux=True."
            )
    if not leaves:
        raise errors.TypeError(f"{name}: func returned no tensors")
    return leaves, structure


def flatten_matching(
    name: str, what: str, tree: Any, like: list[Tensor], structure: trees.Structure, of: str
) -> list[Tensor]:
    """Flattens tangents or cotangents, which must match the tensors that they belong to."""
    leaves = trees.flatten_like(built(tree), structure)
    if leaves is None:
        given = trees.paths(trees.flatten(tree)[1], what)
        raise errors.ValueError(
            f"{name}: {what} must have the structure of the {of}. Expected "
            f"{', '.join(trees.paths(structure, what))}, but got {', '.join(given) or 'nothing'}."
        )
    for i, (leaf, partner) in enumerate(zip(leaves, like)):
        usable = is_differentiable(leaf) and leaf.is_complex() <= partner.is_complex()
        if not usable or leaf.shape != partner.shape:
            raise errors.ValueError(
                f"{name}: {trees.paths(structure, what)[i]} is {describe(leaf)}, but must be "
                f"{describe(partner)}, like {trees.paths(structure, of)[i]}"
            )
    return leaves
