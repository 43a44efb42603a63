"""Generators that all examples draw the same numbers from: seeded ones, or any under `"same"`.

A branch's draws must move such a generator only for its own examples. So its state is one more
place that a side changes, and after the join it may be a choice between states.
"""

import ctypes
from typing import Any

import torch

from torchext.control.eager import foreign, per_example
from torchext.control.eager.branches import specialize
from torchext.control.eager.changes import Change
from torchext.control.eager.per_example import PerExampleChoice
from torchext.control.eager.run import active, thread
from torchext.core import frames
from torchext.core.native import C


class State(Change):
    """Holds bytes, so that the states of sides that have drawn as much are merged."""

    __slots__ = ()
    is_undone_with_run = False

    def get(self) -> Any:
        if shadow := active().objects.shadows.get(id(self.owner)):
            return shadow[1]
        state = C.run_in_frame(None, self.owner.get_state, ())
        return ctypes.string_at(C.run_in_frame(None, state.data_ptr, ()), state.numel())

    def set(self, value: Any) -> None:
        shadows = active().objects.shadows
        if type(value) is PerExampleChoice:
            shadows[id(self.owner)] = self, value
            return
        shadows.pop(id(self.owner), None)
        state = lambda: torch.frombuffer(bytearray(value), dtype=torch.uint8)  # noqa: E731
        C.run_in_frame(None, lambda: self.owner.set_state(state()), ())

    def finish(self, choice: PerExampleChoice) -> None:
        """A loop leaves the last example's."""
        self.set(choice.options[choice.which.values()[-1]])


def track(generator: torch.Generator) -> bool:
    """Before any use of its state. Splits the batch if the open examples differ in that."""
    if (run := thread.run) is None:
        return False
    shadow = run.objects.shadows.get(id(generator))
    own = shadow and per_example.resolved(shadow[1])
    is_recorded = id(generator) in run.sides[-1].changes
    if run.innermost_branch() and not is_recorded and run.records(generator):
        run.record(State(generator))
    if shadow:
        shadow[0].set(own)
    return True


def call_method(method: Any, /, *args: Any) -> Any:
    generator, run = method.__self__, active()
    if method.__name__ not in ("get_state", "initial_seed"):
        is_shared = all(x.shares_draws(generator) for x in frames.levels(C.VmapLevel))
        if run.records(generator) and not (is_shared and method.__name__ != "seed"):
            run.abandon_if_in_branch("seeds a generator from before it")

    def call(*args: Any) -> Any:
        return C.retried(method, *args)

    seeds = list(map(foreign.as_integer, args)) if method.__name__ == "manual_seed" else args
    if per_example.occurs_in(seeds) and method.__name__ == "manual_seed":
        # Seeding tells the levels that the generator is shared from now on.
        method(0)
    return specialize(call, *seeds)
