"""`linearize`: a pullback is linear in its cotangents, and its own pullback is the `jvp`."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from torchext.core import errors, trees
from torchext.core.compiler import OpaqueResult, transform
from torchext.core.graphs import grad_fns, reachable_nodes
from torchext.core.scopes import check_callable
from torchext.transforms.autograd.differentiated import (
    Differentiated,
    flatten_outputs,
)
from torchext.transforms.autograd.recording import Recording, is_differentiated
from torchext.transforms.autograd.tangents import asymmetric_like


@transform
def linearize(func: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[..., Any]]:
    """Returns `func(*primals)`, and a function from tangents to the Jacobian-vector product.

    That function takes a tangent for each primal. It does not run `func` again, and can be mapped
    and differentiated.
    """
    check_callable("linearize", func, "linearize(f, x), and not linearize(f(x), x)")
    if not primals:
        raise errors.TypeError("linearize: pass func's arguments after it: linearize(func, x)")
    # Copies: the graph saves them, and would not notice a write to them.
    primals = trees.map_tensors(Tensor.clone, primals)
    inputs = Differentiated("linearize", func, primals, tuple(range(len(primals))))
    recording = Recording("linearize", func, inputs, {}, False)
    outputs, structure = flatten_outputs("linearize", recording.output)
    values = [recording.taken_out(output).clone() for output in outputs]

    def pull_back(*seeds: Tensor) -> list[Tensor]:
        with contextlib.ExitStack() as hooks:
            for node in filter(_is_custom, reachable_nodes(grad_fns(outputs))):
                hooks.enter_context(node.register_hook(partial(_check_linear, node.name())))
            return recording.pull_back(outputs, [x.clone() for x in seeds], retain_graph=True)

    # Any point will do for a linear function. At this one, a gradient of zeros means none.
    point = tuple(map(asymmetric_like, values))
    seeds = Differentiated("linearize", pull_back, point, tuple(range(len(point))))
    transposed = Recording("linearize", pull_back, seeds, {}, False)
    jvp_fn = Pushforward(inputs, transposed, seeds, structure, list(map(recording.peel, outputs)))
    return trees.unflatten(structure, values), jvp_fn


def _is_custom(node: Node) -> bool:
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()


def _check_linear(name: str, grads: Any, cotangents: Any) -> None:
    """Raises for a gradient that autograd did not record, which would pass for a constant."""
    sources = {x.grad_fn for x in cotangents if x is not None and x.grad_fn}
    for grad in grads if sources else ():
        if grad is not None and sources.isdisjoint(reachable_nodes([grad.grad_fn])) and grad.any():
            raise NotImplementedError(
                f"linearize: {name} is not made of differentiable torch operators, so it cannot "
                "be transposed. Give its Function a jvp, and call torchext.jvp."
            )


class Pushforward(OpaqueResult):
    """What `linearize` returns."""

    def __init__(
        self,
        inputs: Differentiated,
        transposed: Recording,
        seeds: Differentiated,
        structure: trees.Structure,
        values: list[Tensor],
    ) -> None:
        self._values = values
        self._inputs = inputs
        self._transposed = transposed
        self._seeds = seeds
        self._structure = structure
        self.__name__ = self.__qualname__ = "jvp_fn"

    @transform
    def __call__(self, *tangents: Any) -> Any:
        inputs, transposed = self._inputs, self._transposed
        given = inputs.flatten_tangents(tangents)
        # Not from the pullback's results, which a saved output gives the ended level's history.
        create_graph = is_differentiated([*self._values, *given])
        products = transposed.pull_back(transposed.output, given, True, create_graph)
        return trees.unflatten(self._structure, self._seeds.shaped_results(products, given))
