"""Results own their memory: a write to one changes no other, no argument and no later gradient."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from torchext.core import trees
from torchext.core.native import C
from torchext.lazy import Lazy
from torchext.transforms import subclasses


def unaliased(results: Any, others: Iterable[Any] = ()) -> Any:
    """The tree `results`, with a copy of each tensor that aliases another, or one of `others`."""
    leaves, structure = trees.flatten(results)
    C.unshare(leaves, others)
    return trees.unflatten(structure, leaves)


def used(leaves: list[Any]) -> list[Any]:
    """`leaves`, with the contents of each `Lazy` that has been built."""
    return trees.flatten([x.unwrap() if type(x) is Lazy else x for x in leaves])[0]


def taken_out(level: C.Level, tensor: Tensor) -> Tensor:
    """The value of `tensor`, copied if it came from outside `level`."""
    value = level.peel(tensor)[0]
    if value is tensor:
        return value.clone()
    if type(tensor) is Tensor:
        return value
    return subclasses.like(tensor, value, lambda attribute: level.peel(attribute)[0])


def with_adopted(result: Any) -> Any:
    """Replaces each adopted tensor with its wrapper. See Note [Adopted tensors]."""
    return trees.map_tensors(C.as_argument, result)
