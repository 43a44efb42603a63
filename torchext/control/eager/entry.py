"""Starting and ending a converted run. See Note [Rejoining]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from torchext.control.eager import autograd, layers, logs, overloads, per_example, runtime  # noqa: F401
from torchext.control.eager.merging import state_of
from torchext.control.eager.per_example import PerExampleValue
from torchext.control.eager.run import Run, thread
from torchext.core import frames
from torchext.core.call_site import CallSite
from torchext.core.containers import contents
from torchext.core.native import C

# A function as converted code would call it; outside a converted run, the function itself.
converted = runtime.callee


def is_running() -> bool:
    return thread.run is not None


class Attempt:
    """One converted run of a function, inside `level`."""

    def __init__(self, level: C.VmapLevel, observed: bool = False) -> None:
        self._run = Run(level, thread.run)
        self._run.rejoined = {} if observed else None

    @property
    def has_diverged(self) -> bool:
        """Whether the run has done anything that the function as written would not have."""
        return self._run.has_forked or self._run.has_per_example

    @property
    def hit_unconvertible(self) -> bool:
        """Whether regrouping should do without conversion. Inside converted code it cannot."""
        return self._run.hit_unconvertible and self._run.outer is None

    def call_mapped(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the whole mapped function. Only then can a list get each example's appends."""
        if self._run.outer is None:
            self._run.logs = {}
        return self.call(lambda: converted(function)(*args, **kwargs))

    def call(self, body: Callable[[], Any]) -> Any:
        """Calls `body` in this run. Its result is made concrete."""
        run = self._run
        thread.run = run
        try:
            result = body()
            if run.has_per_example:
                logs.check_unread(run, (result,))
                result = per_example.concretize(result)
                self._check_nothing_outlives(result)
            return result
        except RecursionError:
            run.hit_unconvertible = True
            reason = "converted code, which has more frames, recurses too deeply"
            run.level.split(reason, "Use a loop")
        finally:
            thread.run = run.outer

    def _check_nothing_outlives(self, result: Any) -> None:
        run = self._run
        root = run.sides[0]
        waiting, seen = [result, *(contents(x.container) for x in root.changes.values())], {}
        while waiting:
            value = waiting.pop()
            if isinstance(value, PerExampleValue):
                # A loop would leave the last example's there, or what all of them added up to.
                reason = "a Python value that differs is left in an object from outside"
                run.level.split(reason, "Return it, or append it to a list")
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, tuple | list | set | dict):
                waiting += value.values() if isinstance(value, dict) else value
            elif run.is_newer(value, root) and (container := state_of(value)) is not None:
                waiting.append(contents(container))

    def keep(self) -> dict[CallSite, tuple[int, float]]:
        """Commits the run. If observed, returns each line's count of joins, and their time."""
        run = self._run
        logs.finish(run, keep=True)
        if run.outer:
            run.outer.adopt(run.sides[0])
            run.outer.has_per_example |= run.has_per_example
        return run.rejoined or {}

    def discard(self) -> None:
        """Puts Python's state back as the run found it."""
        logs.finish(self._run, keep=False)
        for side in reversed(self._run.sides):
            side.undo()


def call_converted(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` in this thread's converted run, or else in a new one."""
    if is_running() or not (levels := frames.levels(C.VmapLevel)):
        return converted(function)(*args, **kwargs)
    return attempt(levels[0], lambda: converted(function)(*args, **kwargs))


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
    """The overload of `checkpoint`, which must recompute converted, and on the same subset."""
    subsets, had_per_example = C.subsets_for([]), thread.run and thread.run.has_per_example

    def body(*args: Any, **kwargs: Any) -> Any:
        # The recomputation may capture per-example values that the forward pass made.
        if had_per_example and thread.run:
            thread.run.has_per_example = True
        return converted(function)(*args, **kwargs)

    def again(*args: Any, **kwargs: Any) -> Any:
        call = partial(call_converted, lambda: body(*args, **kwargs))
        return subsets.run(call, ()) if subsets else call()

    # A checkpoint stops early by raising, which would leave a branch unfinished.
    with set_checkpoint_early_stop(False):
        return checkpoint(again, *args, **kwargs)


overloads.overload(_checkpoint, checkpoint)
overloads.overload(autograd.differentiate, torch.autograd.grad, torch.autograd.backward)
overloads.overload(autograd.differentiate, torch.Tensor.backward)
