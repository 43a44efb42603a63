"""What happens when a derivative is taken through an operator that has none."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.autograd.forward_ad import unpack_dual

from torchext import _torch
from torchext._torch import library, patching
from torchext.core import errors, operators, rerun, trees
from torchext.core.native import C, require
from torchext.core.scopes import Scope, check_choice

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
    _set_mode(mode)


def _set_mode(mode: Mode | None) -> None:
    if mode is not None:
        require("fallback")
        patching.install("fallback mode")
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

    def _activate(self) -> Callable[[], object]:
        previous = get_autograd_fallback_mode()
        _set_mode(self.mode)
        return lambda: _set_mode(previous)


def present_mode() -> rerun.State:
    mode = get_autograd_fallback_mode()
    return None if mode is None else functools.partial(autograd_fallback_mode, mode)


def mark_non_differentiable(op: Any, *, lib: torch.library.Library | None = None) -> None:
    """Declares that `op` has no derivative on purpose: its results never require grad.

    This registers an autograd kernel, which lasts as long as `lib`, or else as the process.
    """
    if not (lib is None or isinstance(lib, torch.library.Library)):
        raise errors.TypeError(
            f"mark_non_differentiable: lib must be a torch.library.Library, not {lib!r}"
        )
    overloads = operators.overloads_of("mark_non_differentiable", op)
    for overload in overloads:
        if library.has_derivative(overload):
            raise errors.ValueError(
                f"mark_non_differentiable: {overload.name()} already has an autograd kernel"
            )
    for overload in overloads:
        if definition := library.OPDEFS.get(overload.name()):
            definition.register_autograd(_no_gradients, setup_context=_mark_results)
            continue
        if lib is None:
            _libraries.append(torch.library.Library(overload.namespace, "FRAGMENT"))
        owner = _libraries[-1] if lib is None else lib
        owner.impl(overload, _below_autograd(overload), "Autograd", with_keyset=True)
        if _torch.schema_of(overload).is_mutable:
            # Or its write could be taken for one that its autograd kernel has overlooked.
            key = library.key_name(C.FALLBACK_KEY)
            owner.impl(overload, torch.library.fallthrough_kernel, key)


def _mark_results(ctx: Any, inputs: Any, output: Any, **_: Any) -> None:
    ctx.mark_non_differentiable(*trees.tensors_in(output))


def _no_gradients(ctx: Any, *grads: Any) -> tuple[None, ...]:
    return (None,) * len(ctx.needs_input_grad)


def _below_autograd(op: _torch.OpOverload) -> Callable[..., Any]:
    arguments = enumerate(_torch.schema_of(op).arguments)
    written = [(i, a.name) for i, a in arguments if a.alias_info and a.is_write]

    def without_history(x: torch.Tensor) -> torch.Tensor:
        return x.detach() if x.requires_grad or unpack_dual(x).tangent is not None else x

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        results = library.call_below_autograd(op, keys, *args, **kwargs)
        if written:
            # So that autograd notices if one of them was saved for another operator's backward.
            targets = [args[i] if i < len(args) else kwargs.get(name) for i, name in written]
            torch.autograd.graph.increment_version(trees.tensors_in(targets))
        # A kernel may hand back one of its inputs.
        return trees.map_tensors(without_history, results)

    return kernel
