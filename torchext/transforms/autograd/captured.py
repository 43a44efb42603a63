"""A backward pass inside `grad` or `jvp`, and the tensors that the function has captured.

Those are constants in the level's graph. Their history is in the graph of the values below it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from torchext._native import C


def run_backward(engine: Any, args: tuple[Any, ...], options: dict[str, Any] | None) -> Any:
    """In place of torch's `run_backward`."""
    roots, seeds, _, create_graph, inputs = args[:5]
    options = options or {}
    frame = C.current_frame()
    if frame is not None and isinstance(level := frame.level, C.DerivativeLevel):
        pairs = [
            (level.peel(root)[0], seed)
            for root, seed in zip(roots, seeds)
            if isinstance(root, Tensor) and root.requires_grad and C.level_of(root) is level
        ]
        pairs = [(value, level.peel(seed)[0]) for value, seed in pairs if value.requires_grad]
        if pairs:
            values, cotangents = zip(*pairs)
            captured = _reached(level, values, inputs) if inputs else _leaves(level, roots, values)
            if captured and (create_graph or not options.get("accumulate_grad")):
                raise RuntimeError(
                    f"{level.name}: torch.autograd.grad, or a backward() with create_graph=True, "
                    "reaches a tensor from outside the function, which is a constant inside it. "
                    "Start a graph with `x = x.detach().requires_grad_()`, or nest another grad."
                )
            if captured:
                # An enclosing derivative may need that graph again.
                below = values, cotangents, True, False, None, captured
                C.run_in_frame(frame.parent, torch.autograd.backward, below)
    return C.unhooked_backward(engine, args, options)


def _behind(tensors: Iterable[Any], ends: Iterable[Node] = ()) -> Iterator[Node]:
    waiting: list[Any] = [x.grad_fn for x in tensors if isinstance(x, Tensor)]
    seen = {None, *ends}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def _variables(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if isinstance(node, torch._C._functions.AccumulateGrad)]  # type: ignore[attr-defined]


def _reached(level: C.Level, values: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """Those of `inputs` that are from outside, and that `values` depend on."""
    outside = [
        x for x in inputs if isinstance(x, Tensor) and x.requires_grad and level.peel(x)[0] is x
    ]
    nodes = set(_behind(values)) if outside else set()
    leaves = {id(leaf) for leaf in _variables(nodes)}
    return [x for x in outside if id(x) in leaves or x.grad_fn in nodes]


def _leaves(level: C.Level, roots: Sequence[Any], values: Sequence[Tensor]) -> list[Tensor]:
    """The leaves behind `values`, except those that the level's own graph stands for."""
    own = [level.peel(leaf)[0] for leaf in _variables(_behind(roots))]
    ends = [get_gradient_edge(value).node for value in own if value.requires_grad]
    # A tensor that an enclosing derivative differentiates gets its gradient from that.
    return [leaf for leaf in _variables(_behind(values, ends)) if C.level_of(leaf) is None]
