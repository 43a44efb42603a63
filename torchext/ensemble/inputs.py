"""Which of a call's arguments each member has its own part of."""

from typing import Any

from torch import Tensor

from torchext.core import errors, trees
from torchext.core.transformed import describe


def check_in_dims(caller: str, in_dims: Any) -> None:
    if not (in_dims is None or type(in_dims) is int or isinstance(in_dims, tuple | list)):
        raise errors.ValueError(
            f"{caller}: in_dims must be None, an int, or a tuple with an entry for each "
            f"positional argument, not {in_dims!r}"
        )


def dims_of(given: Any, size: int, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """vmap's `in_dims` for `args` and `kwargs`. Only tensors are mapped, so flags can be passed."""
    if given is None:
        return None, None
    found = []
    named_dim = given if type(given) is int else None
    for root, tree, wanted in (("args", args, given), ("kwargs", kwargs, named_dim)):
        try:
            leaves, dims, structure = trees.flatten_beside(tree, wanted)
        except trees.Mismatch as error:
            raise errors.ValueError(
                f"Ensemble: in_dims{error.path} {error}. It must mirror the positional "
                "arguments, with an int or None for each tensor or container."
            ) from None
        dims = [dim if isinstance(x, Tensor) else None for x, dim in zip(leaves, dims)]
        for i, (x, dim) in enumerate(zip(leaves, dims)):
            if dim is not None and not (-x.dim() <= dim < x.dim() and x.size(dim) == size):
                raise errors.ValueError(
                    f"Ensemble: {trees.paths(structure, root)[i]} is {describe(x)}, but "
                    f"in_dims asks for one entry for each of {size} members along its "
                    f"dimension {dim}. Use None in in_dims for what all members share."
                )
        found.append(trees.unflatten(structure, dims))
    return found[0], found[1]
