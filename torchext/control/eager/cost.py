"""Whether a converted run is faster than a loop. Counts decide, so that a call is repeatable."""

from collections import Counter

from torchext.core import call_site
from torchext.core.call_site import CallSite
from torchext.core.native import C

# In units of one small operator in a loop, with the Python around it.
_OPERATOR, _FORK = 5, 80
# A loss below the first is not worth remembering. At the second, the run is given up.
_NOTICEABLE_LOSS, _LARGE_LOSS = 1000, 200_000
_SAMPLING = 8


class Cost:
    def __init__(self, level: C.VmapLevel) -> None:
        self._level = level
        self._forks = 0
        self._sites: Counter[CallSite] = Counter()
        # The batch's size if the run may be given up for its cost, and otherwise 0.
        self.size = 0
        # The count and the time of the joins at each line. None unless `explain` observes the run.
        self.rejoined: dict[CallSite, tuple[int, float]] | None = None

    def note_fork(self) -> None:
        self._forks += 1
        if self.size and self._forks % _SAMPLING == 1:
            self._sites[call_site.find()] += 1
            if self._loses(_LARGE_LOSS, 1.5):
                self._level.split(*self._explained())

    def _ours(self) -> float:
        return _OPERATOR * self._level.operators + _FORK * self._forks

    def _loses(self, amount: float, factor: float = 1) -> bool:
        level = self._level
        # A small batch gains little either way, and a loop would draw other numbers.
        is_scattered = 2 * level.operators_of_loop < level.operators * self.size
        loss = self._ours() - factor * level.operators_of_loop
        return is_scattered and self.size > 8 and loss > amount and not level.has_drawn

    def _explained(self) -> tuple[str, str]:
        return (
            "the examples share so few steps that a loop is faster",
            "Give them shapes and paths in common, or pass a larger batch",
        )

    def verdict(self) -> tuple[str, CallSite, str] | None:
        """After the run, if a loop would have been faster: why, at which line, and what to do."""
        if not (self._sites and self._loses(_NOTICEABLE_LOSS)):
            return None
        reason, advice = self._explained()
        return reason, self._sites.most_common(1)[0][0], advice
