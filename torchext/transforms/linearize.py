"""`linearize`: a pullback is linear in its cotangents, and its own pullback is the `jvp`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext import _errors
from torchext._compiler import Intermediate, transform
from torchext._scopes import check_callable
from torchext.transforms.autograd.differentiated import (
    Differentiated,
    flatten_matching,
    flatten_outputs,
)
from torchext.transforms.autograd.recording import Recording
from torchext.transforms.value import trees


@transform
def linearize(func: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[..., Any]]:
    """Returns `func(*primals)`, and a function from tangents to the Jacobian-vector product.

    That function takes a tangent for each primal. It does not run `func` again, and can be mapped
    and differentiated.
    """
    check_callable("linearize", func, "linearize(f, x), and not linearize(f(x), x)")
    if not primals:
        raise _errors.TypeError("linearize: pass func's arguments after it: linearize(func, x)")
    # Copies: the graph saves them, and would not notice a write to them.
    primals = trees.map_tensors(Tensor.clone, primals)
    inputs = Differentiated("linearize", func, primals, tuple(range(len(primals))))
    recording = Recording("linearize", func, inputs, {}, False)
    outputs, structure = flatten_outputs("linearize", recording.output)
    values = [recording.taken_out(output).clone() for output in outputs]

    def pull_back(*seeds: Tensor) -> list[Tensor]:
        return recording.pull_back(outputs, seeds, retain_graph=True)

    zeros = tuple(map(torch.zeros_like, values))
    seeds = Differentiated("linearize", pull_back, zeros, tuple(range(len(zeros))))
    transposed = Recording("linearize", pull_back, seeds, {}, False)
    return trees.unflatten(structure, values), Pushforward(inputs, transposed, seeds, structure)


class Pushforward(Intermediate):
    """What `linearize` returns."""

    def __init__(
        self,
        inputs: Differentiated,
        transposed: Recording,
        seeds: Differentiated,
        structure: trees.Structure,
    ) -> None:
        self._inputs = inputs
        self._transposed = transposed
        self._seeds = seeds
        self._structure = structure
        self.__name__ = self.__qualname__ = "jvp_fn"

    @transform
    def __call__(self, *tangents: Any) -> Any:
        inputs, transposed = self._inputs, self._transposed
        given = flatten_matching(
            "linearize", "tangents", tangents, inputs.leaves, inputs.structure, "primals"
        )
        products = transposed.pull_back(transposed.output, given, retain_graph=True)
        return trees.unflatten(self._structure, self._seeds.shaped_results(products, given))
