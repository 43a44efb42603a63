"""The adapter for `TensorDict`, a container with a shape of its own.

Indexing one takes a dimension from its `batch_size`, and stacking adds one. Unflattening cannot
infer that from the leaves, so the structure carries the new rank.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torchext._torch import pytree
from torchext.core import errors, trees


class _Reshaped:
    """A kind of node that is only ever built. Its context has the real one's, and a rank."""


def _build(children: Any, context: tuple[Any, Any, int]) -> Any:
    kind, own, rank = context
    shaped = [x for x in children if trees.tensors_in(x) and len(x.shape) >= rank]
    # A copy, since the container may edit it. With symbolic sizes it goes by `batch_dims` alone.
    own = own | ({"batch_dims": rank, "names": None} if shaped else {})
    built = pytree.SUPPORTED_NODES[kind].unflatten_fn(children, own)
    if shaped:
        built.batch_size = shaped[0].shape[:rank]
    return built


class _Copied:
    """A kind of node whose one child is an argument that is not mapped.

    A `TensorDictModule` writes its outputs into its input, so each run gets a shallow copy, as
    under `torch.vmap`.
    """


pytree.register_pytree_node(_Reshaped, lambda node: ([], None), _build)
pytree.register_pytree_node(
    _Copied, lambda node: ([], None), lambda held, _: next(iter(held)).copy()
)


def _check(container: Any, dim: int, change: int) -> None:
    """Refuses where a dimension of the leaves is not that of the container."""
    name = type(container).__name__
    if change < 0 and dim < 0:
        raise errors.ValueError(
            f"vmap: in_dims is {dim} for a {name}. Count its dimension from the front."
        )
    if dim >= 0 and isinstance(container, sys.modules["tensordict"].LazyStackedTensorDict):
        raise errors.ValueError(f"vmap: cannot map or return a {name}. Use its contiguous().")


def _as_registered(tree: Any) -> Any:
    """`TensorDictParams` is not registered. Made anew, it would turn each value into a leaf."""
    library = sys.modules["tensordict"]
    if not isinstance(tree, library.TensorDictBase):
        return None
    return library.TensorDict(dict(tree.items()), tree.batch_size, tree.device, names=tree.names)


def _with_rank_changed(
    change: int, tree: Any, structure: trees.Structure, dims: Sequence[int | None]
) -> trees.Structure:
    library: Any = sys.modules["tensordict"]

    def visit(tree: Any, structure: trees.Structure, rest: Iterator[Any]) -> tuple[Any, set[Any]]:
        node = structure and trees.open_node(tree)
        if not structure or not node:
            is_shared = (dim := next(rest)) is None and change < 0
            copies = is_shared and library.is_tensor_collection(tree)
            return (_Copied, None, (None,)) if copies else None, {dim}
        parts = [visit(child, own, rest) for child, own in zip(node[2], structure[2])]
        kind, context, found = *structure[:2], set().union(*(dims for _, dims in parts))
        if len(found) == 1 and library.is_tensor_collection(tree) and None not in found:
            (dim,), rank = found, len(tree.batch_size)
            _check(tree, dim, change)
            if 0 <= dim < max(rank, rank + change):
                kind, context = _Reshaped, (kind, context, rank + change)
        return (kind, context, tuple(own for own, _ in parts)), found

    return visit(tree, structure, iter(dims))[0]


trees.adapters["tensordict"] = trees.Adapter(_as_registered, _with_rank_changed)
