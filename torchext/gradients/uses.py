"""Why a parameter's per-example gradients cannot stay factors, for `explain`."""

import re
from collections import defaultdict

from torch import Tensor
from torch.autograd.graph import Node

from torchext._torch import is_traced
from torchext.core.graphs import children, leaf_of, reachable_nodes
from torchext.core.native import C
from torchext.transforms.autograd.recording import Recording, is_differentiated

# Operators as their backward nodes name them: those that a `Deferred` follows, and that make one.
_FOLLOWED = frozenset(
    """alias clone narrow permute reshape_alias squeeze t to_copy transpose unsafe_view unsqueeze
    view""".split()  # noqa: SIM905
)
_PRODUCTS = frozenset(["addmm", "convolution", "embedding", "grouped_mm", "linear", "mm", "mv"])


def reasons_to_build(recording: Recording, create_graph: bool | None) -> list[str]:
    """For each input, the reason to report if its gradient turns out to be built."""
    output, frame = recording.output, C.current_frame()
    if is_traced() or (frame and frame.parent):
        return ["a tracer or an enclosing transform is watching"] * len(recording.inputs)
    if create_graph is None and is_differentiated([recording.peel(output)]):
        return ["the result is differentiable"] * len(recording.inputs)
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in reachable_nodes([output.grad_fn]):
        for used in filter(None, children(node)):
            users[used].append(node)

    def operators(node: Node) -> set[str]:
        names = [(_name(user), user) for user in users[node]]
        return {
            x for name, user in names for x in (operators(user) if name in _FOLLOWED else [name])
        }

    ends = {id(leaf_of(node)): node for node in users}

    def reason(leaf: Tensor) -> str:
        names = operators(ends[id(leaf)]) if id(leaf) in ends else set()
        if others := sorted(names - _PRODUCTS):
            return f"its use in {' and '.join(others)} gives no factors"
        if leaf.dim() < 2:
            return "a vector has no factors"
        return "factors would be no smaller, or do not fit"

    return list(map(reason, recording.inputs))


def _name(node: Node) -> str:
    stem = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=.)(?=[A-Z])", "_", stem).lower()
