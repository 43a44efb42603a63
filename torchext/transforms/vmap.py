"""`vmap`: checks the arguments, runs the function in a level, and stacks what it returns."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from torchext.core import errors, trees
from torchext.core.compiler import transform
from torchext.core.native import C
from torchext.core.scopes import check_choice
from torchext.core.transformed import Transformed, argument_paths, check_chunk_size, describe
from torchext.lazy import Lazy
from torchext.transforms.batching import fusing, history, ragged, regroup
from torchext.transforms.batching.batch import Batch, Divergence, Outputs
from torchext.transforms.lazy_inputs import built, map_lazily

Randomness = Literal["error", "same", "different"]
RANDOMNESS = get_args(Randomness)
_FLAT_CALL = C.Shortcut.flat_call


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
    fuse: bool = False,
) -> Callable[..., Any]:
    """Maps `func` over a dimension of its arguments, as a loop and a `stack` would.

    Args:
        func: Takes one example. It may read values, branch and write into tensors that it makes.
        in_dims: The dimension to map in each positional argument: an int for all, or a tuple with
            an int, None (not mapped) or a matching container for each. Keywords are not mapped.
        out_dims: Where the mapped dimension goes in each output, in the same form.
        randomness: Whether random operators raise, draw the `"same"` numbers for every example, or
            draw `"different"` ones.
        chunk_size: Map at most this many examples at a time, to bound memory.
        fuse: Compile `func`, with its loops and branches, into one kernel if it can be.
    """
    if type(fuse) is not bool:
        raise errors.TypeError(f"vmap: fuse must be True or False, not {fuse!r}")
    return (Fused if fuse else Mapped)(func, in_dims, out_dims, randomness, chunk_size)


class Mapped(Transformed):
    def __init__(
        self,
        func: Callable[..., Any],
        in_dims: Any,
        out_dims: Any,
        randomness: Randomness,
        chunk_size: int | None,
    ) -> None:
        super().__init__("vmap", func)
        check_choice("vmap", "randomness", randomness, RANDOMNESS)
        check_chunk_size("vmap", chunk_size)
        if type(in_dims) is not int and not isinstance(in_dims, tuple | list):
            raise errors.ValueError(
                "vmap: in_dims must be an int, or a tuple with an entry for each positional "
                f"argument, not {in_dims!r}"
            )
        self._in_dims: Any = in_dims
        self._out_dims = out_dims
        self._randomness = randomness
        self._chunk_size = chunk_size
        has_defaults = type(out_dims) is int and not out_dims and chunk_size is None
        self._is_simple = has_defaults and type(in_dims) is int and randomness != "same"

    @transform
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        size, leaves, dims = None, list(args), [self._in_dims] * len(args)
        if self._is_simple and C.takes(_FLAT_CALL) and history.starts_as_usual(self._func):
            size = C.common_size(leaves, dims)
        if size is None:
            batch = self.batch(args, kwargs)
            return ragged.run(batch) if batch.is_ragged else regroup.run(batch, self._chunk_size)
        # From tensors to a tensor, it needs no `Batch`, which is a quarter of a small call's cost.
        level, inputs = C.start_vmap(leaves, dims, size, self._randomness, None)
        grad_mode = torch.is_grad_enabled()
        first: Outputs | Divergence | None
        try:
            result = level.run(self._func, tuple(inputs), kwargs)
        except (errors.AbandonRun, Exception) as error:
            batch = self._flat_batch(args, kwargs, size)
            first = batch.recover(level, error, grad_mode, None)
        else:
            outputs = [result]
            is_plain = type(result) is Tensor and not level.follows_first
            if is_plain and not level.peel_batched(outputs, dims):
                C.unshare(outputs, inputs)
                return outputs[0]
            batch = self._flat_batch(args, kwargs, size)
            first = batch.outcome(result, level, inputs)
        return regroup.run(batch, None, first)

    def _flat_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], size: int) -> Batch:
        flat = trees.flatten_beside(args, self._in_dims)
        return Batch(self._func, *flat, kwargs, size, 0, self._randomness, False)

    def batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        try:
            leaves, dims, structure = trees.flatten_beside(args, self._in_dims)
        except trees.Mismatch as error:
            raise errors.ValueError(
                f"vmap: in_dims{error.path} {error}. It must mirror the positional arguments, "
                "with an int or None for each tensor or container."
            ) from None
        size, has_lazy, is_ragged = C.common_size(leaves, dims), False, False
        if size is None:
            size, has_lazy = self._check_each(leaves, dims, structure)
            is_ragged = bool(ragged.mapped_in(leaves, dims))
        structure = trees.with_rank_changed(-1, args, structure, dims)
        func, out, randomness = self._func, self._out_dims, self._randomness
        return Batch(
            func, leaves, dims, structure, kwargs, size, out, randomness, has_lazy, is_ragged
        )

    def _check_each(
        self, leaves: list[Any], dims: list[Any], structure: trees.Structure
    ) -> tuple[int, bool]:
        """Raises for a leaf that cannot be mapped. Returns the size, and whether any is lazy."""
        size, waiting = None, []
        for i, dim in enumerate(dims):
            if dim is None:
                continue
            if type(leaves[i]) is Lazy:
                waiting.append(i)
                continue
            own = _size_along(leaves[i], dim, self._func, structure, i)
            if size is None:
                size = own
            elif own != size:
                raise errors.ValueError(self._size_mismatch(leaves, dims, structure))
        if waiting:
            size = self._check_when_built(leaves, dims, structure, waiting, size)
        if size is None:
            raise errors.ValueError(
                "vmap: there is nothing to map. Pass at least one tensor by position, with an "
                f"int for it in in_dims (which is {self._in_dims!r})."
            )
        return size, bool(waiting)

    def _check_when_built(
        self,
        leaves: list[Any],
        dims: list[Any],
        structure: trees.Structure,
        waiting: list[int],
        size: int | None,
    ) -> int | None:
        """Makes each `Lazy` check its batch size at first use. Returns the batch size."""
        if size is None:
            # Only a `Lazy` can tell the size. Prefer one that is built already.
            i = max(waiting, key=lambda i: leaves[i].is_realized())
            for leaf in trees.flatten(built(leaves[i]))[0][:1]:
                size = _size_along(leaf, dims[i], self._func, structure, i)

        def check(leaf: Any, i: int) -> Any:
            if _size_along(leaf, dims[i], self._func, structure, i) != size:
                raise errors.ValueError(
                    f"vmap: {argument_paths(self._func, structure)[i]} has shape "
                    f"{list(leaf.shape)}, but its dimension {dims[i]} must have size {size}, as "
                    "the other mapped dimensions do."
                )
            return leaf

        for i in waiting:
            leaves[i] = map_lazily(leaves[i], functools.partial(check, i=i))
        return size

    def _size_mismatch(self, leaves: list[Any], dims: list[Any], structure: trees.Structure) -> str:
        by_size: dict[Any, list[str]] = {}
        for path, leaf, dim in zip(argument_paths(self._func, structure), leaves, dims):
            if dim is not None and isinstance(leaf, Tensor) and -leaf.dim() <= dim < leaf.dim():
                whole = "a nested tensor" if leaf.is_nested else list(leaf.shape)
                entry = f"{path} (dimension {dim} of {whole})"
                by_size.setdefault(int(leaf.size(dim)), []).append(entry)
        lines = ["vmap: the mapped dimensions differ in size:"]
        for size, entries in by_size.items():
            more = f" and {len(entries) - 3} more" if len(entries) > 3 else ""
            lines.append(f"  {size} in {', '.join(entries[:3])}{more}")
        lines.append("Make them equal, or put None in in_dims for what all examples share.")
        return "\n".join(lines)


class Fused(Mapped):
    @transform
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return fusing.run(self.batch(args, kwargs), self._chunk_size, vmap)


def _size_along(leaf: Any, dim: int, func: Any, structure: trees.Structure, position: int) -> int:
    if isinstance(leaf, Tensor) and leaf.is_nested:
        if dim not in (0, -leaf.dim()):
            raise errors.ValueError(
                f"vmap: cannot map dimension {dim} of {argument_paths(func, structure)[position]}, "
                "which is a nested tensor. Use 0 in in_dims, or pad it with to_padded_tensor."
            )
        return leaf.size(0)
    shape = leaf.shape if isinstance(leaf, Tensor) else ()
    if not -len(shape) <= dim < len(shape):
        fix = f"Use an int from {-len(shape)} to {len(shape) - 1}, or" if shape else "Use"
        raise errors.ValueError(
            f"vmap: cannot map dimension {dim} of {argument_paths(func, structure)[position]}, "
            f"which is {describe(leaf)}. {fix} None in in_dims to leave it unmapped."
        )
    return shape[dim]
