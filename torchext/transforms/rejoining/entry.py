"""Starting and ending a converted run. See Note [Rejoining]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from torchext._call_site import CallSite
from torchext._native import C
from torchext.transforms.rejoining import builtins, gradients, layers, logs, runtime, varying
from torchext.transforms.rejoining.merging import holder_of
from torchext.transforms.rejoining.run import Run, contents, thread
from torchext.transforms.rejoining.varying import Differing


def is_running() -> bool:
    return thread.run is not None


def converted(function: Any) -> Any:
    """`function` as converted code would call it; outside a converted run, `function` itself."""
    return runtime.callee(function)


class Attempt:
    """One converted run of a function, inside `level`."""

    def __init__(self, level: C.VmapLevel, observed: bool = False) -> None:
        self._run = run = Run(level, thread.run)
        if observed:
            run.rejoined = {}

    @property
    def has_parted(self) -> bool:
        """Whether it has done anything that the function as written would not have."""
        return self._run.has_forked or self._run.has_varying

    @property
    def is_stuck(self) -> bool:
        """Whether regrouping should do without conversion. Inside converted code it cannot."""
        return self._run.is_stuck and self._run.outer is None

    def call_mapped(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For the whole of a mapped function, whose logs can be given each example's entries."""
        if self._run.outer is None:
            self._run.logs = {}
        return self.call(lambda: runtime.callee(function)(*args, **kwargs))

    def call(self, body: Callable[[], Any]) -> Any:
        """Returns what `body` does, with real values in it."""
        run = self._run
        thread.run = run
        try:
            result = body()
            if run.has_varying:
                logs.check_unread(run, (result,))
                result = varying.only(result)
                self._check_nothing_outlives(result)
            return result
        finally:
            thread.run = run.outer

    def _check_nothing_outlives(self, result: Any) -> None:
        run = self._run
        root = run.sides[0]
        waiting, seen = [result, *(contents(x.holder) for x in root.changes.values())], {}
        while waiting:
            value = waiting.pop()
            if isinstance(value, Differing):
                # A loop would leave the last example's there, or what all of them added up to.
                run.level.split(
                    "a Python value that differs is left in an object from outside",
                    "Return it, or append it to a list",
                )
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, tuple | list | set | dict):
                waiting += value.values() if isinstance(value, dict) else value
            elif run.is_newer(value, root) and (holder := holder_of(value)) is not None:
                waiting.append(contents(holder))

    def keep(self) -> dict[CallSite, tuple[int, float]]:
        """If it was observed, returns how often each line rejoined, and how long that took."""
        run = self._run
        logs.finish(run, keep=True)
        if run.outer:
            run.outer.adopt(run.sides[0])
            run.outer.has_varying |= run.has_varying
        return run.rejoined or {}

    def discard(self) -> None:
        """Puts Python's state back as the run found it."""
        logs.finish(self._run, keep=False)
        for side in reversed(self._run.sides):
            side.undo()


def call_converted(function: Any, *args: Any, **kwargs: Any) -> Any:
    """In the converted run that this thread is in, or else in one of its own."""
    frame = C.current_frame()
    while frame and not isinstance(frame.level, C.VmapLevel):
        frame = frame.parent
    if is_running() or frame is None:
        return converted(function)(*args, **kwargs)
    assert isinstance(frame.level, C.VmapLevel)
    return attempt(frame.level, lambda: converted(function)(*args, **kwargs))


def attempt(level: C.VmapLevel, body: Callable[[], Any]) -> Any:
    """Calls `body` in a converted run that is only a part of the mapped function's."""
    started = Attempt(level)
    try:
        result = started.call(body)
    except BaseException:
        started.discard()
        raise
    started.keep()
    return result


def _checkpoint(checkpoint: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """It must recompute as it first ran: converted, and on the same examples."""
    regions, had_varying = C.regions_for([]), thread.run and thread.run.has_varying

    def body(*args: Any, **kwargs: Any) -> Any:
        # It may meet numbers that differ from before it.
        if had_varying and thread.run:
            thread.run.has_varying = True
        return converted(function)(*args, **kwargs)

    def again(*args: Any, **kwargs: Any) -> Any:
        call = partial(call_converted, lambda: body(*args, **kwargs))
        return regions.run(call, ()) if regions else call()

    # It stops early by raising, which would leave a branch unfinished.
    with set_checkpoint_early_stop(False):
        return checkpoint(again, *args, **kwargs)


builtins.stand_in(_checkpoint, checkpoint)
builtins.stand_in(gradients.differentiate, torch.autograd.grad, torch.autograd.backward)
builtins.stand_in(gradients.differentiate, torch.Tensor.backward)
for _function, _replacement in layers.STAND_INS.items():
    builtins.stand_in(_replacement, _function)
