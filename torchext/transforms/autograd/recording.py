"""A run in a `grad` level, whose wrappers carry an ordinary autograd graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.control.eager.skipped import check_gradients
from torchext.core import trees
from torchext.core.native import C
from torchext.core.transformed import is_differentiable
from torchext.lazy import Lazy
from torchext.transforms.autograd.differentiated import Differentiated, split_aux
from torchext.transforms.lazy_inputs import built, map_lazily
from torchext.transforms.results import taken_out, with_adopted

# An extension point, for `gradients/`: runs a backward pass that builds no graph.
run_first_order: Callable[[Callable[[], Any], bool], Any] = NotImplemented


def is_differentiated(tensors: Sequence[Tensor]) -> bool:
    """Whether any level takes a derivative through them, in either mode."""
    return any(C.derivatives_of(tensors))


def is_first_derivative(tensors: Sequence[Tensor]) -> bool:
    """Whether one level takes a gradient with respect to `tensors`, and nothing else does."""
    levels = {C.level_of(x) for x in tensors if x.requires_grad}
    if len(levels) != 1 or (level := levels.pop()) is None:
        return False
    below = [level.peel(x)[0] for x in tensors]
    return C.derivatives_of(tensors) == (True, False) and not is_differentiated(below)


def requiring_grad(tensor: Tensor) -> Tensor:
    """Makes a tensor with a tangent or an outer derivative require grad, for code that asks."""
    tensor = C.as_argument(tensor)
    if tensor.requires_grad or not is_differentiable(tensor) or not any(C.derivatives_of([tensor])):
        return tensor
    return tensor.clone().requires_grad_()


class Recording:
    """A function's run in a new level, whose graph can be pulled back after the level has ended.

    By then the saved wrappers act as their values, so a backward pass is work for the levels below
    alone, and builds a graph only if one of those needs it.
    """

    def __init__(
        self,
        name: str,
        func: Callable[..., Any],
        inputs: Differentiated,
        kwargs: dict[str, Any],
        has_aux: bool,
    ) -> None:
        self._level = level = C.GradLevel()
        leaves = [
            self._wrap_lazily(x, inputs, i) if type(x) is Lazy else level.wrap_input(x, None)
            for i, x in enumerate(inputs.leaves)
        ]
        result = level.run(func, inputs.replaced(leaves), kwargs)
        # Kept for the backward pass, in which a checkpoint may need them.
        self.adopted = level.take_adopted()
        if self.adopted:
            result = level.run(with_adopted, (result,), {})
        self._sources = inputs.leaves if inputs.has_lazy else None
        # What is differentiated, without any `Lazy` that was never built.
        self.inputs: tuple[Any, ...] = tuple(leaves)
        if self._sources:
            result = built(result)
            used = [x.unwrap() if type(x) is Lazy else x for x in leaves]
            self._used, self._used_structure = trees.flatten(used)
            self.inputs = tuple(x for x in self._used if type(x) is not Lazy)
        self.output, aux = split_aux(name, result, has_aux)
        self.aux = trees.map_tensors(self.taken_out, aux) if has_aux else None

    def _wrap_lazily(self, lazy: Lazy[Any], inputs: Differentiated, position: int) -> Lazy[Any]:
        level = self._level
        return map_lazily(lazy, lambda leaf: level.wrap_input(inputs.checked(leaf, position), None))

    def _with_lazy(self, grads: list[Tensor], sources: list[Any]) -> list[Any]:
        """Adds a gradient for each `Lazy` that was never built: a `Lazy` of zeros."""
        given = iter(grads)
        merged = [x if type(x) is Lazy else next(given) for x in self._used]
        return [
            map_lazily(source, torch.zeros_like) if type(grad) is Lazy else grad
            for grad, source in zip(trees.unflatten(self._used_structure, merged), sources)
        ]

    def peel(self, tensor: Tensor) -> Tensor:
        return self._level.peel(tensor)[0]

    def taken_out(self, tensor: Tensor) -> Tensor:
        return taken_out(self._level, tensor)

    def depends(self, output: Tensor) -> bool:
        """Whether `output` has any history at this level."""
        return output.requires_grad and self.peel(output) is not output

    def pull_back(
        self,
        outputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        retain_graph: bool,
        create_graph: bool | None = None,
        deferred: bool = False,
    ) -> list[Tensor]:
        """With `deferred`, a gradient under vmap may hold a `Deferred`, for the caller to use."""
        pairs = [pair for pair in zip(outputs, cotangents) if self.depends(pair[0])]
        grads: Sequence[Tensor | None] = [None] * len(self.inputs)
        if pairs and self.inputs:
            roots, seeds = zip(*pairs)
            if create_graph is None:
                # Without grad mode, torch picks backward kernels that have no tangent either.
                create_graph = is_differentiated([*map(self.peel, roots), *seeds])
            backward = functools.partial(
                _torch.run_backward,
                *(roots, seeds, retain_graph or create_graph, create_graph, self.inputs),
                allow_unreachable=True,
                accumulate_grad=False,
            )
            # A deferred value could not be differentiated.
            grads = backward() if create_graph else run_first_order(backward, deferred)
            if not deferred:
                check_gradients(
                    map(self.peel, roots), (self.peel(x) for x in grads if x is not None)
                )
        self.reached = [grad is not None for grad in grads]
        found = [
            torch.zeros_like(self.peel(leaf)) if grad is None else self.peel(grad)
            for leaf, grad in zip(self.inputs, grads)
        ]
        return self._with_lazy(found, self._sources) if self._sources else found
