"""Starting and ending a converted run. See Note [Rejoining]."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchext.control.eager import (  # noqa: F401 (some register their overloads)
    autograd,
    calls,
    layers,
    outside,
    overloads,
    per_example,
    runtime,
)
from torchext.control.eager.branches import specialize_choice
from torchext.control.eager.changes import Change
from torchext.control.eager.cost import Cost
from torchext.control.eager.per_example import PerExampleChoice, PerExampleScalar
from torchext.control.eager.run import Run, thread
from torchext.core import frames, trees
from torchext.core.native import C


def converted(function: Any) -> Any:
    """A function as converted code would call it; outside a converted run, the function itself."""
    return C.callee(function) if thread.run else function


def is_running() -> bool:
    return thread.run is not None


def _stackable(value: Any) -> Any:
    """A result is copied anyway, so a choice of borrowed tensors need not split the batch."""
    options = value.options if type(value) is PerExampleChoice else ()
    are_tensors = all(type(x) in per_example.TENSORS for x in options)
    if are_tensors and any(map(per_example.is_borrowed, options)):
        return specialize_choice(Tensor.clone, value)
    return value


class Attempt:
    """One converted run of a function, inside `level`."""

    def __init__(self, level: C.VmapLevel, fuser: Any = None) -> None:
        self._run = Run(level, thread.run)
        self._run.fuser = fuser or self._run.fuser
        self._final_values: list[tuple[Change, Any]] = []

    @property
    def cost(self) -> Cost:
        return self._run.cost

    @property
    def has_diverged(self) -> bool:
        """Whether the run has done anything that the function as written would not have."""
        return self._run.has_forked or self._run.has_per_example

    @property
    def hit_unconvertible(self) -> bool:
        """Whether regrouping should do without conversion. Inside converted code it cannot."""
        return self._run.hit_unconvertible and self._run.outer is None

    def call_mapped(self, body: Callable[[], Any], may_log: bool, repeats_first: bool) -> Any:
        """Calls the whole mapped function. Only then can a list get each example's appends."""
        run = self._run
        if repeats_first:
            run.repeats_first, run.is_due = True, PerExampleScalar(run.level.example_indices() > 0)
        return self.call(body, is_mapped=True, may_log=may_log)

    def call(self, body: Callable[[], Any], is_mapped: bool = False, may_log: bool = False) -> Any:
        """Calls `body` in this run. Its result is made concrete."""
        run, level = self._run, self._run.level
        thread.run, reads = run, C.record_reads(run.reads)
        may_follow, level.may_follow_first = level.may_follow_first, False
        try:
            result = body()
            run.check_is_innermost(run.sides[0])
            if is_mapped and run.has_per_example:
                result = per_example.substituted(result, _stackable)
            result = per_example.concretize(result)
            if run.has_per_example and outside.holds_per_example(run, result):
                level.split("an object is returned in which values differ", "Return tensors")
            # Where nothing was read, Python has run once for the batch, as under any vmap.
            keeps_logs = is_mapped and level.has_read
            if keeps_logs or run.has_per_example:
                self._final_values = list(outside.final_values(run, keeps_logs, may_log))
            outside.settle_shadows(run)
            if run.has_forked and (is_mapped or not run.outer):
                outputs = [*trees.tensors_in(result), *run.left_outside]
                for each in [level] if run.outer else frames.levels(C.VmapLevel):
                    each.check_skipped_nodes(outputs, is_mapped and each is level)
            return result
        except RecursionError:
            run.hit_unconvertible = True
            level.split(
                "converted code, which needs more frames, recurses too deeply", "Use a loop"
            )
        finally:
            while (side := run.sides[-1]).fork:
                run.sides.pop().undo()
                side.fork.close()
                # The caller may catch the exception, which only these examples have raised.
                side.fork.note_error()
            thread.run, level.may_follow_first = run.outer, may_follow
            C.record_reads(reads)
            if not run.outer:
                calls.RECENT.clear()

    def keep(self) -> None:
        run = self._run
        for change, value in self._final_values:
            change.set(value)
        if run.outer:
            run.outer.has_per_example |= run.has_per_example
            run.outer.has_forked |= run.has_forked
            for change in run.sides[0].changes.values():
                run.outer.will_change(change)
        run.release()

    def discard(self) -> None:
        """Puts Python's state back as the run found it."""
        self._run.sides[0].undo()
        self._run.release()


def call_converted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` in this thread's converted run, or else in a new one."""
    if is_running() or not (levels := frames.levels(C.VmapLevel)):
        return converted(function)(*args, **kwargs)
    return attempt(levels[0], lambda: C.callee(function)(*args, **kwargs))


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


def later() -> Callable[..., Any]:
    """`call_converted` for code that runs after this run, and may hold its per-example values."""
    earlier = thread.run

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def body() -> Any:
            if earlier and earlier.has_per_example and thread.run:
                thread.run.has_per_example = True
            return converted(function)(*args, **kwargs)

        levels = frames.levels(C.VmapLevel)
        return body() if is_running() or not levels else attempt(levels[0], body)

    return call


def _call_registered(function: Any, /, *args: Any) -> Any:
    run = None if is_dynamo_compiling() else thread.run
    matters = run and (run.has_per_example or run.innermost_branch())
    return per_example.resolved(C.callee(function)(*args)) if matters else function(*args)


trees.call_registered = _call_registered
overloads.overload(autograd.differentiate, *autograd.DIFFERENTIATING)
