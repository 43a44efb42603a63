"""Higher-order operators, such as `torch.cond`, which dispatch in Python."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, _ops
from torch._higher_order_ops.base_hop import BaseHOP
from torch._ops import HigherOrderOperator

from torchext._torch import AUTOCAST_KEYS, cond_op, is_key_included
from torchext._torch.patching import Patch
from torchext.core import compiler, native, trees
from torchext.core.native import C
from torchext.patches.probes import in_vmap
from torchext.transforms.autograd.recording import requiring_grad
from torchext.transforms.higher_order import RULES

_BELOW_FRONT = torch._C._dispatch_keyset_full_after(C.FRONT_KEY)
_BACKENDS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

_USE_A_FUNCTION = "Call it in the forward of an autograd.Function"


def _takes_a_branch(operand: Any) -> bool:
    return in_vmap(lambda row: cond_op(row[0] > 2, lambda _: 1, lambda _: 1, (operand,))) == 1


keys = Patch(
    "transform",
    "autocast region",
    "fallback mode",
    reason="They have no fallback, and fail at a dispatch key that they do not know",
    probe=lambda: _takes_a_branch(0),
)


@keys.replaces("torch._ops:HigherOrderOperator.__init__")
def _init(op: HigherOrderOperator, *args: Any, **kwargs: Any) -> None:
    _init.original(op, *args, **kwargs)
    _register_keys(op)


@keys.installs("torch._ops:HigherOrderOperator.py_kernels")
def _register_existing() -> None:
    for op in list(_ops._higher_order_ops.values()):
        _register_keys(op)


def _register_keys(op: HigherOrderOperator) -> None:
    if native.holds("transforms"):
        op.py_kernels[C.FRONT_KEY] = functools.partial(_front, op)
        op.fallthrough(C.ALONE_KEY)
    for layer, key in (("autocast", C.AUTOCAST_KEY), ("fallback", C.FALLBACK_KEY)):
        if native.holds(layer):
            op.fallthrough(key)


uncompiled = Patch(
    "transform",
    reason="Inside a transform their functions are not compiled, and keep closures and containers",
    probe=lambda: _takes_a_branch([0]),
)


@uncompiled.replaces("torch._higher_order_ops.utils:_set_compilation_env")
@contextlib.contextmanager
def _environment() -> Iterator[None]:
    with contextlib.ExitStack() as scopes:
        if compiler.is_in_transform():
            # Even where no level runs, as in the backward pass of `grad`. torch's own kernels would
            # lose the gradients of what the functions capture.
            scopes.enter_context(torch._C._IncludeDispatchKeyGuard(C.FRONT_KEY))
        scopes.enter_context(_environment.original())
        yield


@uncompiled.replaces("torch._higher_order_ops.cond:CondOp.__call__")
def _call_cond(op: HigherOrderOperator, *args: Any, **kwargs: Any) -> Any:
    # torch's own refuses operands in containers, which it expects the compiler to have opened.
    call: Any = (
        HigherOrderOperator.__call__ if is_key_included(C.FRONT_KEY) else _call_cond.original
    )
    return call(op, *args, **kwargs)


def _front(op: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
    keyset = _ops._compute_keyset(args, kwargs, op.non_fallthrough_keys) & _BELOW_FRONT

    def go_on(among: DispatchKeySet) -> Any:
        return op.dispatch(among.highestPriorityTypeId(), *args, **kwargs)

    if (keyset & AUTOCAST_KEYS).highestPriorityTypeId() != DispatchKey.Undefined:
        return go_on(keyset & AUTOCAST_KEYS)
    if type(op).__module__.startswith("torch.") and op.name() in RULES:
        return RULES[op.name()](*args, **kwargs)
    if (frame := C.current_frame()) is None:
        args, kwargs = trees.map_tensors(C.without_ended_levels, (args, kwargs))
        return go_on(_ops._compute_keyset(args, kwargs, op.non_fallthrough_keys) & _BELOW_FRONT)
    tensors = [C.as_argument(x) for x in trees.tensors_in((args, kwargs))]
    if not (_has_own_derivative(op) and any(C.derivatives_of(tensors))):
        return go_on(keyset & _BACKENDS)

    # Its autograd kernel may trace its functions, or ask things that a batch cannot answer.
    for level in (frame.level, *map(C.mapping_level, tensors)):
        if isinstance(level, C.VmapLevel):
            level.split(f"{op.name()} is differentiated, and has no batching rule", _USE_A_FUNCTION)
    if not keyset.has(DispatchKey.AutogradFunctionality):
        raise NotImplementedError(
            f"{frame.level.name}: the autograd kernel of {op.name()} gives it no derivative that a "
            f"transform can follow. {_USE_A_FUNCTION}, or detach its arguments."
        )
    args, kwargs = trees.map_tensors(requiring_grad, (args, kwargs))
    return go_on(keyset - AUTOCAST_KEYS)


def _has_own_derivative(op: HigherOrderOperator) -> bool:
    """Whether it may differ from the derivative of what the operator computes. torch's never do."""
    if isinstance(op, BaseHOP):
        return type(op)._call_Autograd is not BaseHOP._call_Autograd
    kernels = (DispatchKey.Autograd, DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)
    return not type(op).__module__.startswith("torch.") and any(x in op.py_kernels for x in kernels)
