"""A backward pass inside `grad` or `jvp`, and the tensors that the function has captured.

Those are constants in the level's graph. Their history is in the graph of the values below it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext.control.eager.autograd import accumulate
from torchext.control.eager.skipped import check_gradients
from torchext.core.graphs import grad_fns, leaves_of, nodes_of, reachable_nodes
from torchext.core.native import C


def run_backward(engine: Any, args: tuple[Any, ...], options: dict[str, Any] | None) -> Any:
    """Replaces the engine's `run_backward`, for a pass that starts at a running level."""
    inputs, options = args[4], options or {}
    levels, frame = [], C.current_frame()
    while frame is not None and isinstance(frame.level, C.DerivativeLevel):
        levels.append(frame.level)
        frame = frame.parent
        if inputs:
            # The inputs may belong to any of the enclosing derivatives.
            _run_below(levels, frame, args, options)
    if levels and not inputs:
        _run_below(levels, frame, args, options)
    backward = partial(C.unhooked_backward, engine)
    if options.get("accumulate_grad"):
        return accumulate(lambda given: backward(given, options), args)
    gradients = backward(args, options)
    # A gradient that is kept as factors is for the caller to check.
    dense = (x for x in gradients if x is not None and type(C.innermost(x)) is Tensor)
    check_gradients(args[0], dense)
    return gradients


def _run_below(
    levels: Sequence[C.Level], frame: C.Frame | None, args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """Repeats the pass in `frame`, which lies just below `levels`, for what they have captured."""
    roots, seeds, _, create_graph, inputs = args[:5]
    pairs = [
        (root, seed)
        for root, seed in zip(roots, seeds)
        if isinstance(root, Tensor) and C.level_of(root) is levels[0]
        if root.requires_grad and _below(levels, root).requires_grad
    ]
    if not pairs:
        return
    values, cotangents = ([_below(levels, x) for x in column] for column in zip(*pairs))
    captured = _reached(levels, values, inputs) if inputs else _leaves(levels, roots, values)
    if captured and (create_graph or not options.get("accumulate_grad")):
        levels[0].refuse(
            f"{levels[0].name}: torch.autograd.grad, or a backward() with create_graph=True, "
            "reaches a tensor from outside the function, which is a constant inside it. "
            "Start a graph with `x = x.detach().requires_grad_()`, or nest another grad."
        )
    if captured:
        # A backward pass after the transform may need that graph again.
        below = values, cotangents, True, False, None, captured
        C.run_in_frame(frame, torch.autograd.backward, below)


def _below(levels: Sequence[C.Level], tensor: Tensor) -> Tensor:
    for level in levels:
        tensor = level.peel(tensor)[0]
    return tensor


def _reached(
    levels: Sequence[C.Level], values: Sequence[Tensor], inputs: Sequence[Any]
) -> list[Tensor]:
    """Those of `inputs` that are from outside, and that `values` depend on."""
    outside = [
        x for x in inputs if isinstance(x, Tensor) and x.requires_grad and _below(levels, x) is x
    ]
    nodes = set(reachable_nodes(grad_fns(values))) if outside else set()
    leaves = set(map(id, leaves_of(nodes)))
    return [x for x in outside if id(x) in leaves or x.grad_fn in nodes]


def _leaves(
    levels: Sequence[C.Level], roots: Sequence[Any], values: Sequence[Tensor]
) -> list[Tensor]:
    """The leaves behind `values`, except those that the levels' own graphs stand for."""
    own = []
    for level in levels:
        own += [_below(levels, leaf) for leaf in leaves_of(reachable_nodes(grad_fns(roots)))]
        roots = [level.peel(root)[0] for root in roots if isinstance(root, Tensor)]
        roots = [root for root in roots if C.level_of(root) in levels]
    ends = set(nodes_of(own))
    behind = (x for x in reachable_nodes(grad_fns(values), ends.__contains__) if x not in ends)
    # A tensor that an enclosing derivative differentiates gets its gradient from that.
    return [leaf for leaf in leaves_of(behind) if C.level_of(leaf) is None]
