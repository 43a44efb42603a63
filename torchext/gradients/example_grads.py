"""`example_grads`: statistics of per-example gradients, with few of them ever built."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.core import errors, trees
from torchext.core.compiler import OpaqueResult, transform
from torchext.core.native import C
from torchext.core.transformed import describe, is_differentiable
from torchext.gradients.factors.norms import total_norms
from torchext.gradients.factors.param_grads import ParamGrads, norms_of
from torchext.gradients.recomputed import check_norms, may_postpone, with_history
from torchext.gradients.runs import ExampleRun, Outcome, OverExamples
from torchext.transforms.lazy_inputs import built
from torchext.transforms.vmap import Randomness


def example_grads(
    func: Callable[..., Any],
    in_dims: Any,
    *,
    has_aux: bool = False,
    randomness: Randomness = "error",
) -> Callable[..., "ExampleGrads"]:
    """Returns a function that gives each example's gradient, as an `ExampleGrads`.

    The gradient is with respect to the first argument, a tensor or a container of tensors.

    Args:
        func: Takes the shared first argument and one example, and returns that example's loss.
        in_dims: As for `vmap`, with None for the first argument.
        has_aux: `func` returns `(loss, aux)`.
        randomness: As for `vmap`.
    """
    return ExampleGradients("example_grads", func, in_dims, has_aux, randomness)


class ExampleGradients(OverExamples):
    @transform
    def __call__(self, *args: Any, **kwargs: Any) -> "ExampleGrads":
        run = ExampleRun(self, args, kwargs)
        grads: list[ParamGrads] = []
        outcome = run.run(lambda each, _: grads.extend(each), streaming=False)
        return ExampleGrads(grads, run.structure, outcome)


class ExampleGrads(OpaqueResult):
    """The gradients of a batch's examples. `example_grads` makes it, and it never changes.

    A gradient is a vector over all of the parameters. A result with a row for each example is
    float32, or float64 if a parameter is. One that is like the parameters has their dtypes.
    """

    def __init__(self, grads: list[ParamGrads], structure: trees.Structure, outcome: Outcome):
        self._grads = grads
        self._structure = structure
        self._outcome = outcome
        self._extras = self._computed(lambda x: (x._outcome.losses, x._outcome.aux))

    @property
    @transform
    def losses(self) -> Tensor:
        """Each example's loss (B,)."""
        return self._extras[0]

    @property
    @transform
    def aux(self) -> Any:
        """What `func` returned beside the loss, stacked. None without `has_aux`."""
        return self._extras[1]

    def __len__(self) -> int:
        return self.losses.shape[0]

    def __repr__(self) -> str:
        count = sum(grad.shape.numel() for grad in self._grads)
        return f"<ExampleGrads of {len(self)} examples, over {count:,} parameters>"

    @transform
    def norms(self, *, per_tensor: bool = False) -> Any:
        """Each gradient's L2 norm (B,). With `per_tensor`, a tree like the parameters of those."""

        def compute(x: ExampleGrads) -> Any:
            each = norms_of(x._grads)
            if per_tensor:
                return x._tree([norms.to(x._wide, copy=True) for norms in each])
            return total_norms(each) if each else x._total([])

        return self._computed(compute)

    @transform
    def sum(self, weights: Tensor | None = None) -> Any:
        """The sum over the examples, each times its entry of `weights` (B,)."""
        losses = self._outcome.losses
        weights = torch.ones_like(losses) if weights is None else weights
        if not isinstance(weights, Tensor) or weights.shape != losses.shape or weights.is_complex():
            raise errors.ValueError(
                f"ExampleGrads.sum: weights must be a real tensor of shape {list(losses.shape)}, "
                f"with an entry for each example, but is {describe(weights)}"
            )

        def compute(x: ExampleGrads) -> Any:
            return x._tree([grad.weighted_sum(weights).to(grad.dtype) for grad in x._grads])

        return self._computed(compute, [weights])

    @transform
    def square_sum(self) -> Any:
        """The sum of the elementwise squares: the diagonal of the empirical Fisher matrix."""
        return self._computed(lambda x: x._tree([grad.square_sum() for grad in x._grads]))

    @transform
    def dot(self, tree: Any) -> Tensor:
        """Each gradient's inner product (B,) with `tree`, which is like the parameters."""
        others = self._matching("dot", "tree", built(tree))
        for path, grad, other in zip(trees.paths(self._structure, "tree"), self._grads, others):
            usable = is_differentiable(other) and other.is_complex() <= grad.dtype.is_complex
            if not usable or other.shape != grad.shape:
                raise errors.ValueError(
                    f"ExampleGrads.dot: {path} is {describe(other)}, but must be like its "
                    f"parameter, a {grad.dtype} tensor of shape {list(grad.shape)}"
                )
        return self._computed(lambda x: x._total(map(ParamGrads.dot, x._grads, others)), others)

    @transform
    def gram(self, other: "ExampleGrads | None" = None) -> Tensor:
        """Each gradient's inner product with each of `other`'s (B, len(other)), or of its own."""
        other = self if other is None else other
        if not isinstance(other, ExampleGrads):
            raise errors.TypeError(
                f"ExampleGrads.gram: other must be an ExampleGrads, but is {describe(other)}. For "
                "the inner products with one tree, use dot."
            )
        order = self._matching("gram", "other's parameters", other._tree(range(len(other._grads))))
        for path, ours, i in zip(trees.paths(self._structure, "params"), self._grads, order):
            theirs = other._grads[i]
            if (ours.shape, ours.dtype.is_complex) != (theirs.shape, theirs.dtype.is_complex):
                raise errors.ValueError(
                    f"ExampleGrads.gram: {path} is a {ours.dtype} tensor of shape "
                    f"{list(ours.shape)} here, but in other a {theirs.dtype} tensor of shape "
                    f"{list(theirs.shape)}. Take both gradients by the same parameters."
                )

        def compute(x: ExampleGrads, y: ExampleGrads | None = None) -> Tensor:
            y = x if y is None else y
            parts = (ours.gram(y._grads[i]) for ours, i in zip(x._grads, order))
            return x._total(parts, y._outcome.losses.shape[0])

        return self._computed(compute, [], *([] if other is self else [other]))

    @transform
    def project(self, size: int, *, seed: int = 0) -> Tensor:
        """A random linear map of each gradient (B, size), which keeps inner products on average.

        The map depends on `size`, `seed` and the parameters' names and shapes, and on nothing else.
        """
        if type(size) is not int or size < 1:
            raise errors.ValueError(
                f"ExampleGrads.project: size must be a positive int, not {size!r}"
            )
        if type(seed) is not int:
            raise errors.TypeError(f"ExampleGrads.project: seed must be an int, not {seed!r}")
        keys = trees.paths(self._structure, str(seed))

        def compute(x: ExampleGrads) -> Tensor:
            return x._total((grad.project(size, key) for grad, key in zip(x._grads, keys)), size)

        return self._computed(compute)

    @transform
    def dense(self) -> Any:
        """All of the gradients, built: what `vmap(grad(func))` returns."""
        return self._computed(lambda x: x._tree([grad.dense() for grad in x._grads]))

    @property
    def _wide(self) -> torch.dtype:
        return functools.reduce(torch.promote_types, (x.wide for x in self._grads), torch.float32)

    def _tree(self, leaves: Any) -> Any:
        return trees.unflatten(self._structure, leaves)

    def _total(self, parts: Any, *shape: int) -> Tensor:
        """Sums `parts`, which has a result of shape (B, *shape) for each parameter."""
        losses = self._outcome.losses
        total = losses.new_zeros(losses.shape[0], *shape, dtype=self._wide)
        return functools.reduce(lambda x, part: x + part.to(x.device), parts, total)

    def _matching(self, method: str, what: str, tree: Any) -> list[Any]:
        leaves = trees.flatten_like(tree, self._structure)
        if leaves is None:
            raise errors.ValueError(
                f"ExampleGrads.{method}: {what} must have the structure of the parameters. "
                f"{trees.difference(self._structure, trees.flatten(tree)[1])}"
            )
        return leaves

    def _computed(
        self, compute: Callable[..., Any], tensors: Any = (), *others: "ExampleGrads"
    ) -> Any:
        """`compute(self, *others)`, differentiable by what they depend on, and by `tensors`."""

        def again() -> Any:
            return _no_autocast(compute, *(each._with_history() for each in (self, *others)))

        inputs = [x for each in (self, *others) for x in each._outcome.inputs]
        if not inputs or not C.derivatives_of(inputs)[0]:
            return _no_autocast(compute, self, *others)
        has_history = any(each._outcome.losses.requires_grad for each in (self, *others))
        if has_history or not may_postpone():
            return again()
        with torch.no_grad():
            results = _no_autocast(compute, self, *others)
        return with_history("example_grads", results, again, [*inputs, *tensors])

    def _with_history(self) -> "ExampleGrads":
        if self._outcome.again is None:
            return self
        grads: list[ParamGrads] = []
        outcome = self._outcome.again(lambda each, _: grads.extend(each))
        with torch.no_grad():
            first = C.run_in_frame(None, _no_autocast, (norms_of, self._grads))
            second = C.run_in_frame(None, _no_autocast, (norms_of, grads))
        check_norms("example_grads", first, second)
        return ExampleGrads(grads, self._structure, outcome)


def _no_autocast(function: Callable[..., Any], *args: Any) -> Any:
    with _torch.DisableAutocast():
        return function(*args)
