"""`clipped_grad`: the sum of per-example gradients, each clipped, with few of them ever built."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchext import _errors
from torchext._compiler import eagerly
from torchext._scopes import check_choice
from torchext.transforms.batching.deferred import Deferred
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
        self._max_norm = float(max_norm)
        self._return_details = return_details

    @eagerly
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        total: list[Tensor] = []
        norms, losses = [], []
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

    def _clip_and_sum(self, grads: list[Tensor], losses: Tensor) -> tuple[list[Tensor], Tensor]:
        double = any(grad.dtype in (torch.float64, torch.complex128) for grad in grads)
        dtype = torch.float64 if double else torch.float32
        squares = torch.zeros_like(losses, dtype=dtype)
        for grad in grads:
            squares = squares + _squared_norms(grad, dtype).to(squares.device)
        # Clamped under the root, which has no derivative at 0.
        scales = self._max_norm * squares.clamp(min=self._max_norm**2).rsqrt()
        scales = torch.where(squares <= self._max_norm**2, 1, scales)
        # Popped, so that each gradient's factors are freed as soon as they have been used.
        sums = [_weighted_sum(grads.pop(), scales) for _ in range(len(grads))]
        return sums[::-1], squares.sqrt()


def _rows(grad: Tensor, dtype: torch.dtype) -> Tensor:
    built = grad.build() if isinstance(grad, Deferred) else grad
    flat = built.reshape(len(built), built.shape[1:].numel())
    return flat.to(torch.promote_types(flat.dtype, dtype))


def _squared_norms(grad: Tensor, dtype: torch.dtype) -> Tensor:
    deferred = isinstance(grad, Deferred) and not grad.is_built
    if deferred and (squares := grad.squared_norms(dtype)) is not None:  # type: ignore[attr-defined]
        return squares
    return torch.linalg.vector_norm(_rows(grad, dtype), dim=1).square()


def _weighted_sum(grad: Tensor, weights: Tensor) -> Tensor:
    if isinstance(grad, Deferred) and not grad.is_built:
        return grad.weighted_sum(weights.to(grad.device))
    rows = _rows(grad, weights.dtype)
    return (weights.to(rows) @ rows).view(grad.shape[1:])
