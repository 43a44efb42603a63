"""Forward mode: a level whose wrappers are dual tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchext import _torch
from torchext.core import errors, trees
from torchext.core.compiler import transform
from torchext.core.native import C
from torchext.core.scopes import check_callable
from torchext.transforms import subclasses
from torchext.transforms.autograd.differentiated import (
    Differentiated,
    flatten_outputs,
    split_aux,
)
from torchext.transforms.autograd.sparse_tangents import check_unwritten
from torchext.transforms.results import taken_out, unaliased, with_adopted


def _dual(primal: Tensor, tangent: Tensor) -> Tensor:
    if type(primal) is Tensor and type(tangent) is Tensor:
        return _torch.make_dual(primal, tangent, 0)
    with _torch.DisableTorchFunctionSubclass():
        return subclasses.like(primal, _torch.make_dual(primal, tangent, 0), lambda x: x)


def push_forward(
    name: str,
    func: Callable[..., Any],
    inputs: Differentiated,
    tangents: Sequence[Tensor],
    kwargs: dict[str, Any],
    has_aux: bool,
    strict: bool = False,
) -> tuple[Any, Any, Any]:
    """Returns the output, its tangent, and `aux`."""
    level = C.JvpLevel()

    def run() -> tuple[Any, ...]:
        duals = [_dual(x, dx) for x, dx in zip(inputs.leaves, tangents)]
        result = func(*inputs.replaced(duals), **kwargs)
        adopted = level.take_adopted()
        output, aux = split_aux(name, with_adopted(result) if adopted else result, has_aux)
        outputs, structure = flatten_outputs(name, output)
        # A tensor from outside may have a tangent, but that belongs to an outer level.
        found = [None if peel(y) is y else C.tangent_of(y) for y in outputs]
        return outputs, found, structure, aux

    def peel(tensor: Tensor) -> Tensor:
        return level.peel(tensor)[0]

    def run_and_unwrap() -> tuple[Any, Any, Any]:
        outputs, found, structure, aux = level.run(run, (), {})
        values = [taken_out(level, output) for output in outputs]
        for i, tangent in enumerate(found):
            if tangent is None and strict:
                raise RuntimeError(
                    f"{name}: {trees.paths(structure, 'output')[i]} does not depend on the "
                    "primals, and strict=True. With strict=False its tangent is zero."
                )
            if tangent is not None and tangent.layout is not torch.strided:
                check_unwritten(outputs[i], tangent)
            # torch's lazy zeros cannot be written to.
            lazy = tangent is None or _torch.is_lazy_zero(tangent)
            found[i] = torch.zeros_like(values[i]) if lazy else peel(tangent)
        aux = trees.map_tensors(lambda tensor: taken_out(level, tensor), aux)
        return trees.unflatten(structure, values), trees.unflatten(structure, found), aux

    return C.run_in_dual_level(forward_ad, run_and_unwrap)


@transform
def jvp(
    func: Callable[..., Any],
    primals: Any,
    tangents: Any,
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Returns `func(*primals)` and its Jacobian-vector product with `tangents`.

    Args:
        primals: A tuple with the arguments of `func`.
        tangents: A tuple of the same structure and shapes.
        strict: Raise if an output does not depend on the primals.
        has_aux: `func` returns `(output, aux)`, and `aux` is returned third.
    """
    check_callable("jvp", func, "jvp(f, (x,), (v,)), and not jvp(f(x), ...)")
    if not isinstance(primals, tuple) or not primals:
        raise errors.TypeError(
            "jvp: primals must be a non-empty tuple of func's arguments: jvp(func, (x,), (v,))"
        )
    inputs = Differentiated("jvp", func, primals, tuple(range(len(primals))))
    # A write to a primal is a write to its tangent, which must not be the caller's.
    given = [tangent.clone() for tangent in inputs.flatten_tangents(tangents)]
    results = push_forward("jvp", func, inputs, given, {}, has_aux, strict)
    return unaliased(results if has_aux else results[:2], inputs.leaves)
