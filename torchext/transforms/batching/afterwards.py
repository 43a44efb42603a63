"""The user's code in a backward pass after `vmap`: a Function's backward, a hook or a checkpoint.

The batch cannot be regrouped by then. So if the examples disagree, that one call is repeated:
converted, and failing that for each example in turn.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from torchext import _shortcuts
from torchext.control.eager import entry, overloads, per_example
from torchext.control.eager.branches import specialize_choice
from torchext.control.eager.per_example import PerExampleChoice
from torchext.core import errors, frames
from torchext.core.native import C


class Deferred:
    """Make it where the forward pass runs, and call the user's code through it."""

    def __init__(self) -> None:
        self._is_converted = entry.is_running()
        self._later = entry.later()

    def call_hook(self, hook: Any, gradient: Tensor | None) -> Any:
        """On the examples that its gradient is for."""
        subsets, args = (
            C.subsets_for([] if gradient is None else [gradient]),
            ("a hook", hook, gradient),
        )
        return subsets.run(self.call, args) if subsets else self.call(*args)

    def call(self, name: str, function: Any, *args: Any) -> Any:
        ended = _ended_levels()
        converted = partial(self._later, function, *args)
        must_convert = self._is_converted or entry.is_running()
        ways: list[Any] = [converted if must_convert else partial(function, *args)]
        if not ended:
            return ways[0]()
        ways += [converted] if _shortcuts.rejoins and not must_convert else []
        return _by_first_way(name, ended, [*ways, partial(_for_each, ended, converted)])


def _by_first_way(name: str, levels: list[C.VmapLevel], ways: list[partial[Any]]) -> Any:
    """Calls each in turn, until one is not abandoned."""
    for way in ways:
        try:
            return _repeatable(levels, way)
        except errors.AbandonRun:
            if not (splits := [split for level in levels if (split := level.take_split())]):
                raise
        if any(level.irreversible_write for level in levels):
            break
        for level in levels:
            C.run_in_frame(C.frame_of(level).parent, level.undo_writes, ())
    _, _, reason, advice, (file, line) = splits[0]
    raise RuntimeError(
        f"vmap: at {file}:{line} {reason}, and {name} runs after the vmap, where the batch "
        f"cannot be regrouped. {advice}, or take the gradient inside the vmap."
    )


def _ended_levels() -> list[C.VmapLevel]:
    return [level for level in frames.levels(C.VmapLevel) if not level.can_split]


def _repeatable(levels: list[C.VmapLevel], body: Callable[[], Any]) -> Any:
    return levels[0].run_repeatable(partial(_repeatable, levels[1:], body)) if levels else body()


def _for_each(levels: list[C.VmapLevel], body: Callable[[], Any]) -> Any:
    """Calls `body` in a subset for each example, so that its Python runs as a loop's would."""
    examples = C.examples_of([level.example_indices() for level in levels])
    index = per_example.indices(examples).tensor

    def among(start: int, stop: int) -> Any:
        if stop - start == 1:
            return body()
        middle, results = (start + stop) // 2, []
        if isinstance(fork := C.fork_on(index < middle), bool):
            # The others were padding.
            return among(start, middle) if fork else among(middle, stop)
        for side, bounds in ((True, (start, middle)), (False, (middle, stop))):
            fork.open(side)
            try:
                results.append(among(*bounds))
            finally:
                fork.close()
        return _merged(fork, *results)

    for level in levels:
        level.runs_singly = True
    try:
        return among(0, examples.count)
    finally:
        for level in levels:
            level.runs_singly = False


def _merged(fork: C.Fork, a: Any, b: Any) -> Any:
    """Gradients, of which None stands for zeros."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return tuple(map(partial(_merged, fork), a, b))
    if not isinstance(given := b if a is None else a, Tensor):
        return given
    zeros = torch.zeros(given.shape, dtype=given.dtype, device=given.device)
    return fork.merge(zeros if a is None else a, zeros if b is None else b)


def _checkpoint(checkpoint: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The overload of `checkpoint`, which must recompute converted, and on the same subset."""
    if PerExampleChoice in map(type, args):
        return specialize_choice(partial(_checkpoint, checkpoint, function, **kwargs), *args)
    subsets, later, runs = C.subsets_for([]), entry.later(), itertools.count()
    is_reentrant = kwargs.get("use_reentrant") is not False

    def for_what_it_saves(*args: Any, **kwargs: Any) -> None:
        entry.converted(function)(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        wanted = function if is_reentrant or not next(runs) else for_what_it_saves
        ways = [partial(later, wanted, *args, **kwargs)]
        body = partial(_by_first_way, "a checkpoint", _ended_levels(), ways)
        return subsets.run(body, ()) if subsets else body()

    # A checkpoint stops early by raising, which would leave a branch unfinished.
    with set_checkpoint_early_stop(False):
        return checkpoint(call, *args, **kwargs)


overloads.overload(_checkpoint, checkpoint)
