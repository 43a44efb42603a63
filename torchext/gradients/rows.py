"""A module's call as one call for each row of its batch: cutting the arguments, and joining."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchext.core import errors, trees
from torchext.core.native import C
from torchext.core.transformed import argument_name, describe


def check_in_dims(in_dims: Any, forward: Callable[..., Any]) -> None:
    if not isinstance(in_dims, int | tuple | dict) or not all(
        x is None or type(x) is int for x in trees.flatten(in_dims)[0]
    ):
        raise errors.TypeError(
            "per_example: in_dims must be an int, a tuple for the positional arguments, or a dict "
            f"by their names, with an int or None for each. It is {in_dims!r}."
        )
    parameters = inspect.signature(forward).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    for name in in_dims if isinstance(in_dims, dict) and not takes_any else ():
        if name not in parameters:
            raise errors.ValueError(
                f"per_example: in_dims has {name!r}, but forward takes only {', '.join(parameters)}"
            )


class Rows:
    """The arguments of one call. Mapped along `dims`, `tensors` give a batch of one."""

    def __init__(
        self, forward: Callable[..., Any], in_dims: Any, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self._forward, self._count, self._keys = forward, len(args), list(kwargs)
        values = [*args, *kwargs.values()]
        try:
            self._leaves, dims, self._structure = trees.flatten_beside(values, self._dims(in_dims))
        except trees.Mismatch as error:
            raise errors.ValueError(
                f"per_example: in_dims{error.path} {error}. It must mirror the arguments, with an "
                "int or None for each tensor or container."
            ) from None
        self._places = [i for i, x in enumerate(self._leaves) if isinstance(x, Tensor)]
        sizes = {i: self._size_along(i, dims[i]) for i in self._places}
        self.size = self._common(sizes)
        # As in broadcasting, a batch of one serves all the rows.
        self.dims = [
            dims[i] % self._leaves[i].dim() if sizes[i] == self.size else None for i in self._places
        ]
        # The outputs have their rows where the first argument does.
        self._out_dim = next(dims[i] or 0 for i in self._places if sizes[i] == self.size)
        self.tensors = [
            self._leaves[i] if dim is None else self._leaves[i].unsqueeze(dim + 1)
            for i, dim in zip(self._places, self.dims)
        ]

    def _dims(self, in_dims: Any) -> Any:
        if isinstance(in_dims, int):
            return in_dims
        if isinstance(in_dims, dict):
            return [in_dims.get(name, 0) for name in self._names()]
        # An argument may come by position in one call, and by its name in another.
        by_name = {argument_name(self._forward, i): dim for i, dim in enumerate(in_dims)}
        return [by_name.get(name, 0) for name in self._names()]

    def _names(self) -> list[str]:
        return [argument_name(self._forward, i) for i in range(self._count)] + self._keys

    def _path(self, leaf: int) -> str:
        assert self._structure
        pairs = zip(self._structure[2], self._names())
        return [path for child, name in pairs for path in trees.paths(child, name)][leaf]

    def _size_along(self, leaf: int, dim: int | None) -> int | None:
        tensor = self._leaves[leaf]
        if dim is None or not tensor.dim():
            return None
        if tensor.is_nested or not -tensor.dim() <= dim < tensor.dim():
            what = "a nested tensor" if tensor.is_nested else describe(tensor)
            raise errors.ValueError(
                f"per_example: {self._path(leaf)} is {what}, and cannot be cut into rows along "
                f"dimension {dim}. Pad it, or give it another entry in in_dims."
            )
        return int(tensor.shape[dim])

    def _common(self, sizes: dict[int, int | None]) -> int:
        first = {size: i for i, size in reversed(sizes.items()) if size is not None}
        if not first:
            raise errors.ValueError(
                "per_example: no argument has rows. Pass the batch as a tensor, or in a container "
                "of tensors, and not under None in in_dims."
            )
        if len(several := first.keys() - {1}) > 1:
            counts = " and ".join(f"{self._path(first[x])} has {x}" for x in sorted(several))
            raise errors.ValueError(
                f"per_example: the arguments differ in their rows: {counts}. For one that all rows "
                "share, pass in_dims={'its_name': None}."
            )
        return several.pop() if several else 1

    def call(self, forward: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """Calls `forward` on one example's `tensors`."""
        leaves = list(self._leaves)
        for place, tensor in zip(self._places, tensors):
            leaves[place] = tensor
        values = trees.unflatten(self._structure, leaves)
        result = forward(*values[: self._count], **dict(zip(self._keys, values[self._count :])))
        outputs, structure = trees.flatten(result)
        for i, output in enumerate(outputs):
            if isinstance(output, Tensor) and output.dim() and not self._has_rows(output, tensors):
                raise errors.ValueError(
                    f"per_example: for a batch of one, {trees.paths(structure, 'output')[i]} is "
                    f"{describe(output)}, which has no row in dimension {self._out_dim}. Return it "
                    "with its batch there, or leave it out."
                )
        return result

    def _has_rows(self, output: Tensor, tensors: Sequence[Tensor]) -> bool:
        if not -output.dim() <= self._out_dim < output.dim():
            return False
        if output.shape[self._out_dim] == 1:
            return True
        # As for tokens that have been flattened into the batch, and not for a weight.
        is_alone = not any(map(C.mapping_level, tensors))
        is_flat = self._out_dim == 0 and 1 not in output.shape[1:-1]
        return is_flat and (is_alone or C.mapping_level(output) is not None)

    def joined(self, stacked: Tensor, reduction: str) -> Tensor:
        """The batch's output, from the examples' along dimension 0."""
        if stacked.dim() == 1:
            is_averaged = reduction == "mean" and (
                stacked.is_floating_point() or stacked.is_complex()
            )
            return stacked.mean() if is_averaged else stacked.sum()
        dim = self._out_dim % (stacked.dim() - 1)
        return stacked.movedim(0, dim).flatten(dim, dim + 1).contiguous()
