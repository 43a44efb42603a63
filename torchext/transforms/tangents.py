"""Tangents for what has only a backward. A backward is linear, and its own backward is the jvp."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext import _operators
from torchext._native import C
from torchext.transforms import trees
from torchext.transforms.base import Differentiated, is_differentiable
from torchext.transforms.reverse import Recording


def _record(func: Callable[..., Any], tensors: Sequence[Tensor]) -> Recording:
    inputs = Differentiated("jvp", func, (list(tensors),), 0)
    return Recording("jvp", func, inputs, {}, has_aux=False)


def transpose(
    what: str,
    backward: Callable[[list[Tensor]], Sequence[Tensor | None]],
    outputs: Sequence[Tensor],
    tangents: Sequence[Tensor | None],
) -> list[Tensor]:
    """The tangents of `outputs`, given those of the inputs that `backward` has gradients for."""
    recording = _record(backward, [torch.zeros_like(output) for output in outputs])
    pairs = [(g, t) for g, t in zip(recording.output, tangents) if g is not None and t is not None]
    for grad, _ in pairs:
        # A gradient that ignores the incoming one must be zero, or it was computed out of sight.
        if not recording.depends(grad) and not _stays_zero(backward, outputs, tangents, recording):
            raise NotImplementedError(
                f"jvp: {what} has no forward-mode derivative, and its backward is not made of "
                "torch operators from which one could be derived. Give it a jvp, or use reverse "
                "mode (grad, vjp or jacrev)."
            )
    return recording.pull_back([g for g, _ in pairs], [t for _, t in pairs], retain_graph=False)


def _stays_zero(
    backward: Callable[[list[Tensor]], Sequence[Tensor | None]],
    outputs: Sequence[Tensor],
    tangents: Sequence[Tensor | None],
    recording: Recording,
) -> bool:
    # Uneven, so that no symmetry of the function cancels it.
    probes = [
        torch.arange(1, y.numel() + 1, device=y.device).view(y.shape).sin().to(y.dtype)
        for y in outputs
    ]
    return not any(
        traced is not None and tangent is not None and not recording.depends(traced) and grad.any()
        for grad, traced, tangent in zip(backward(probes), recording.output, tangents)
        if grad is not None
    )


def tangent_from_backward(name: str, arguments: tuple[Any, ...]) -> Any:
    """Calls an operator on dual tensors of the current level, with no forward-mode formula."""
    op = _operators.by_name(name)
    level = C.current_frame().level
    leaves, structure = trees.flatten(arguments)
    tangents = {}
    for i, leaf in enumerate(leaves):
        ours = is_differentiable(leaf) and level.peel(leaf)[0] is not leaf
        if ours and C.tangent_of(leaf) is not None:
            leaves[i], tangents[i] = torch._unpack_dual(leaf, 0)

    def run(primals: list[Tensor]) -> Any:
        given = dict(zip(tangents, primals))
        values = trees.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
        return _operators.call(op, values)

    recording = _record(run, [leaves[i] for i in tangents])
    results, result_structure = trees.flatten(recording.output)
    live = [i for i, y in enumerate(results) if is_differentiable(y) and recording.depends(y)]
    roots = [results[i] for i in live]
    results = [recording.peel(y) if isinstance(y, Tensor) else y for y in results]
    if live:
        pushed = transpose(
            name,
            lambda seeds: recording.pull_back(roots, seeds, retain_graph=True),
            [results[i] for i in live],
            list(tangents.values()),
        )
        for i, tangent in zip(live, pushed):
            results[i] = torch._make_dual(results[i], tangent, 0).clone()
    return trees.unflatten(result_structure, results)
