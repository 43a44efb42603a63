"""`GradScaler` with an ensemble's optimizer: each member skips only its own steps.

There is one scale, since there is one loss. A member that has diverged overflows at any scale, and
would drive it to zero. So a member may lower it only as far as the others can afford. If it
overflows even then, it is *lost*, and the scale climbs back by the steps that it asked for.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from torchext.core import call_site
from torchext.ensemble import state

# With a member's largest scaled gradient at this or above, what underflows float16 is less than
# float32's rounding of that gradient.
_SAFE_GRADIENT = 1.0
# Backoffs that any member may ask for, so that another's tiny gradient cannot hold the scale up.
_FREE_BACKOFFS = 2
_LOWEST_SCALE = 2.0**-24


class Overflows:
    def __init__(self) -> None:
        # For each backoff that has helped nobody yet: the members that asked for it.
        self._backoffs: list[set[int]] = []
        self._lost: set[int] = set()

    def decide(self, peaks: list[float], lower: float) -> Literal["back off", "grow", "stay"]:
        """`peaks` has each member's largest unscaled gradient. `lower` is the backed-off scale."""
        overflowed = {i for i, peak in enumerate(peaks) if not math.isfinite(peak)}
        self._backoffs = [asked for asked in self._backoffs if asked <= overflowed]
        self._lost &= overflowed
        if lower < _LOWEST_SCALE or any(0 < peak * lower < _SAFE_GRADIENT for peak in peaks):
            for member in overflowed - self._lost:
                if sum(member in asked for asked in self._backoffs) >= _FREE_BACKOFFS:
                    self._lost.add(member)
                    call_site.warn_at(
                        f"Ensemble: member {member} overflows at every scale that the others can "
                        "use, so it skips its steps. It has probably diverged.",
                        call_site.find(),
                    )
        if asking := overflowed - self._lost:
            self._backoffs.append(asking)
            return "back off"
        if not self._backoffs:
            return "stay"
        self._backoffs.pop()
        return "grow"

    def select(self, indices: Sequence[int | None]) -> None:
        """Renumbers the members. An index of None is a member that starts afresh."""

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
