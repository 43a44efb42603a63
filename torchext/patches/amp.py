"""What autocast and `GradScaler` need of torch, beyond a dispatch key."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from torchext._torch.patching import Patch
from torchext.amp import region
from torchext.core import rerun
from torchext.core.compiler import disable_dynamo
from torchext.core.native import C
from torchext.ensemble.module import Ensemble
from torchext.ensemble.optimizer import EnsembleOptimizer
from torchext.ensemble.scaling import member_norms
from torchext.patches.probes import rows

# ---- Backward passes. `custom_bwd` restores only torch's switches, so torch's table would cast.

# The methods of a node that the engine may call for its backward.
_ENTRIES = [name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name)]


class _TellsOfItsRegion(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * bool(C.current_region()))


def _backward_has_a_region() -> bool:
    output = region.autocast("cpu")(_TellsOfItsRegion.apply)(x := rows())
    return bool(torch.autograd.grad(output.sum(), x)[0].all())


@Patch(
    "autocast region",
    reason="A Function's backward gets the policy of its forward",
    probe=_backward_has_a_region,
).installs("torch.autograd.function:BackwardCFunction.__init__")
def _watch_nodes() -> None:
    C.notify_of_instances_in_regions(BackwardCFunction, _tie_node)


@disable_dynamo
def _tie_node(node: BackwardCFunction) -> None:
    policies = region.policies()
    for name in _ENTRIES:
        # Weakly, or the node would be in a cycle, and hold its saved tensors until a collection.
        method = weakref.WeakMethod(getattr(node, name))
        setattr(node, name, functools.partial(_run_node, policies, method))


def _run_node(policies: rerun.State, method: Callable[[], Any], *grads: Any) -> Any:
    return rerun.bind(method(), policies)(*grads)


# ---- Graphs of a device. The bases, so that a `graph.replay` that was bound earlier comes here.

_GRAPHS = ("_CUDAGraph", "_XPUGraph", "_acceleratorGraph")


def _replayable() -> list[Any]:
    return [x for name in _GRAPHS if hasattr(x := getattr(torch._C, name, None), "replay")]


@Patch(
    "autocast region",
    reason="A replay writes through pointers that are older than any cached cast",
    probe=lambda: all(hasattr(graph.replay, "__wrapped__") for graph in _replayable()),
).installs(*(f"torch._C:{name}.replay" for name in _GRAPHS))
def drop_casts_at_replays() -> None:
    def dropping_casts(replay: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(replay)
        def replacement(graph: Any) -> None:
            try:
                replay(graph)
            finally:
                C.invalidate_casts()

        return replacement

    for graph in _replayable():
        graph.replay = dropping_casts(graph.replay)


# ---- GradScaler. See `ensemble/scaling.py`.

# In the scaler's state for one optimizer and one step.
_SKIPPING = "torchext_skipping"


def _steps_despite_an_overflow() -> bool:
    ensemble, scaler = Ensemble([torch.nn.PReLU()] * 2), torch.amp.GradScaler("cpu")
    scaler.scale(ensemble.weight.flatten() @ torch.tensor([1, math.inf])).backward()
    scaler.step(ensemble.optimizer(torch.optim.SGD, lr=1))
    return ensemble.weight.flatten().tolist() == [-0.75, 0.25]


scaling = Patch(
    "ensemble optimizer",
    reason="It has one verdict for a whole optimizer, so one member's overflow would stop all",
    probe=_steps_despite_an_overflow,
)


# Clipping comes after this, and may hide an infinity.
@scaling.replaces("torch.amp.grad_scaler:GradScaler.unscale_")
def _unscale(scaler: Any, optimizer: Any) -> None:
    _unscale.original(scaler, optimizer)
    if not (scaler.is_enabled() and isinstance(optimizer, EnsembleOptimizer)):
        return
    params = optimizer.param_groups[0]["params"]
    if not (grads := [p.grad for p in params if p.grad is not None and p.numel()]):
        return
    peaks = member_norms(grads, math.inf).tolist()
    decision = optimizer.overflows.decide(peaks, scaler.get_scale() * scaler.get_backoff_factor())
    this_step = scaler._per_optimizer_states[id(optimizer)]
    this_step[_SKIPPING] = {i for i, peak in enumerate(peaks) if not math.isfinite(peak)}
    for found in this_step["found_inf_per_device"].values():
        found.fill_(decision == "back off")
    if decision == "grow":
        scaler._growth_tracker.fill_(scaler.get_growth_interval() - 1)


@scaling.replaces("torch.amp.grad_scaler:GradScaler._maybe_opt_step")
def _maybe_step(scaler: Any, optimizer: Any, this_step: Any, *args: Any, **kwargs: Any) -> Any:
    if _SKIPPING not in this_step:
        return _maybe_step.original(scaler, optimizer, this_step, *args, **kwargs)
    if len(this_step[_SKIPPING]) == len(optimizer.param_groups):
        return None
    try:
        optimizer.skipping = this_step[_SKIPPING]
        return optimizer.step(*args, **kwargs)
    finally:
        optimizer.skipping = set()
