"""torch's higher-order operators from ordinary ones, which every transform can follow.

Inside a transform nothing compiles their functions, so those arrive as the user wrote them: with
closures, and with results in containers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext._torch import generic_associative_scan, pytree, while_loop_op
from torchext.transforms.control_flow import Flattener, cond, while_loop
from torchext.transforms.flex import flex_attention

Function = Callable[..., Any]


def _while_loop(
    cond_fn: Function, body_fn: Function, carried: Sequence[Any], others: Sequence[Any], **_: Any
) -> Any:
    flattener = Flattener(_structure_of_inputs(body_fn, carried))

    def step(*state: Any) -> tuple[Any, ...]:
        return flattener.flatten(body_fn(*state, *others))

    final = while_loop(lambda *state: cond_fn(*state, *others), step, tuple(carried))
    return pytree.tree_unflatten(final, flattener.structure)


def _structure_of_inputs(body_fn: Function, carried: Sequence[Any]) -> Any:
    """The result's structure if the body never runs. `torch.while_loop` keeps it in a closure."""
    if getattr(body_fn, "__module__", None) == type(while_loop_op).__module__:
        for cell in body_fn.__closure__ or ():
            if isinstance(cell.cell_contents, pytree.TreeSpec):
                carried = pytree.tree_unflatten(carried, cell.cell_contents)[0]
                break
    return pytree.tree_structure(tuple(carried))


def _stacked(rows: list[list[Any]]) -> list[Any]:
    return [torch.stack(x) if isinstance(x[0], Tensor) else x[0] for x in zip(*rows)]


def _scan(
    combine_fn: Function,
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
    additional_inputs: Any,
    **_: Any,
) -> Any:
    carry, rows = list(init), []
    for slices in zip(*(x.unbind() for x in xs)):
        leaves, structure = pytree.tree_flatten(combine_fn(*carry, *slices, *additional_inputs))
        carry = leaves[: len(carry)]
        rows.append(leaves[len(carry) :])
    return pytree.tree_unflatten(carry + _stacked(rows), structure)


def _map(function: Function, xs: Sequence[Tensor], others: Sequence[Any], **_: Any) -> Any:
    rows = [pytree.tree_flatten(function(*x, *others)) for x in zip(*(x.unbind() for x in xs))]
    return pytree.tree_unflatten(_stacked([leaves for leaves, _ in rows]), rows[0][1])


def _associative_scan(combine_fn: Function, xs: Sequence[Tensor], additional_inputs: Any) -> Any:
    nothing = [x[:0] for x in xs]
    structure = pytree.tree_structure(combine_fn(*nothing, *nothing, *additional_inputs))
    leaves = generic_associative_scan(combine_fn, xs, additional_inputs=additional_inputs)
    return pytree.tree_unflatten(leaves, structure)


# By the name of the operator.
RULES: dict[str, Function] = {
    "associative_scan": _associative_scan,
    "cond": cond,
    "flex_attention": flex_attention,
    "map_impl": _map,
    "scan": _scan,
    "while_loop": _while_loop,
}
