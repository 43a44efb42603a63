"""Autograd that converted code calls, through a graph with joins in it. See Note [Rejoining].

A merged tensor is a node of its own, where a loop has one of its sources. That shows in two ways: a
gradient with respect to it misses the other uses of the source, and a leaf that only some examples
reach gets zeros in the rest, where a loop leaves None.

A leaf's `.grad` is a place that a branch may change, like any attribute.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from torchext import _torch
from torchext.control.eager import numbers, skipped
from torchext.control.eager.branches import specialize, specialize_deep
from torchext.control.eager.changes import Change
from torchext.control.eager.per_example import TENSORS, PerExampleChoice
from torchext.control.eager.run import MERGE, Run, active, thread
from torchext.core import frames
from torchext.core.graphs import (
    children,
    leaf_of,
    leaves_of,
    nodes_of,
    reachable_nodes,
)
from torchext.core.native import C

# The nodes that a join may put between a merged tensor and a source.
_MOVES = ("WidenBackward", "NarrowBackward", "CloneBackward0")


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Tensor | GradientEdge):
        return [given]
    return list(given.values() if isinstance(given, dict) else given or ())


def _is_merge(node: Node) -> bool:
    if node.name() != "WhereBackward0":
        return False
    is_marked = MERGE in node.metadata  # type: ignore[operator]
    # The other kind is a branch's write to a tensor from before it.
    return is_marked or any(x and x.name() == "WidenBackward" for x in children(node))


def _sources(merge: Node) -> set[Node]:
    nodes = reachable_nodes(children(merge), lambda x: not (x.name() in _MOVES or _is_merge(x)))
    return set(nodes)


def _reached(roots: list[Node], targets: list[Node]) -> dict[Node, bool]:
    """For each target that any example reaches, whether all do. No targets means the leaves."""
    bits = {node: 1 << i for i, node in enumerate(dict.fromkeys(targets))}
    by_all: dict[Node | None, int] = {None: 0}
    for node in reachable_nodes(roots):
        if not targets and leaf_of(node) is not None:
            bits[node] = 1 << len(bits)
        by_all[node] = own = bits.get(node, 0)
        below = [by_all[child] for child in children(node)]
        for mask in [below[0] & below[1]] if _is_merge(node) else below:
            by_all[node] = own = own | mask
    reached = {node: bit for node, bit in bits.items() if node in by_all}
    return {node: any(by_all[root] & bit for root in roots) for node, bit in reached.items()}


def examples_reaching(
    roots: list[Tensor], targets: list[Tensor], level: C.VmapLevel | None
) -> list[list[set[int]]]:
    """For each target and each root: the examples whose own graphs would connect the two.

    Examples are indices into the batch of `level`. Without one, there is one example.
    """
    size = level.batch_size if level else 1
    # A set of (root, example) is an int, with `size` bits for each root.
    in_each_root = sum(1 << size * i for i in range(len(roots)))

    def only(places: Tensor | None) -> int:
        rows = places is not None and C.run_in_frame(None, places.tolist, ())
        return sum(1 << row for row in rows) * in_each_root if rows else -1

    starts = {i: get_gradient_edge(x).node for i, x in enumerate(roots) if x.requires_grad}
    ends = nodes_of(targets)
    is_end = set(ends).__contains__
    reaching: dict[Node, int] = defaultdict(int)
    for i, node in starts.items():
        reaching[node] |= ((1 << size) - 1) << size * i
    for node in reversed([x for x in reachable_nodes(starts.values(), is_end) if not is_end(x)]):
        passing, fork = reaching[node], None
        if level and level.narrowed:
            passing &= only(C.places_widened_by(node, level))
            fork = node.metadata.get(MERGE) if _is_merge(node) else None  # type: ignore[attr-defined]
        for i, child in enumerate(children(node)):
            reaching[child] |= passing & only(fork and fork.places(level, i == 0))
    everyone, all_bits = set(range(size)), (1 << size) - 1

    def places(bits: int) -> set[int]:
        return everyone if bits == all_bits else {j for j in everyone if bits >> j & 1}

    return [[places(reaching[x] >> size * i & all_bits) for i in range(len(roots))] for x in ends]


def _check(run: Run, outputs: Any, inputs: Any, gives: str) -> None:
    roots, inputs = nodes_of(_listed(outputs)), _listed(inputs)
    for tensor in inputs:
        if run.merge_info(tensor) and (merge := tensor.grad_fn):
            run.check_attribute(tensor, "requires_grad")
            bypassing = reachable_nodes(roots, {merge}.__contains__)
            if gives == "grad" or not _sources(merge).isdisjoint(bypassing):
                reason = "a gradient is taken with respect to a tensor that was merged"
                run.regroup(reason, "Compute the loss after the branch, from that tensor alone")
    if gives == "zeros":
        return
    for node, by_all in _reached(roots, nodes_of(inputs)).items():
        leaf = leaf_of(node)
        if not by_all and (gives == "None" or leaf is None):
            reason = "a gradient is None for only some examples"
            run.regroup(reason, "Pass materialize_grads=True, or use torchext.grad")
        if (
            leaf is not None
            and gives == "grad"
            and not by_all
            and not isinstance(_grad_in(run, leaf), Tensor)
        ):
            run.objects.partly_reached[id(leaf)] = leaf


def differentiate(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The overload of `autograd.grad`, `autograd.backward` and `Tensor.backward`."""

    def call(args: Any, kwargs: dict[str, Any]) -> Any:
        if any(level.has_merged_history for level in frames.levels(C.VmapLevel)):
            given = dict(zip(_PARAMETERS[function], args)) | kwargs
            unused = "zeros" if given.get("materialize_grads") else "None"
            gives = unused if function is torch.autograd.grad else "grad"
            _check(active(), given.get(_PARAMETERS[function][0]), given.get("inputs"), gives)
        return numbers.call(function, args, kwargs, False)

    return specialize_deep(call, args, kwargs)


DIFFERENTIATING = torch.autograd.grad, torch.autograd.backward, Tensor.backward
_PARAMETERS = {x: list(inspect.signature(x).parameters) for x in DIFFERENTIATING}


# ---- `.grad`


class Grad(Change):
    """torch holds a tensor or None. A choice between those is kept beside it."""

    __slots__ = ()
    is_undone_with_run = False

    def get(self) -> Any:
        return _grad_in(active(), self.owner)

    def set(self, value: Any) -> None:
        shadows = active().objects.shadows
        if type(value) is PerExampleChoice:
            shadows[id(self.owner)], value = (self, value), None
        else:
            shadows.pop(id(self.owner), None)
        with _torch.DisableSubclasses():
            self.owner.grad = value

    def finish(self, choice: PerExampleChoice) -> None:
        """The level adds up the examples' gradients of a leaf from outside."""
        zeros = torch.zeros_like
        self.set(specialize(lambda x: zeros(self.owner) if x is None else x, choice))

    def is_per_example(self) -> bool:
        """If not, it is what a leaf from outside had before the function."""
        return not isinstance(self.old, Tensor) or C.level_of(self.old) is not None


def _grad_in(run: Run, tensor: Tensor) -> Any:
    if shadow := run.objects.shadows.get(id(tensor)):
        return shadow[1]
    if type(tensor) in TENSORS:
        return tensor.grad
    with _torch.DisableSubclasses():
        return tensor.grad


def grad_of(tensor: Tensor) -> Any:
    run = active()
    run.check_attribute(tensor, "grad")
    grad = _grad_in(run, tensor)
    is_partly_reached = id(tensor) in run.objects.partly_reached
    if isinstance(grad, Tensor) and run.has_forked and tensor.retains_grad:
        is_partly_reached = skipped.holds_for_any(skipped.are_zeros([grad]))
    if is_partly_reached and grad is not None:
        run.regroup("a `.grad` may be None for only some examples", "Use torchext.grad")
    return grad


def set_grad(tensor: Tensor, value: Any) -> None:
    run, change = active(), Grad(tensor)
    run.check_attribute(tensor, "grad")
    if run.merge_info(tensor):
        run.check_is_unaliased(tensor)
    if not run.innermost_branch():
        run.objects.partly_reached.pop(id(tensor), None)
    elif not change.is_per_example():
        run.abandon_if_in_branch("replaces a `.grad` from outside the function")
    run.will_change(change)
    change.set(value)


def _leaves_behind(roots: tuple[Any, ...]) -> list[Tensor]:
    if GradientEdge in map(type, roots):
        return leaves_of(reachable_nodes(nodes_of(roots)))
    return C.leaves_behind(list(roots))


def accumulate(backward: Callable[[tuple[Any, ...]], Any], args: tuple[Any, ...]) -> Any:
    """Runs a pass that adds to `.grad`, for the open examples. `args` are the engine's."""
    run, is_narrowed = thread.run, C.subsets_for([]) is not None
    if not (is_narrowed or (run and run.has_forked)):
        return backward(args)
    # The other examples' gradients are then zeros, so that every node has all its rows.
    roots, seeds, keeps_graph, creates_graph, inputs, *rest = args
    roots = tuple(C.narrowed([x])[0] if is_narrowed and isinstance(x, Tensor) else x for x in roots)
    is_in_branch = bool(run and run.innermost_branch())
    # The other side may need the graph too.
    args = roots, seeds, keeps_graph or is_in_branch, creates_graph, inputs, *rest
    leaves = leaves_of(nodes_of(inputs)) if inputs else _leaves_behind(roots)
    if not run:
        result = backward(args)
        skipped.check_gradients(roots, (_grad_in(active(), x) for x in leaves))
        return result
    is_recorded = is_narrowed and (is_in_branch or run.objects.shadows)
    changes = [x for x in map(Grad, leaves if is_recorded else ()) if x.is_per_example()]
    # It would be given the other examples' zeros too, and what it made of them would be added.
    if any(_torch.has_hooks(x) and not C.level_of(x) for x in leaves):
        run.abandon_if_in_branch("calls backward() for a leaf from outside that has a hook")
    for change in changes:
        if _torch.has_accumulation_hooks(change.owner):
            run.abandon_if_in_branch("calls backward() for a leaf that has a hook on its `.grad`")
        run.will_change(change)
        change.set(None)
    result = backward(args)
    for change in changes:
        if (own := change.get()) is not None:
            with torch.set_grad_enabled(creates_graph):
                add = torch.add if creates_graph else Tensor.add_
                own = specialize(
                    lambda x, y=own, add=add: y if x is None else add(x, y), change.old
                )
        change.set(change.old if own is None else own)
    held = [(x, grad) for x in leaves if isinstance(grad := _grad_in(run, x), Tensor)]
    # No join drops the other examples' rows of what is added to a leaf from outside.
    if is_in_branch and C.has_nan([grad for x, grad in held if not C.level_of(x)]):
        run.regroup(*skipped.NAN)
    skipped.check_gradients(roots, (grad for x, grad in held if C.level_of(x) or not is_in_branch))
    return result
