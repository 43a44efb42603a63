"""The parts of autograd that are no operators, and torch's own functions for derivatives."""

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, _vmap_internals
from torch._functorch import eager_transforms
from torch.autograd import functional
from torch.utils.checkpoint import checkpoint

from torchext import autograd_fallback
from torchext._torch.patching import Patch
from torchext.amp import region
from torchext.core import frames, rerun
from torchext.core.native import C
from torchext.patches.probes import equals_a_loop, rows
from torchext.transforms.autograd import captured, function_apply
from torchext.transforms.autograd.recording import requiring_grad
from torchext.transforms.forward import jvp
from torchext.transforms.reverse import grad
from torchext.transforms.vmap import vmap


class _TripledGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 3 * gradient)


Patch(
    "transform",
    reason="It is no operator, and would record at the innermost level only",
    probe=lambda: equals_a_loop(lambda row: _TripledGradient.apply(row) + row),
).installs("torch._C:_FunctionBase.apply")(lambda: C.hook_function_apply(function_apply.apply))


def _reaches_captured() -> bool:
    outside = rows()
    grad(lambda x: ((x * outside).sum().backward(), x)[1])(torch.ones(()))
    return outside.grad is not None


Patch(
    "transform",
    reason="A pass inside a transform must reach captured tensors, and `.grad` must show it",
    probe=_reaches_captured,
).installs("torch._C:_ImperativeEngine.run_backward", "torch._C:TensorBase.grad")(
    lambda: C.hook_backward_passes(captured.run_backward)
)

legacy_vmap = Patch(
    "transform",
    reason="`is_grads_batched` and `vectorize=True` use a vmap that cannot wrap our tensors",
    probe=lambda: equals_a_loop(lambda x: functional.jacobian(torch.neg, x, vectorize=True) * x),
)


@legacy_vmap.installs("torch._vmap_internals:_vmap")
def _redirect_legacy_vmap() -> None:
    legacy: Any = _vmap_internals._vmap
    original = FunctionType(legacy.__code__, legacy.__globals__, None, legacy.__defaults__)

    def either(func: Any, in_dims: Any = 0, out_dims: Any = 0, *rest: Any, **more: Any) -> Any:
        torchs = original(func, in_dims, out_dims, *rest, **more)
        return lambda *args: (vmap(func, in_dims, out_dims) if C.current_frame() else torchs)(*args)

    # The function itself is changed, since libraries import it by name.
    legacy.__code__ = (lambda *args, to, **kwargs: to(*args, **kwargs)).__code__
    legacy.__defaults__, legacy.__kwdefaults__ = None, {"to": either}


@legacy_vmap.replaces("torch._vmap_internals:_create_batched_inputs")
def _legacy_inputs(*args: Any, **kwargs: Any) -> Any:
    # Inside a transform, only a function that was mapped before this patch comes here.
    if C.current_frame() is not None:
        raise RuntimeError(
            "torch._vmap_internals cannot run inside a torchext transform. Use torchext.vmap."
        )
    return _legacy_inputs.original(*args, **kwargs)


def _has_a_tangent(func: Callable[[Tensor], Tensor]) -> bool:
    return bool(jvp(func, (torch.ones(()),), (torch.ones(()),))[1])


@Patch(
    "transform",
    reason="It would detach an input that has only a tangent, or only an outer derivative",
    probe=lambda: _has_a_tangent(lambda x: functional.vjp(torch.exp, x, create_graph=True)[1]),
).replaces("torch.autograd.functional:_grad_preprocess")
def _grad_preprocess(inputs: Any, create_graph: bool, need_graph: bool) -> Any:
    if create_graph and C.current_frame() is not None:
        inputs = tuple(map(requiring_grad, inputs))
    return _grad_preprocess.original(inputs, create_graph, need_graph)


@Patch(
    "transform",
    reason="`torch.func.jvp` must count our `jvp`, or it would open the dual level again",
    probe=lambda: _has_a_tangent(lambda x: x * torch.func.jacfwd(torch.neg)(torch.ones(()))),
).replaces("torch._functorch.eager_transforms:jvp_increment_nesting")
@contextlib.contextmanager
def _jvp_nesting() -> Iterator[Any]:
    ours = bool(frames.levels(C.JvpLevel))
    eager_transforms.JVP_NESTING += ours
    try:
        with _jvp_nesting.original() as level:
            yield level
    finally:
        eager_transforms.JVP_NESTING -= ours


def _recomputes_in_its_mode(reentrant: bool) -> bool:
    modes = []

    def func(x: Tensor) -> Tensor:
        modes.append(autograd_fallback.get_autograd_fallback_mode())
        return x.sin().sum()

    with autograd_fallback.autograd_fallback_mode("error"):
        output = checkpoint(func, rows(), use_reentrant=reentrant)
    output.backward()
    return modes == ["error", "error"]


checkpoints = Patch(
    "autocast region",
    "fallback mode",
    reason="A checkpoint recomputes under the policy and the mode of its forward",
    probe=lambda: all(map(_recomputes_in_its_mode, (False, True))),
)


@checkpoints.replaces("torch.utils.checkpoint:_CheckpointFrame.__init__")
def _init_frame(frame: Any, *args: Any, **kwargs: Any) -> None:
    _init_frame.original(frame, *args, **kwargs)
    states = region.policies(), autograd_fallback.present_mode()
    frame.recompute_fn = rerun.bind(frame.recompute_fn, *states)


@checkpoints.replaces("torch.utils.checkpoint:CheckpointFunction.forward")
def _reentrant_forward(ctx: Any, func: Callable[..., Any], *args: Any) -> Any:
    # It gets its policy as any Function does.
    bound = rerun.bind(func, autograd_fallback.present_mode())
    return _reentrant_forward.original(ctx, bound, *args)


def _outlasts_inference_mode() -> bool:
    with autograd_fallback.autograd_fallback_mode("nothing"):
        autograd_fallback.set_autograd_fallback_mode(None)
        with torch.inference_mode():
            autograd_fallback.set_autograd_fallback_mode("warn")
        return autograd_fallback.get_autograd_fallback_mode() == "warn"


# Not `torch.inference_mode`, whose `__exit__` an open block has already looked up.
@Patch(
    "fallback mode",
    reason="It restores the thread's dispatch keys, which would end a mode that was set inside it",
    probe=_outlasts_inference_mode,
).replaces("torch._C:_InferenceMode.__exit__")
def _leave_inference_mode(guard: Any, *exception: Any) -> None:
    mode = C.fallback_mode()
    _leave_inference_mode.original(guard, *exception)
    if mode is not None:
        C.set_fallback_mode(mode)
