"""`clipped_grad`: the sum of per-example gradients, each clipped, with few of them ever built."""

import math
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchext import _errors
from torchext._compiler import eagerly
from torchext._scopes import check_choice
from torchext.transforms.batching.deferred import Deferred
from torchext.transforms.batching.factored import Factored
from torchext.transforms.batching.norms import row_norms
from torchext.transforms.batching.snapshots import copying_on_write
from torchext.transforms.reverse import Gradient
from torchext.transforms.value import trees
from torchext.transforms.value.base import Transformed, check_chunk_size
from torchext.transforms.vmap import RANDOMNESS, Mapped, Randomness


def clipped_grad(
    func: Callable[..., Any],
    max_norm: float,
    in_dims: Any,
    *,
    chunk_size: int | None = None,
    randomness: Randomness = "error",
    return_details: bool = False,
) -> Callable[..., Any]:
    """Returns a function that sums per-example gradients, each of L2 norm at most `max_norm`.

    The gradient is with respect to the first argument, has its structure, and its norm is taken
    over all of it.

    Args:
        func: Takes the shared first argument and one example, and returns that example's loss.
        in_dims: As for `vmap`, with None for the first argument.
        chunk_size, randomness: As for `vmap`.
        return_details: Return `(gradient, norms, losses)`, with each example's norm before
            clipping and its loss.
    """
    return ClippedGradient(func, max_norm, in_dims, chunk_size, randomness, return_details)


class ClippedGradient(Transformed):
    _mapped: Mapped
    _max_norm: float
    _return_details: bool

    def __init__(
        self,
        func: Callable[..., Any],
        max_norm: float,
        in_dims: Any,
        chunk_size: int | None,
        randomness: Randomness,
        return_details: bool,
    ) -> None:
        super().__init__("clipped_grad", func)
        if isinstance(max_norm, bool) or not isinstance(max_norm, Real) or not max_norm > 0:
            raise _errors.ValueError(
                f"clipped_grad: max_norm must be a positive number, not {max_norm!r}"
            )
        if not isinstance(in_dims, tuple | list) or not in_dims or in_dims[0] is not None:
            raise _errors.ValueError(
                "clipped_grad: in_dims must be a tuple that starts with None, for the argument "
                f"that all examples share, as in (None, 0, 0). It is {in_dims!r}."
            )
        check_choice("clipped_grad", "randomness", randomness, RANDOMNESS)
        check_chunk_size("clipped_grad", chunk_size)
        gradient = Gradient("clipped_grad", func, 0, has_aux=False, with_value=True, deferred=True)
        self._mapped = Mapped(gradient, in_dims, 0, randomness, chunk_size)
        self._max_norm = float(max_norm) if max_norm <= sys.float_info.max else math.inf
        self._return_details = return_details

    @eagerly
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        total: list[Tensor] = []
        norms, losses = [], []
        inputs = self._mapped_inputs(args)
        with copying_on_write([x for x, _ in inputs]):
            for grads, chunk_losses in self._mapped.chunks(args, kwargs):
                leaves, structure = trees.flatten(grads)
                del grads
                dtypes = [leaf.dtype for leaf in leaves]
                with torch._C._DisableAutocast():
                    sums, chunk_norms = self._clip_and_sum(leaves, chunk_losses)
                total = [a + b for a, b in zip(total, sums)] if total else sums
                norms.append(chunk_norms)
                losses.append(chunk_losses)
        gradient = trees.unflatten(structure, [x.to(dtype) for x, dtype in zip(total, dtypes)])
        return (gradient, torch.cat(norms), torch.cat(losses)) if self._return_details else gradient

    def _mapped_inputs(self, args: tuple[Any, ...]) -> list[tuple[Any, int]]:
        try:
            leaves, dims, _ = trees.flatten_beside(args[1:], tuple(self._mapped._in_dims[1:]))
        except trees.Mismatch:
            return []  # vmap will say what is wrong.
        return [(leaf, dim) for leaf, dim in zip(leaves, dims) if dim is not None]

    def _clip_and_sum(self, grads: list[Tensor], losses: Tensor) -> tuple[list[Tensor], Tensor]:
        double = any(grad.dtype in (torch.float64, torch.complex128) for grad in grads)
        dtype = torch.float64 if double else torch.float32
        shapes = [grad.shape[1:] for grad in grads]
        values = [_value_of(grad) for grad in grads]
        grads.clear()
        columns = [_norms(value, dtype).to(losses.device, dtype) for value in values]
        norms = row_norms(torch.stack(columns or [torch.zeros_like(losses, dtype=dtype)], 1))
        scales = _scales(norms, self._max_norm)
        # Popped, so that each gradient is freed once it has been used.
        sums = [_weighted_sum(values.pop(), scales).view(shape) for shape in reversed(shapes)]
        return sums[::-1], norms


def _value_of(grad: Tensor) -> Factored | Tensor:
    """Its factors if it still has them; otherwise an ordinary tensor."""
    if isinstance(grad, Deferred):
        if (value := grad.factored()) is not None:
            return value
        grad = grad.build()
    return grad


def _rows(grad: Tensor, dtype: torch.dtype) -> Tensor:
    flat = grad.flatten(1) if grad.dim() > 1 else grad[:, None]
    return flat.to(torch.promote_types(flat.dtype, dtype))


def _norms(value: Factored | Tensor, dtype: torch.dtype) -> Tensor:
    return value.norms() if isinstance(value, Factored) else row_norms(_rows(value, dtype))


def _scales(norms: Tensor, max_norm: float) -> Tensor:
    within = norms <= (max_norm if max_norm <= torch.finfo(norms.dtype).max else math.inf)
    # The inner `where` keeps a norm of 0 out of the quotient, whose derivative would be NaN.
    return torch.where(within, 1, max_norm / torch.where(within, 1, norms))


def _weighted_sum(value: Factored | Tensor, weights: Tensor) -> Tensor:
    if isinstance(value, Factored):
        return value.weighted_sum(weights)
    rows = _rows(value, weights.dtype)
    return weights.to(rows) @ rows
