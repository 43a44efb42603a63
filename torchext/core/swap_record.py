"""The swaps of parameters that are in force, for code that must run inside them again.

By the time a checkpoint recomputes, or the backward of an `autograd.Function` calls a module,
`functional_call` has put the module's own parameters back.
"""

from collections.abc import Iterable, Sequence

from torchext._torch.modules import Slot
from torchext.core.native import C

_running = C.Carried("torchext.swaps")


class recorded:
    """Puts a swap on record, that the caller makes."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        """`slots` is read at most once, while the swap is in force, and usually never."""
        self._slots = slots

    def slots(self) -> Sequence[Slot]:
        if type(self._slots) is not list:
            self._slots = list(self._slots)
        return self._slots

    def __enter__(self) -> None:
        self._outer = _running.get()
        if self._outer:
            self._outer[-1].slots()  # This swap may be about to cover them.
        # It tells which checkpoints this swap lies inside.
        self.hook_count = C.saved_tensor_hook_count()
        _running.set((*(self._outer or ()), self))

    def __exit__(self, *exception: object) -> None:
        _running.set(self._outer)


def in_force(outside_checkpoint: bool = False) -> list[Slot]:
    """Outermost first. With `outside_checkpoint`, only those from before the innermost one."""
    running = _running.get() or ()
    if outside_checkpoint:
        running = [swap for swap in running if swap.hook_count < C.saved_tensor_hook_count()]
    return [slot for swap in running for slot in swap.slots()]
