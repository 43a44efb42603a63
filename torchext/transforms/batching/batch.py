"""One run of a mapped function, on the whole batch or on a part of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext import _call_site, _errors
from torchext._native import C
from torchext.lazy import Lazy
from torchext.transforms.batching import loops
from torchext.transforms.value import results, trees
from torchext.transforms.value.stand_ins import built, now_or_later, when_built


class Abandon(BaseException):
    """Ends a run whose examples disagree. Not an `Exception`, so that user code lets it pass."""


@dataclass(slots=True)
class Outputs:
    """The flattened result of a run. Tensors with a `dim` have the examples first."""

    leaves: list[Any]
    dims: list[int | None]
    structure: trees.Structure
    level: C.VmapLevel | None = None

    def placed(self) -> Any:
        """As the caller asked for them."""
        leaves = self.leaves
        for i, dim in enumerate(self.dims):
            if dim and isinstance(leaf := leaves[i], Tensor):
                if not -leaf.dim() <= dim < leaf.dim():
                    raise _errors.ValueError(
                        f"vmap: out_dims is {dim} for {trees.paths(self.structure, 'output')[i]}, "
                        f"which has shape {list(leaf.shape[1:])} in each example. Use an int from "
                        f"{-leaf.dim()} to {leaf.dim() - 1}."
                    )
                leaves[i] = leaf.movedim(0, dim)
        return leaves[0] if self.structure is None else trees.unflatten(self.structure, leaves)


@dataclass(slots=True)
class Disagreement:
    """Why a run was abandoned."""

    # One row for each example; None if each must run alone.
    keys: Tensor | None
    event: loops.Event


@dataclass(slots=True)
class Batch:
    """A call of a mapped function, with its positional arguments flattened."""

    func: Callable[..., Any]
    leaves: list[Any]
    dims: list[int | None]
    structure: trees.Structure
    kwargs: dict[str, Any]
    size: int
    out_dims: Any
    randomness: str
    has_stand_ins: bool

    def sliced(self, take: Callable[..., Tensor]) -> list[Any]:
        """The leaves, with `take(tensor, dim)` in place of each that is mapped."""
        return [
            leaf if dim is None else now_or_later(leaf, partial(take, dim=dim))
            for leaf, dim in zip(self.leaves, self.dims)
        ]

    def run(self, leaves: list[Any], size: int, seeds: C.Seeds | None) -> Outputs | Disagreement:
        """Runs the function once, vectorized over `size` examples."""
        level, inputs = C.start_vmap(leaves, self.dims, size, self.randomness, seeds)
        if self.has_stand_ins:
            inputs = [
                when_built(x, partial(_wrap, level, dim))
                if type(x) is Lazy and dim is not None
                else x
                for x, dim in zip(inputs, self.dims)
            ]
        try:
            result = level.run(self.func, trees.unflatten(self.structure, inputs), self.kwargs)
        except (Abandon, Exception) as error:
            if (split := level.take_split()) is not None:
                return _abandoned(level, *split)
            if not (level.refused_memory and isinstance(error, RuntimeError)):
                raise
            return _abandoned(level, None, "a tensor's memory is read directly", _site_of(error))
        outputs = self._flatten(result, level)
        for i in level.peel_batched(outputs.leaves, outputs.dims):
            leaf = outputs.leaves[i]
            if outputs.dims[i] is None:
                outputs.leaves[i] = _shared(level, leaf, outputs, i)
            elif isinstance(leaf, Tensor):
                # A copy, as `stack` makes: writing to one row must not change the others.
                outputs.leaves[i] = _repeated(level.peel(leaf)[0], size)
        self._unshare(outputs, inputs)
        return outputs

    def run_alone(self, leaves: list[Any]) -> Outputs:
        """Runs the function on one example as it is, with no level."""
        outputs = self._flatten(self.func(*trees.unflatten(self.structure, leaves), **self.kwargs))
        for i, dim in enumerate(outputs.dims):
            if dim is not None and isinstance(leaf := outputs.leaves[i], Tensor):
                outputs.leaves[i] = leaf.unsqueeze(0)
        if self.size == 1:  # Otherwise joining the examples copies them.
            self._unshare(outputs, leaves)
        return outputs

    def _unshare(self, outputs: Outputs, inputs: list[Any]) -> None:
        """As after `stack`, no output shares memory with an input or with another output."""
        others = results.used(inputs) if self.has_stand_ins else inputs
        if None not in outputs.dims:
            return C.unshare(outputs.leaves, others)
        places = [i for i, dim in enumerate(outputs.dims) if dim is not None]
        C.unshare(stacked := [outputs.leaves[i] for i in places], others)
        for i, leaf in zip(places, stacked):
            outputs.leaves[i] = leaf

    def _flatten(self, result: Any, level: C.VmapLevel | None = None) -> Outputs:
        dims = self.out_dims
        if type(result) is Tensor and type(dims) is int:
            return Outputs([result], [dims], None, level)
        if isinstance(result, Tensor) and isinstance(dims, tuple) and len(dims) == 1:
            dims = dims[0]
        try:
            outputs = Outputs(*trees.flatten_beside(result, dims), level)
            if Lazy in map(type, outputs.leaves):
                outputs = Outputs(*trees.flatten_beside(built(result), dims), level)
            return outputs
        except trees.Mismatch as error:
            raise _errors.ValueError(
                f"vmap: out_dims{error.path} {error}. It must mirror what the function returns, "
                "with an int or None for each tensor or container."
            ) from None


def _wrap(level: C.VmapLevel, dim: int, tensor: Tensor) -> Tensor:
    return level.wrap_input(tensor, dim)


def _repeated(value: Tensor, size: int) -> Tensor:
    if value.layout is not torch.strided:
        return torch.stack([value] * size)
    return value.expand(size, *value.shape).clone(memory_format=torch.contiguous_format)


def _shared(level: C.VmapLevel, tree: Any, outputs: Outputs, position: int) -> Any:
    def peel(tensor: Tensor) -> Tensor:
        value, batched = level.peel(tensor)
        if batched:
            raise _errors.ValueError(
                f"vmap: out_dims is None for {trees.paths(outputs.structure, 'output')[position]}, "
                "but it depends on the mapped inputs. Give it a dimension in out_dims."
            )
        return value

    return trees.map_tensors(peel, tree)


def _abandoned(
    level: C.VmapLevel, keys: Tensor | None, reason: str, site: _call_site.CallSite
) -> Disagreement:
    event = loops.Event("split", reason, site)
    if level.batch_size == 0:
        raise RuntimeError(f"vmap: {event.problem()}. But the batch is empty.") from None
    if level.outside_write:
        raise RuntimeError(
            f"vmap: {event.problem()}. But {level.outside_write} has already changed an input or "
            "a tensor from outside the function, and would do so twice. Write to a clone(), or "
            "write after that line."
        ) from None
    loops.announce(event)
    return Disagreement(keys, event)


def _site_of(error: BaseException) -> _call_site.CallSite:
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    return _call_site.find(traceback.tb_frame if traceback else None)
