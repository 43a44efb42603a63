"""`GradScaler` with an ensemble's optimizer: each member skips only its own steps.

There is one scale, since there is one loss. A member that has diverged overflows at any scale, and
would drive it to zero. So a member may lower it only as far as the others can afford. If it
overflows even then, it is *lost*, and the scale climbs back by the steps that it asked for.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.amp import GradScaler

from torchext import _call_site
from torchext.ensemble import state

# With a member's largest scaled gradient at this or above, what underflows float16 is less than
# float32's rounding of that gradient.
_SAFE_GRADIENT = 1.0
# Whatever the others' gradients, so that one which has none to speak of cannot hold the scale up.
_FREE_BACKOFFS = 2
_LOWEST_SCALE = 2.0**-24
# In the scaler's state for one optimizer and one step.
_SKIPPING = "torchext_skipping"


class Overflows:
    def __init__(self) -> None:
        # For each backoff that has helped nobody yet: the members that asked for it.
        self._backoffs: list[set[int]] = []
        self._lost: set[int] = set()

    def decide(self, peaks: list[float], lower: float) -> Literal["back off", "grow", "stay"]:
        """From each member's largest unscaled gradient, and the scale after a backoff."""
        overflowed = {i for i, peak in enumerate(peaks) if not math.isfinite(peak)}
        self._backoffs = [asked for asked in self._backoffs if asked <= overflowed]
        self._lost &= overflowed
        if lower < _LOWEST_SCALE or any(0 < peak * lower < _SAFE_GRADIENT for peak in peaks):
            for member in overflowed - self._lost:
                if sum(member in asked for asked in self._backoffs) >= _FREE_BACKOFFS:
                    self._lost.add(member)
                    _call_site.warn_at(
                        f"Ensemble: member {member} overflows at every scale that the others can "
                        "use, so it skips its steps. It has probably diverged.",
                        _call_site.find(),
                    )
        if asking := overflowed - self._lost:
            self._backoffs.append(asking)
            return "back off"
        if not self._backoffs:
            return "stay"
        self._backoffs.pop()
        return "grow"

    def select(self, indices: Sequence[int | None]) -> None:
        """None is for a member that starts afresh."""

        def moved(members: set[int]) -> set[int]:
            return {new for new, i in enumerate(indices) if i in members}

        self._backoffs, self._lost = list(map(moved, self._backoffs)), moved(self._lost)


def member_norms(grads: Sequence[Tensor], norm_type: float) -> Tensor:
    # The new dimension is for a parameter that is one number in each member.
    each = [
        torch.linalg.vector_norm(g.unsqueeze(-1), norm_type, tuple(range(1, g.dim() + 1)))
        for g in grads
    ]
    table = state.gathered(torch.stack([norm.to(each[0].device) for norm in each], 1))
    return torch.linalg.vector_norm(table, norm_type, 1)


@functools.cache
def install(kind: type) -> None:
    """For optimizers of `kind`, which have `overflows` and `skipping`."""
    unscale, maybe_step = GradScaler.unscale_, GradScaler._maybe_opt_step

    # Clipping comes after this, and may hide an infinity.
    @functools.wraps(unscale)
    def unscale_(scaler: Any, optimizer: Any) -> None:
        unscale(scaler, optimizer)
        if not (scaler.is_enabled() and isinstance(optimizer, kind)):
            return
        params = optimizer.param_groups[0]["params"]  # type: ignore[attr-defined]
        if not (grads := [p.grad for p in params if p.grad is not None and p.numel()]):
            return
        peaks = member_norms(grads, math.inf).tolist()
        lower = scaler.get_scale() * scaler.get_backoff_factor()
        decision = optimizer.overflows.decide(peaks, lower)  # type: ignore[attr-defined]
        this_step = scaler._per_optimizer_states[id(optimizer)]
        this_step[_SKIPPING] = {i for i, peak in enumerate(peaks) if not math.isfinite(peak)}
        for found in this_step["found_inf_per_device"].values():
            found.fill_(decision == "back off")
        if decision == "grow":
            scaler._growth_tracker.fill_(scaler.get_growth_interval() - 1)

    @functools.wraps(maybe_step)
    def _maybe_opt_step(scaler: Any, optimizer: Any, this_step: Any, *args: Any, **kw: Any) -> Any:
        if _SKIPPING not in this_step:
            return maybe_step(scaler, optimizer, this_step, *args, **kw)
        if len(this_step[_SKIPPING]) == len(optimizer.param_groups):
            return None
        try:
            optimizer.skipping = this_step[_SKIPPING]
            return optimizer.step(*args, **kw)
        finally:
            optimizer.skipping = set()

    GradScaler.unscale_ = unscale_  # type: ignore[method-assign, assignment]
    GradScaler._maybe_opt_step = _maybe_opt_step  # type: ignore[method-assign, assignment]
