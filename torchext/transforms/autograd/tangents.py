"""Tangents for what has only a backward. A backward is linear, and its own backward is the jvp."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.core import frames, operators, trees
from torchext.core.native import C
from torchext.core.transformed import is_differentiable
from torchext.transforms.autograd import sparse_tangents
from torchext.transforms.autograd.differentiated import Differentiated
from torchext.transforms.autograd.recording import Recording


def _record(func: Callable[..., Any], tensors: Sequence[Tensor]) -> Recording:
    inputs = Differentiated("jvp", func, (list(tensors),), 0)
    return Recording("jvp", func, inputs, {}, has_aux=False)


@frames.errors_are_refusals()
def transpose(
    what: str,
    backward: Callable[[list[Tensor]], Sequence[Tensor | None]],
    outputs: Sequence[Tensor],
    tangents: Sequence[Tensor | None],
    crossed_no_grad: Container[int],
) -> list[Tensor]:
    """The tangents of `outputs`, given those of the inputs that `backward` has gradients for."""
    recording = _record(backward, [torch.zeros_like(output) for output in outputs])
    grads = recording.output
    used = [i for i, pair in enumerate(zip(grads, tangents)) if all(x is not None for x in pair)]
    # A backward may count on `no_grad`, as one for an implicit function's root does.
    if any(i in crossed_no_grad for i in used):
        raise RuntimeError(
            f"jvp: {what} has no jvp, and an input was computed under no_grad, which stops only "
            "reverse mode. A tangent derived from its backward could be wrong. Detach what "
            "no_grad is to hide, or use grad, vjp or jacrev."
        )
    seeds: list[Any] = [tangents[i] for i in used]
    pushed = recording.pull_back([grads[i] for i in used], seeds, retain_graph=False)
    # A gradient that ignores the incoming one must be zero, or autograd did not record it.
    unseen = [i for i in used if not (any(recording.reached) and recording.depends(grads[i]))]
    if unseen:
        probed = backward([asymmetric_like(output) for output in outputs])
        if any(grad is not None and grad.any() for grad in (probed[i] for i in unseen)):
            raise NotImplementedError(
                f"jvp: {what} has no forward-mode derivative, and its backward is not made of "
                "differentiable torch operators from which one could be derived. Give it a jvp, "
                "or use reverse mode (grad, vjp or jacrev)."
            )
    return pushed


def asymmetric_like(tensor: Tensor) -> Tensor:
    """A fixed tensor with irregular values, which no symmetry of a function cancels."""
    counts = torch.arange(1, tensor.numel() + 1, device=tensor.device)
    return counts.view(tensor.shape).sin().to(tensor.dtype)


def _has_own_tangent(value: Any) -> bool:
    """Whether `value` is a dual tensor of the innermost level."""
    if (frame := C.current_frame()) is None or not is_differentiable(value):
        return False
    return frame.level.peel(value)[0] is not value and C.tangent_of(value) is not None


def tangent_from_backward(name: str, arguments: tuple[Any, ...]) -> Any:
    """Calls an operator on dual tensors of the current level, with no forward-mode formula."""
    op = operators.by_name(name)
    leaves, structure = trees.flatten(arguments)
    tangents: dict[int, Tensor] = {}
    crossed = []
    for i, leaf in enumerate(leaves):
        if _has_own_tangent(leaf):
            # torch's own backward formulas are plain derivatives.
            if op.namespace != "aten" and C.has_crossed_no_grad(leaf):
                crossed.append(len(tangents))
            leaves[i], tangents[i] = _torch.unpack_dual(leaf, 0)
            sparse_tangents.check_unwritten(leaf, tangents[i])

    if (rule := sparse_tangents.rule_for(op, leaves)) is not None:
        beside = trees.unflatten(structure, [tangents.get(i) for i in range(len(leaves))])
        return sparse_tangents.call(op, rule, trees.unflatten(structure, leaves), beside)

    def run(primals: list[Tensor]) -> Any:
        given = dict(zip(tangents, primals))
        values = trees.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
        return operators.call(op, values)

    recording = _record(run, [leaves[i] for i in tangents])
    results, result_structure = trees.flatten(recording.output)
    live = [i for i, y in enumerate(results) if is_differentiable(y) and recording.depends(y)]
    roots = [results[i] for i in live]
    results = [recording.peel(y) if isinstance(y, Tensor) else y for y in results]
    if live and op.namespace == "aten" and any(map(sparse_tangents.is_sparse, (*leaves, *results))):
        # A backward is masked to a pattern, and so need not be the transpose of the tangent.
        with frames.errors_are_refusals():
            raise NotImplementedError(
                f"jvp: {name} has no forward-mode derivative for sparse tensors. Compute it from "
                "their values(), or use reverse mode (grad, vjp or jacrev)."
            )
    if live:
        backward = partial(recording.pull_back, roots, retain_graph=True)
        outputs = [results[i] for i in live]
        pushed = transpose(name, backward, outputs, list(tangents.values()), crossed)
        for i, tangent in zip(live, pushed):
            results[i] = _torch.make_dual(results[i], tangent, 0).clone()
    return trees.unflatten(result_structure, results)
