"""`clipped_grad`: the sum of per-example gradients, each clipped, with few of them ever built."""

import copy
import itertools
import math
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from torchext.core import errors, trees
from torchext.core.checks import require
from torchext.core.compiler import transform
from torchext.core.scopes import check_choice
from torchext.core.transformed import describe
from torchext.gradients.factors.norms import is_traced, is_transformed, total_norms
from torchext.gradients.factors.param_grads import ParamGrads, norms_of, scaled
from torchext.gradients.recomputed import check_norms, with_history
from torchext.gradients.runs import ExampleRun, Outcome, OverExamples
from torchext.transforms.batching.joining import Examples
from torchext.transforms.vmap import Randomness

Nonfinite = Literal["propagate", "drop", "error"]
Bound = float | Tensor

# Divided by the largest float32, a bound of this size still gives a scale with 18 significant bits.
_SMALL_BOUND = 2.0**-3


def clipped_grad(
    func: Callable[..., Any],
    max_norm: Any,
    in_dims: Any,
    *,
    chunk_size: int | None = None,
    randomness: Randomness = "error",
    return_details: bool = False,
    has_aux: bool = False,
    nonfinite: Nonfinite = "propagate",
) -> Callable[..., Any]:
    """Returns a function that sums per-example gradients, each of L2 norm at most `max_norm`.

    The gradient is with respect to the first argument, and has its structure. The sum for a
    float16 or bfloat16 tensor is float32: rounded, one example could move it beyond `max_norm`.

    Args:
        func: Takes the shared first argument and one example, and returns that example's loss.
        max_norm: A number, or a tensor that holds one at each call, for the norm over all of the
            first argument. Or a tree of those, like the first argument, for each of its tensors.
        in_dims: As for `vmap`, with None for the first argument.
        chunk_size, randomness: As for `vmap`.
        return_details: Return `(gradient, norms, losses)`, with each example's norm before
            clipping and its loss. The norms are a tree if `max_norm` is.
        has_aux: `func` returns `(loss, aux)`. The stacked `aux` is returned last.
        nonfinite: Whether an example whose gradient holds an inf or a NaN makes the sum NaN
            (`"propagate"`), is left out (`"drop"`), or raises (`"error"`).
    """
    return ClippedGradient(
        func, max_norm, in_dims, chunk_size, randomness, return_details, has_aux, nonfinite
    )


class ClippedGradient(OverExamples):
    def __init__(
        self,
        func: Callable[..., Any],
        max_norm: Any,
        in_dims: Any,
        chunk_size: int | None,
        randomness: Randomness,
        return_details: bool,
        has_aux: bool,
        nonfinite: Nonfinite,
    ) -> None:
        super().__init__("clipped_grad", func, in_dims, has_aux, randomness, chunk_size)
        check_choice("clipped_grad", "nonfinite", nonfinite, get_args(Nonfinite))
        self._max_norm = checked_bounds("clipped_grad", max_norm)
        self._return_details = return_details
        self._nonfinite = nonfinite

    @transform
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = ExampleRun(self, args, kwargs)
        bounds = bounds_for("clipped_grad", self._max_norm, run.structure)
        total = ClippedSum(bounds, self._nonfinite)
        try:
            outcome = run.run(total.add, streaming=True)
        except Exception:
            # The values that an empty batch reads are made up, and may fail the function's checks.
            if type(run.size) is not int or run.size or self._has_aux or self._func is _any_loss:
                raise
            (unchecked := copy.copy(self))._func = _any_loss
            return unchecked(*args, **kwargs)
        results = self._results(total, outcome, run.structure)
        if (repeat := outcome.again) is None:
            return results

        norms = total.norms()

        def again() -> Any:
            total = ClippedSum(bounds, self._nonfinite)
            outcome = repeat(total.add)
            check_norms("clipped_grad", norms, total.norms())
            return self._results(total, outcome, run.structure)

        inputs = outcome.inputs + trees.tensors_in(bounds)
        return with_history("clipped_grad", results, again, inputs)

    def _results(self, total: "ClippedSum", outcome: Outcome, structure: trees.Structure) -> Any:
        results = [trees.unflatten(structure, total.sums())]
        if self._return_details:
            norms = total.norms()
            if isinstance(self._max_norm, Bound):
                whole = norms[0] if norms else torch.zeros_like(outcome.losses, dtype=torch.float32)
                results += [whole, outcome.losses]
            else:
                results += [trees.unflatten(structure, norms), outcome.losses]
        if self._has_aux:
            results.append(outcome.aux)
        return tuple(results) if len(results) > 1 else results[0]


def _any_loss(params: Any, /, *args: Any, **kwargs: Any) -> Any:
    return sum(x.sum().real for x in trees.tensors_in(params))


def checked_bounds(name: str, max_norm: Any) -> Any:
    bounds, structure = trees.flatten(max_norm)
    paths = trees.paths(structure, f"{name}: max_norm")
    return trees.unflatten(structure, list(map(_checked_bound, bounds, paths)))


def bounds_for(name: str, max_norm: Any, structure: trees.Structure) -> Bound | list[Bound]:
    """One for all the parameters, or one for each."""
    bounds = max_norm if isinstance(max_norm, Bound) else trees.flatten_like(max_norm, structure)
    if bounds is None:
        raise errors.ValueError(
            f"{name}: max_norm must be one bound, or have the structure of the parameters. "
            f"{trees.difference(structure, trees.flatten(max_norm)[1])}"
        )
    if tensors := trees.tensors_in(bounds):
        least = torch.stack([x.detach().to(tensors[0].device) for x in tensors]).min()
        require(least > 0, f"{name}: max_norm must be positive")
    return bounds


def _checked_bound(bound: Any, path: str) -> Bound:
    if isinstance(bound, Tensor):
        if bound.dim() or bound.is_complex() or bound.dtype is torch.bool:
            raise errors.ValueError(
                f"{path} must be a positive number, or a real tensor with no "
                f"dimensions, but is {describe(bound)}"
            )
        return bound
    if isinstance(bound, bool) or not isinstance(bound, Real) or bound <= 0 or bound != bound:
        raise errors.ValueError(f"{path} must be a positive number, not {bound!r}")
    return float(bound) if bound <= sys.float_info.max else math.inf


class ClippedSum:
    """The clipped sum of the gradients that have been added, and their norms."""

    def __init__(self, bounds: Bound | list[Bound], nonfinite: Nonfinite, gain: Bound = 1) -> None:
        """The sum is multiplied by `gain`."""
        self._bounds, self._gain = bounds, gain
        self._nonfinite = nonfinite
        self._sums: list[Tensor] = []
        self._units: list[Bound] = []
        self._order: list[int] = []
        self._norms: list[list[Tensor]] = []

    def add(self, grads: list[ParamGrads], examples: Examples | None) -> None:
        if not grads:
            return
        if is_traced():
            grads[:] = map(ParamGrads.materialized, grads)
        norms, bounds = norms_of(grads), self._bounds
        if not isinstance(bounds, list):
            norms, bounds = [total_norms(norms)], [bounds]
        kept = self._kept(norms, examples)
        tiny = max(torch.finfo(grad.wide).tiny for grad in grads)
        self._units = [_unit(each, bound, tiny) for each, bound in zip(norms, bounds)]
        scales = [
            scaled(_scales(*each, kept), self._gain) for each in zip(norms, bounds, self._units)
        ]
        self._order += examples or ()
        self._norms.append(norms)
        sums = []
        # Popped, so that each gradient is freed once it has been used.
        while grads:
            part = grads.pop().weighted_sum(scales[len(grads) % len(scales)], kept)
            sums.append(self._sums.pop() + part if self._sums else part)
        self._sums = sums[::-1]

    def sums(self) -> list[Tensor]:
        """Each parameter's clipped sum, in at least float32."""
        return list(map(scaled, self._sums, itertools.cycle(self._units)))

    def norms(self) -> list[Tensor]:
        """The norms that each bound applies to, in the examples' order."""
        columns = [torch.cat(column) for column in zip(*self._norms)]
        if self._order == sorted(self._order):
            return columns
        places = torch.tensor(self._order, device="cpu").argsort()
        return [column[places] for column in columns]

    def _kept(self, norms: list[Tensor], examples: Examples | None) -> Tensor | None:
        """A mask of the examples to sum, or None for all. Raises under `nonfinite="error"`."""
        if self._nonfinite == "propagate":
            return None
        finite = torch.stack([each.to(norms[0].device) for each in norms]).isfinite().all(0)
        if self._nonfinite == "drop":
            return finite
        advice = "Pass nonfinite='drop' to leave such examples out."
        if is_transformed() or finite.is_meta:
            require(finite.all(), f"clipped_grad: a gradient is not finite. {advice}")
        elif bad := (~finite).nonzero()[:, 0].tolist():
            example = examples[bad[0]] if examples else bad[0]
            raise RuntimeError(
                f"clipped_grad: the gradient of example {example} is not finite. {advice}"
            )
        return None


def _unit(norms: Tensor, bound: Bound, tiny: float) -> Bound:
    """What the sum is divided by, until it is returned.

    A small bound over a large norm is subnormal, and can be rounded up by any amount. So can a
    factor times that scale. In units of the bound, neither is subnormal.
    """
    if isinstance(bound, Tensor):
        return bound.detach().to(norms).clamp(tiny, 1)
    return 1.0 if bound >= _SMALL_BOUND else max(bound, tiny)


def _scales(norms: Tensor, bound: Bound, unit: Bound, kept: Tensor | None) -> Tensor:
    if isinstance(bound, Tensor):
        bound = bound.to(norms)
    elif bound > torch.finfo(norms.dtype).max:
        bound = math.inf
    within = norms <= bound
    # The inner `where` keeps a norm of 0 out of the quotient, whose derivative would be NaN.
    # `div`, since a number over a tensor takes a reciprocal, which can leave the range.
    scales = torch.where(within, 1 / unit, torch.div(bound / unit, torch.where(within, 1, norms)))
    return scales if kept is None else torch.where(kept.to(norms.device), scales, 0)
