"""Jacobians and Hessians: `vmap` over the rows or the columns of an identity matrix."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.core import errors, trees
from torchext.core.compiler import transform
from torchext.core.native import C
from torchext.core.scopes import check_choice
from torchext.core.transformed import check_chunk_size
from torchext.transforms import subclasses
from torchext.transforms.autograd.differentiated import (
    Argnums,
    Derivative,
    Differentiated,
    flatten_outputs,
)
from torchext.transforms.autograd.recording import Recording
from torchext.transforms.forward import push_forward
from torchext.transforms.results import unaliased
from torchext.transforms.vmap import RANDOMNESS, Randomness, vmap


def jacrev(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Returns a function that gives the Jacobian of `func`, by reverse mode.

    It has the structure of the output, with that of the arguments at each leaf, and each block has
    the shape `output.shape + input.shape`. `chunk_size` bounds the rows computed at a time.
    `argnums` and `has_aux` are as for `grad`.
    """
    return ReverseJacobian(func, argnums, has_aux, chunk_size)


def jacfwd(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: Randomness = "error",
) -> Callable[..., Any]:
    """Like `jacrev`, by forward mode, which is cheaper when there are fewer inputs than outputs.

    `func` runs under `vmap`, to which `randomness` is passed.
    """
    return ForwardJacobian(func, argnums, has_aux, randomness)


def hessian(func: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """Returns a function that gives the Hessian of `func`, by forward over reverse mode."""
    return jacfwd(jacrev(func, argnums), argnums)


def _refuse_complex(name: str, tensors: Sequence[Tensor], path: Callable[[int], str]) -> None:
    for i, tensor in enumerate(tensors):
        if tensor.is_complex():
            raise errors.TypeError(
                f"{name}: {path(i)} is complex, and a complex function has no single Jacobian. "
                "Use torch.view_as_real, or vjp and jvp."
            )


def _basis(tensors: Sequence[Tensor], rows: range) -> list[Tensor]:
    """Those rows of the identity on all the elements of `tensors`, cut into their shapes."""
    blocks, start = [], 0
    for tensor in tensors:
        shape, plain = (len(rows), tensor.numel()), C.innermost(tensor)
        if subclasses.dispatches(type(plain)):
            block = plain.new_zeros(shape)  # The subclass may refuse a plain tensor.
        else:
            block = torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)
        block.diagonal(rows.start - start).fill_(1)
        blocks.append(block.view(len(rows), *tensor.shape))
        start += tensor.numel()
    return blocks


def _cut(whole: Tensor, dim: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Splits the dimension that runs over the elements of `tensors`, and gives it their shapes."""
    whole = whole.to_dense() if whole.is_sparse else whole
    parts = whole.split([t.numel() for t in tensors], dim) if len(tensors) > 1 else [whole]
    before, after = whole.shape[:dim], whole.shape[dim + 1 :]
    return [part.reshape(before + t.shape + after) for part, t in zip(parts, tensors)]


class ReverseJacobian(Derivative):
    def __init__(
        self, func: Callable[..., Any], argnums: Argnums, has_aux: bool, chunk_size: int | None
    ) -> None:
        super().__init__("jacrev", func, argnums, has_aux)
        check_chunk_size("jacrev", chunk_size)
        self._chunk_size = chunk_size

    @transform
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = Differentiated("jacrev", self._func, args, self._argnums)
        _refuse_complex("jacrev", inputs.leaves, inputs.path)
        recording = Recording("jacrev", self._func, inputs, kwargs, self._has_aux)
        outputs, structure = flatten_outputs("jacrev", recording.output)
        _refuse_complex("jacrev", outputs, lambda i: trees.paths(structure, "output")[i])

        def pull_back(*seeds: Tensor) -> list[Tensor]:
            return recording.pull_back(outputs, seeds, retain_graph=True)

        count = sum(output.numel() for output in outputs)
        if count == 1:
            # One row needs no batch.
            rows = [row[None] for row in pull_back(*(b[0] for b in _basis(outputs, range(1))))]
        else:
            step = self._chunk_size or max(count, 1)
            chunks = [
                vmap(pull_back)(*_basis(outputs, range(start, min(start + step, count))))
                for start in range(0, max(count, 1), step)
            ]
            rows = chunks[0] if len(chunks) == 1 else [torch.cat(parts) for parts in zip(*chunks)]
        blocks = [_cut(whole, 0, outputs) for whole in rows]
        per_output = [inputs.shaped(block[i] for block in blocks) for i in range(len(outputs))]
        jacobian = trees.unflatten(structure, per_output)
        return unaliased((jacobian, recording.aux) if self._has_aux else jacobian, inputs.leaves)


class ForwardJacobian(Derivative):
    def __init__(
        self, func: Callable[..., Any], argnums: Argnums, has_aux: bool, randomness: Randomness
    ) -> None:
        super().__init__("jacfwd", func, argnums, has_aux)
        check_choice("jacfwd", "randomness", randomness, RANDOMNESS)
        self._randomness = randomness

    @transform
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name, has_aux = self._name, self._has_aux
        inputs = Differentiated(name, self._func, args, self._argnums)
        _refuse_complex(name, inputs.leaves, inputs.path)
        if not inputs.leaves:
            raise errors.ValueError(
                f"{name}: the arguments at argnums={self._argnums} hold no tensor"
            )

        def column(*tangents: Tensor) -> Any:
            return push_forward(name, self._func, inputs, tangents, kwargs, has_aux)[1:]

        # `aux` does not depend on the column, unless each draws its own random numbers.
        shared_aux = self._randomness != "different"
        basis = _basis(inputs.leaves, range(sum(leaf.numel() for leaf in inputs.leaves)))
        columns, aux = vmap(column, 0, (-1, None if shared_aux else 0), self._randomness)(*basis)
        wholes, structure = trees.flatten(columns)
        _refuse_complex(name, wholes, lambda i: trees.paths(structure, "output")[i])
        per_output = [inputs.shaped(_cut(w, w.dim() - 1, inputs.leaves)) for w in wholes]
        jacobian = trees.unflatten(structure, per_output)
        if not has_aux:
            return unaliased(jacobian)
        aux = aux if shared_aux else trees.map_tensors(lambda t: t[0], aux)
        return unaliased((jacobian, aux), inputs.leaves)
