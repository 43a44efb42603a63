"""Reverse mode: `grad` and `vjp`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext.core import errors, trees
from torchext.core.compiler import OpaqueResult, transform
from torchext.core.scopes import check_callable
from torchext.core.transformed import describe
from torchext.transforms.autograd.differentiated import (
    Argnums,
    Derivative,
    Differentiated,
    flatten_matching,
    flatten_outputs,
)
from torchext.transforms.autograd.recording import Recording
from torchext.transforms.results import unaliased


@transform
def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `(func(*primals), vjp_fn)`, and `aux` after them if `func` returns `(output, aux)`.

    `vjp_fn(cotangents)` takes the structure of the output, and returns a tuple with the
    vector-Jacobian product for each primal. It can be called many times.
    """
    check_callable("vjp", func, "vjp(f, x), and not vjp(f(x), x)")
    if not primals:
        raise errors.TypeError("vjp: pass the arguments to differentiate after func: vjp(func, x)")
    inputs = Differentiated("vjp", func, primals, tuple(range(len(primals))), keep_lazy=True)
    recording = Recording("vjp", func, inputs, {}, has_aux)
    outputs, structure = flatten_outputs("vjp", recording.output)
    vjp_fn = Pullback(inputs, recording, outputs, structure)
    # Copies: the graph may have saved these, and would not notice a write to them.
    output = trees.unflatten(structure, [recording.taken_out(y).clone() for y in outputs])
    if not has_aux:
        return output, vjp_fn
    aux, recording.aux = recording.aux, None
    return output, vjp_fn, trees.map_tensors(Tensor.clone, aux)


class Pullback(OpaqueResult):
    """What `vjp` returns. A closure under `transform` would be part of a reference cycle."""

    def __init__(
        self,
        inputs: Differentiated,
        recording: Recording,
        outputs: list[Tensor],
        structure: trees.Structure,
    ) -> None:
        self._inputs = inputs
        self._recording = recording
        self._outputs = outputs
        self._structure = structure
        self.__name__ = self.__qualname__ = "vjp_fn"

    @transform
    def __call__(
        self, cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> Any:
        recording, outputs = self._recording, self._outputs
        seeds = flatten_matching(
            "vjp", "cotangents", cotangents, outputs, self._structure, "output"
        )
        grads = recording.pull_back(outputs, seeds, retain_graph, create_graph)
        return self._inputs.shaped_results(grads, (*seeds, *recording.inputs))


def grad(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns a function that gives the gradient of `func`, whose output is one real number.

    Args:
        argnums: The positional argument to differentiate, or a tuple of them. Each may be a tensor
            or a container of tensors, and the gradient has the same structure.
        has_aux: `func` returns `(output, aux)`, and the new function returns `(gradient, aux)`.
    """
    return Gradient("grad", func, argnums, has_aux)


def grad_and_value(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but gives `(gradient, output)`, or `(gradient, (output, aux))`."""
    return Gradient("grad_and_value", func, argnums, has_aux, with_value=True)


class Gradient(Derivative):
    def __init__(
        self,
        name: str,
        func: Callable[..., Any],
        argnums: Argnums,
        has_aux: bool,
        *,
        with_value: bool = False,
    ) -> None:
        super().__init__(name, func, argnums, has_aux)
        self._with_value = with_value

    def record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Differentiated, Recording, Tensor]:
        """Runs the function. The last result is the cotangent of its output."""
        inputs = Differentiated(self._name, self._func, args, self._argnums, keep_lazy=True)
        recording = Recording(self._name, self._func, inputs, kwargs, self._has_aux)
        output = recording.output
        if not isinstance(output, Tensor) or output.dim() or not output.is_floating_point():
            raise errors.TypeError(
                f"{self._name}: func must return one real number, as a floating-point tensor with "
                f"no dimensions, but its output is {describe(output)}. Reduce it with .sum(), "
                "return extras with has_aux=True, or use jacrev or vjp."
            )
        value = recording.peel(output)
        if type(value) is not Tensor:
            # A subclass's backward may refuse a plain tensor.
            return inputs, recording, torch.ones_like(value)
        return inputs, recording, torch.ones((), dtype=value.dtype, device=value.device)

    @transform
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, recording, seed = self.record(args, kwargs)
        output = recording.output
        grads = recording.pull_back([output], [seed], False)
        gradient = inputs.shaped_results(grads, recording.inputs)
        if not (self._with_value or self._has_aux):
            return gradient
        extras = recording.aux
        if self._with_value:
            value = recording.taken_out(output)
            extras = (value, extras) if self._has_aux else value
        return gradient, unaliased(extras, (*grads, *recording.inputs))
