"""A module's call as one call for each row of its batch: cutting the arguments, and joining."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchext import _torch
from torchext.core import errors, trees
from torchext.core.graphs import reachable_nodes
from torchext.core.transformed import argument_name, describe, is_differentiable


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
    takes_more = any(x.kind is x.VAR_POSITIONAL for x in parameters.values())
    if isinstance(in_dims, tuple) and len(in_dims) > len(parameters) and not takes_more:
        raise errors.ValueError(
            f"per_example: in_dims has {len(in_dims)} entries, but forward takes only "
            f"{', '.join(parameters)}"
        )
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
        given = self._dims(in_dims)
        try:
            self._leaves, dims, self._structure = trees.flatten_beside(values, given)
        except trees.Mismatch as error:
            raise errors.ValueError(
                f"per_example: in_dims{error.path} {error}. It must mirror the arguments, with an "
                "int or None for each tensor or container."
            ) from None
        self._places = [i for i, x in enumerate(self._leaves) if isinstance(x, Tensor)]
        sizes = {i: self._size_along(i, dims[i]) for i in self._places}
        self.size = self._common(sizes)
        for i, value in enumerate(values):
            if isinstance(given, int) or given[i] is not None:
                self._check_is_shared(i, value)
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
        having = [(i, size) for i, size in sizes.items() if size is not None]
        if not having:
            raise errors.ValueError(
                "per_example: no argument has rows. Pass the batch as a tensor, or in a container "
                "of tensors, and not under None in in_dims."
            )
        (first, common), *others = having
        for i, size in others:
            if size not in (1, common):
                raise errors.ValueError(
                    f"per_example: {self._path(i)} has {size} rows, and {self._path(first)} has "
                    f"{common}. For one that all rows share, pass in_dims={{'its_name': None}}."
                )
        return common

    def _check_is_shared(self, position: int, value: Any) -> None:
        """Refuses what every row would be given, though it looks like the batch's."""
        if isinstance(value, Tensor):
            is_count = not (value.dim() or value.is_floating_point() or value.dtype is torch.bool)
            what = is_count and "is an integer with no rows, and may be a count over the batch"
            fix = "Leave it out"
        else:
            is_listed = isinstance(value, list) or getattr(value, "ndim", 0) > 0
            has_rows = is_listed and len(value) == self.size > 1 and not trees.tensors_in(value)
            what, fix = has_rows and "has an entry for each row, but is no tensor", "Make it one"
        if what:
            name = self._names()[position]
            raise errors.ValueError(
                f"per_example: {name} {what}. {fix}, or if it does not depend on the examples, "
                f"pass in_dims={{{name!r}: None}}."
            )

    def call(self, forward: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """Calls `forward` on one example's `tensors`."""
        leaves = list(self._leaves)
        for place, tensor in zip(self._places, tensors):
            leaves[place] = tensor
        values = trees.unflatten(self._structure, leaves)
        result = forward(*values[: self._count], **dict(zip(self._keys, values[self._count :])))
        if all(self._with_its_row(x) is x for x in trees.tensors_in(result)):
            return result
        return trees.map_tensors(self._with_its_row, result)

    def _with_its_row(self, output: Tensor) -> Any:
        """`output`, unless its graph shows that its shape misleads about where the row is."""
        if _is_squeezed_row(output):
            return output[None]
        if output.shape.count(1) > 1 and _torch.stacked_dim(output) == self._out_dim % output.dim():
            return Unjoined(
                f"per_example: for a batch of one, an output of shape {list(output.shape)} is "
                f"stacked along dimension {self._out_dim}, as the state of an RNN is, so its row "
                "may be in another. Transpose it in forward."
            )
        return output

    def joined(self, stacked: Tensor, reduction: str, path: Callable[[], str]) -> Any:
        """The batch's output, from the examples' along dimension 0."""
        rank = stacked.dim() - 1
        if not rank:
            is_averaged = reduction == "mean" and is_differentiable(stacked)
            return stacked.mean() if is_averaged else stacked.sum()
        dim = self._out_dim % rank + 1
        if not -rank <= self._out_dim < rank or stacked.shape[dim] != 1:
            return Unjoined(
                f"per_example: for a batch of one, {path()} has shape {list(stacked.shape[1:])}, "
                f"with no row in dimension {self._out_dim}. Return it with its batch there, and "
                "give squeeze() a dimension."
            )
        return stacked.squeeze(dim).movedim(0, dim - 1).contiguous()


def agreed(column: Sequence[Any], path: Callable[[], str]) -> Any:
    """An output that is no tensor, from what each part of the batch has returned."""
    first = column[0]
    if all(x is first or (isinstance(x, int | float | str) and x == first) for x in column):
        return first
    return Unjoined(f"per_example: {path()} differs between the rows. Return it as a tensor.")


def _is_squeezed_row(output: Tensor) -> bool:
    """Whether it has no dimensions only because `squeeze()` has also taken the row's away."""

    def reduces(node: Any) -> bool:
        return _torch.is_loss_node(node) or node.name().startswith(("Mean", "Sum"))

    def has_dims(node: Any) -> bool:
        return any(x and _torch.input_shape(x, i) for x, i in node.next_functions)

    def is_end(node: Any) -> bool:
        return reduces(node) or has_dims(node)

    nodes = () if output.dim() else reachable_nodes([output.grad_fn], is_end)
    return any(x.name() == "SqueezeBackward0" and has_dims(x) for x in nodes)


class Unjoined:
    """Stands for an output that cannot be joined. A loop that never uses it need not care."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __repr__(self) -> str:
        return f"<{self._message}>"

    def _refuse(self, *_: Any) -> NoReturn:
        raise _UnjoinedError(vars(self).get("_message"))

    __getattr__ = __getitem__ = __iter__ = __len__ = __float__ = __int__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = _refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        next(x for x in trees.flatten((args, kwargs))[0] if type(x) is cls)._refuse()


class _UnjoinedError(AttributeError):
    """So that `hasattr` answers no."""
