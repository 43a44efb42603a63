"""What a draw from the global generator of Python or NumPy means for the running `vmap`s."""

import random
import sys
import threading

from torchext.core import frames
from torchext.core.native import C


class _Thread(threading.local):
    draws = 0


_thread = _Thread()


def will_draw(whose: str) -> None:
    levels = frames.levels(C.VmapLevel)
    _thread.draws += 1
    for level in (level for level in levels if level.randomness == C.Randomness.error):
        level.refuse(
            f'vmap: the function draws from {whose} global generator, but randomness="error". '
            'Pass randomness="different" for new numbers in each example, or randomness="same" '
            "for the same in all."
        )
    for level in reversed(levels):
        if level.randomness == C.Randomness.different and (level.narrowed or level.batch_size > 1):
            level.disagree(f"{whose} global generator draws", "Draw with torch")


class States:
    """For `randomness="same"`, where every chunk and group must draw what the first did."""

    def __init__(self) -> None:
        generators = [(random.getstate, random.setstate)]
        if numpy := sys.modules.get("numpy.random"):
            generators.append((lambda: numpy.get_state(legacy=False), numpy.set_state))
        self._states = [(set, C.run_in_frame(None, get, ())) for get, set in generators]
        self._draws = _thread.draws

    def rewind(self) -> None:
        # If this thread has not drawn, a rewind would only undo other threads' draws.
        if self._draws != _thread.draws:
            for set_state, state in self._states:
                C.run_in_frame(None, set_state, (state,))
