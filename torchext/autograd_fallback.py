"""What happens when a derivative is taken through an operator that has none."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch._library.custom_ops import OPDEFS
from torch.autograd.forward_ad import unpack_dual
from torch.utils import checkpoint

from torchext import _errors, _higher_order, _operators
from torchext._native import C, require
from torchext._scopes import Scope, check_choice

__all__ = [
    "autograd_fallback_mode",
    "get_autograd_fallback_mode",
    "mark_non_differentiable",
    "set_autograd_fallback_mode",
]

Mode = Literal["nothing", "warn", "error"]

_MODES = C.FallbackMode.__members__
_libraries: list[torch.library.Library] = []


def get_autograd_fallback_mode() -> Mode | None:
    """This thread's mode, or None where none is set and torch's own fallback applies."""
    mode = C.fallback_mode()
    return None if mode is None else mode.name


def set_autograd_fallback_mode(mode: Mode | None) -> None:
    """Sets this thread's mode until it is set again. None hands back to torch's own fallback."""
    if mode is not None:
        check_choice("set_autograd_fallback_mode", "mode", mode, _MODES)
        if torch.is_inference_mode_enabled():
            _hook_leaving_inference_mode()
    _set_mode(mode)


def _set_mode(mode: Mode | None) -> None:
    if mode is not None:
        require("fallback")
        _hook_checkpoints()
        _higher_order.register(C.FALLBACK_KEY)
    C.set_fallback_mode(None if mode is None else _MODES[mode])


class autograd_fallback_mode(Scope):
    """Decides what a backward pass does at an operator with no autograd kernel.

    `"warn"` warns and `"error"` raises, both naming the operator and the line of its forward call.
    `"nothing"` lets the call pass. The mode in force at the forward call decides. It belongs to
    the thread. Works as a context manager and as a decorator.
    """

    def __init__(self, mode: Mode) -> None:
        check_choice("autograd_fallback_mode", "mode", mode, _MODES)
        self.mode = mode

    def _apply(self) -> Callable[[], object]:
        previous = get_autograd_fallback_mode()
        _set_mode(self.mode)
        return lambda: _set_mode(previous)


def _in_present_mode(func: Callable[..., Any]) -> Callable[..., Any]:
    mode = get_autograd_fallback_mode()
    # The `partial` keeps the decorator from copying a module's attributes.
    return func if mode is None else autograd_fallback_mode(mode)(functools.partial(func))


@functools.cache
def _hook_checkpoints() -> None:
    """They call their function again during backward, when the mode may have ended."""
    reentrant, frame = checkpoint.CheckpointFunction, checkpoint._CheckpointFrame
    run_forward, initialize = reentrant.forward, frame.__init__

    @functools.wraps(run_forward)
    def forward(ctx: Any, func: Callable[..., Any], *args: Any) -> Any:
        return run_forward(ctx, _in_present_mode(func), *args)

    @functools.wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self.recompute_fn = _in_present_mode(self.recompute_fn)

    reentrant.forward = staticmethod(forward)  # type: ignore[method-assign]
    frame.__init__ = __init__  # type: ignore[method-assign]


@functools.cache
def _hook_leaving_inference_mode() -> None:
    """It restores the thread's dispatch keys, which would end a mode that was set inside it."""
    # Not `torch.inference_mode`, whose `__exit__` the open block has already looked up.
    guard: Any = torch._C._InferenceMode
    leave = guard.__exit__

    def __exit__(self: Any, *exception: Any) -> None:
        mode = C.fallback_mode()
        leave(self, *exception)
        if mode is not None:
            C.set_fallback_mode(mode)

    guard.__exit__ = __exit__


def mark_non_differentiable(op: Any, *, lib: torch.library.Library | None = None) -> None:
    """Declares that `op` has no derivative on purpose: its results never require grad.

    This registers an autograd kernel, which lasts as long as `lib`, or else as the process.
    """
    if not (lib is None or isinstance(lib, torch.library.Library)):
        raise _errors.TypeError(
            f"mark_non_differentiable: lib must be a torch.library.Library, not {lib!r}"
        )
    overloads = _operators.overloads_of("mark_non_differentiable", op)
    # `custom_op` installs an autograd kernel that only raises, until it is given a formula.
    definitions = [OPDEFS.get(overload.name()) for overload in overloads]
    for overload, definition in zip(overloads, definitions):
        if (
            definition._backward_fn is not None
            if definition
            else torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "Autograd")
        ):
            raise _errors.ValueError(
                f"mark_non_differentiable: {overload.name()} already has an autograd kernel"
            )
    for overload, definition in zip(overloads, definitions):
        if definition:
            definition.register_autograd(_no_gradients, setup_context=_mark_results)
            continue
        if lib is None:
            _libraries.append(torch.library.Library(overload.namespace, "FRAGMENT"))
        owner = _libraries[-1] if lib is None else lib
        owner.impl(overload, _below_autograd(overload), "Autograd", with_keyset=True)
        if overload._schema.is_mutable:
            # Or its write could be taken for one that its autograd kernel has overlooked.
            key = torch._C._dispatch_key_name(C.FALLBACK_KEY)
            owner.impl(overload, torch.library.fallthrough_kernel, key)


def _tensors_in(results: Any) -> list[torch.Tensor]:
    return [x for x in torch.utils._pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]


def _mark_results(ctx: Any, inputs: Any, output: Any, **_: Any) -> None:
    ctx.mark_non_differentiable(*_tensors_in(output))


def _no_gradients(ctx: Any, *grads: Any) -> tuple[None, ...]:
    return (None,) * len(ctx.needs_input_grad)


def _below_autograd(op: torch._ops.OpOverload) -> Callable[..., Any]:
    written = [
        (i, a.name) for i, a in enumerate(op._schema.arguments) if a.alias_info and a.is_write
    ]

    def without_history(x: torch.Tensor) -> torch.Tensor:
        return x.detach() if x.requires_grad or unpack_dual(x).tangent is not None else x

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            results = op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)
        if written:
            # So that autograd notices if one of them was saved for another operator's backward.
            targets = [args[i] if i < len(args) else kwargs.get(name) for i, name in written]
            torch.autograd.graph.increment_version(_tensors_in(targets))
        # A kernel may hand back one of its inputs.
        return torch.utils._pytree.tree_map_only(torch.Tensor, without_history, results)

    return kernel
