"""The contract of a user's batching rule, for an operator or an `autograd.Function`."""

from typing import Any, NamedTuple

from torch import Tensor

from torchext.core import errors, trees


class VmapInfo(NamedTuple):
    batch_size: int
    randomness: str


def move_to_front(
    who: str, answer: Any, size: int
) -> tuple[list[Any], list[bool], trees.Structure]:
    """Flattens a rule's `(outputs, out_dims)`, moves each batch dimension first, and says which."""
    if not isinstance(answer, tuple) or len(answer) != 2:
        raise errors.TypeError(f"{who} must return a pair (outputs, out_dims)")
    outputs, out_dims = answer
    try:
        leaves, dims, structure = trees.flatten_beside(outputs, out_dims)
    except trees.Mismatch as error:
        raise errors.ValueError(f"{who} returned an out_dims{error.path} that {error}") from None
    # A None may cover a whole subtree.
    dims = [dim for leaf, dim in zip(leaves, dims) for _ in trees.flatten(leaf)[0]]
    leaves, structure = trees.flatten(outputs)
    for i, (leaf, dim) in enumerate(zip(leaves, dims)):
        if dim is not None and isinstance(leaf, Tensor):
            if not -leaf.dim() <= dim < leaf.dim() or leaf.shape[dim] != size:
                raise errors.ValueError(
                    f"{who} returned an output of shape {list(leaf.shape)} with out_dims={dim}, "
                    f"but the batch size is {size}"
                )
            leaves[i] = leaf.movedim(dim, 0) if dim else leaf
    return leaves, [dim is not None for dim in dims], structure
