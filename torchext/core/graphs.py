"""Walking autograd's graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from torchext import _torch


def nodes_of(values: Iterable[Any]) -> list[Node]:
    """Where the gradient of each goes, for those that are edges or require grad."""
    edges = (get_gradient_edge(x) if getattr(x, "requires_grad", False) else x for x in values)
    return [edge.node for edge in edges if isinstance(edge, GradientEdge)]


def grad_fns(values: Iterable[Any]) -> list[Any]:
    return [x.grad_fn for x in values if isinstance(x, Tensor)]


def children(node: Node) -> list[Any]:
    """With None for an input that takes no gradient."""
    return [child for child, _ in node.next_functions]


def reachable_nodes(
    roots: Iterable[Node | None], is_end: Callable[[Node], bool] = lambda _: False
) -> Iterator[Node]:
    """Each once, after its children. It yields a node that `is_end`, and looks no further."""
    seen: set[Node | None] = {None}
    waiting: list[tuple[Any, bool]] = [(root, False) for root in roots]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            waiting.append((node, True))
            waiting += () if is_end(node) else ((child, False) for child in children(node))


def leaf_of(node: Any) -> Tensor | None:
    """The tensor into whose `.grad` it accumulates, if any."""
    return node.variable if isinstance(node, _torch.AccumulateGrad) else None


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    return [leaf for leaf in map(leaf_of, nodes) if leaf is not None]
