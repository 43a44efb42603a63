"""Higher-order operators inside a transform. Their functions run on wrappers, as any Python does.

The compiler is held off here, so those functions arrive as the user wrote them: with closures, and
with results in containers.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor, _ops
from torch._higher_order_ops import utils
from torch._higher_order_ops.associative_scan import generic_associative_scan
from torch._higher_order_ops.base_hop import BaseHOP
from torch._higher_order_ops.cond import cond_op
from torch._ops import HigherOrderOperator
from torch.utils import _pytree as pytree

from torchext import _compiler, _higher_order
from torchext._native import C
from torchext.transforms.autograd.recording import showing_derivatives
from torchext.transforms.control import cond, while_loop
from torchext.transforms.flex import flex_attention
from torchext.transforms.value import trees

Function = Callable[..., Any]

_AUTOCAST = functools.reduce(
    operator.or_,
    (DispatchKeySet(getattr(DispatchKey, f"Autocast{x}")) for x in ("CPU", "CUDA", "XPU", "MPS")),
)
_BELOW_FRONT = torch._C._dispatch_keyset_full_after(C.FRONT_KEY)
_BACKENDS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

_torchs_environment = utils._set_compilation_env
_torchs_cond = type(cond_op).__call__


def install() -> None:
    _higher_order.register(C.FRONT_KEY, _front)
    utils._set_compilation_env = _environment
    type(cond_op).__call__ = _call_cond  # type: ignore[method-assign,assignment]


def _is_inside() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(C.FRONT_KEY)


@contextlib.contextmanager
def _environment() -> Iterator[None]:
    """torch opens this to compile a call of one of its operators."""
    with contextlib.ExitStack() as scopes:
        if _compiler.is_held_off():
            # Even where no level runs, as in the backward pass of `grad`. torch's own kernels would
            # lose the gradients of what the functions capture.
            scopes.enter_context(torch._C._IncludeDispatchKeyGuard(C.FRONT_KEY))
        elif _is_inside():
            # This very call has imported the compiler.
            scopes.enter_context(torch.compiler.set_stance("force_eager"))
        scopes.enter_context(_torchs_environment())
        yield


def _call_cond(op: HigherOrderOperator, *args: Any, **kwargs: Any) -> Any:
    """torch's own refuses operands in containers, which it expects the compiler to have opened."""
    call: Function = HigherOrderOperator.__call__ if _is_inside() else _torchs_cond
    return call(op, *args, **kwargs)


def _front(op: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
    keys = _ops._compute_keyset(args, kwargs, op.non_fallthrough_keys) & _BELOW_FRONT

    def go_on(among: DispatchKeySet) -> Any:
        return op.dispatch(among.highestPriorityTypeId(), *args, **kwargs)

    if (keys & _AUTOCAST).highestPriorityTypeId() != DispatchKey.Undefined:
        return go_on(keys & _AUTOCAST)
    if type(op).__module__.startswith("torch.") and op.name() in _RULES:
        return _RULES[op.name()](*args, **kwargs)
    if (frame := C.current_frame()) is None:
        args, kwargs = trees.map_tensors(C.without_ended_levels, (args, kwargs))
        return go_on(_ops._compute_keyset(args, kwargs, op.non_fallthrough_keys) & _BELOW_FRONT)
    tensors = [C.as_argument(x) for x in trees.tensors_in((args, kwargs))]
    if not (_has_own_derivative(op) and any(C.derivatives_of(tensors))):
        return go_on(keys & _BACKENDS)

    # Its autograd kernel may trace its functions, or ask things that a batch cannot answer.
    for level in (frame.level, *map(C.mapping_level, tensors)):
        if isinstance(level, C.VmapLevel):
            level.split(f"{op.name()} is differentiated, and has no batching rule", _USE_A_FUNCTION)
    if not keys.has(DispatchKey.AutogradFunctionality):
        raise NotImplementedError(
            f"{frame.level.name}: the autograd kernel of {op.name()} gives it no derivative that a "
            f"transform can follow. {_USE_A_FUNCTION}, or detach its arguments."
        )
    args, kwargs = trees.map_tensors(showing_derivatives, (args, kwargs))
    return go_on(keys - _AUTOCAST)


_USE_A_FUNCTION = "Call it in the forward of an autograd.Function"


def _has_own_derivative(op: HigherOrderOperator) -> bool:
    """Whether it may differ from the derivative of what the operator computes. torch's never do."""
    if isinstance(op, BaseHOP):
        return type(op)._call_Autograd is not BaseHOP._call_Autograd
    kernels = (DispatchKey.Autograd, DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)
    return not type(op).__module__.startswith("torch.") and any(x in op.py_kernels for x in kernels)


# ---- Control flow


def _while_loop(
    cond_fn: Function, body_fn: Function, carried: Sequence[Any], others: Sequence[Any], **_: Any
) -> Any:
    structures = [_structure_of_inputs(body_fn, carried)]

    def step(*state: Any) -> tuple[Any, ...]:
        leaves, structures[0] = pytree.tree_flatten(body_fn(*state, *others))
        return tuple(leaves)

    final = while_loop(lambda *state: cond_fn(*state, *others), step, tuple(carried))
    return pytree.tree_unflatten(final, structures[0])


def _structure_of_inputs(body_fn: Function, carried: Sequence[Any]) -> Any:
    """For a loop whose body never runs. `torch.while_loop` keeps it in a closure."""
    if getattr(body_fn, "__module__", None) == "torch._higher_order_ops.while_loop":
        for cell in body_fn.__closure__ or ():
            if isinstance(cell.cell_contents, pytree.TreeSpec):
                return pytree.tree_structure(
                    tuple(pytree.tree_unflatten(carried, cell.cell_contents)[0])
                )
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


_RULES: dict[str, Function] = {
    "associative_scan": _associative_scan,
    "cond": cond,
    "flex_attention": flex_attention,
    "map_impl": _map,
    "scan": _scan,
    "while_loop": _while_loop,
}
