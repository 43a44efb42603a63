"""The user's code in a backward pass after `vmap`: a Function's backward, a hook or a checkpoint.

The batch cannot be regrouped by then. So if the examples disagree, that one call is repeated:
converted, and failing that for each example in turn.
"""

import itertools
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from torchext import _shortcuts
from torchext.control.eager import entry, overloads, per_example, skipped
from torchext.control.eager.branches import specialize_choice
from torchext.control.eager.per_example import PerExampleChoice
from torchext.core import errors, frames
from torchext.core.native import C


class Deferred:
    """Make it where the forward pass runs, and call the user's code through it."""

    def __init__(self) -> None:
        self._is_converted = entry.is_running()
        self._later = entry.later()
        self._nodes: list[tuple[C.VmapLevel, int]] = []

    def watch(self, outputs: Iterable[Any], is_own: bool) -> None:
        """The code is the backward of their node, or else a hook. See Note [Skipped nodes]."""
        tensors = [x for x in outputs if isinstance(x, Tensor)]
        for level in frames.levels(C.VmapLevel):
            nodes = {level.watch_node(x, is_own) for x in tensors}
            self._nodes += [(level, node) for node in nodes if node is not None]

    def unless_skipped(self, is_open: list[Tensor], gradients: Any, body: Callable[[], Any]) -> Any:
        """Calls `body` for the examples for which a loop would. The rest get zeros, or None."""
        masks = list(is_open)
        for level, node in self._nodes:
            if level.running and (skips := level.skipping(node)) is not None:
                # A gradient may come by a way that the forward pass did not know of.
                masks.append(~(skips & skipped.are_zeros(gradients)))
        fork = C.fork_on(reduce(operator.and_, masks)) if masks else True
        if isinstance(fork, bool):
            return body() if fork else None
        return _merged(fork, _on_side(fork, True, body), None)

    def call_hook(self, hook: Any, gradient: Tensor | None) -> Any:
        """On the examples that its gradient is for."""
        call = partial(self.call, "a hook", hook, gradient)
        call = partial(self.unless_skipped, is_open := open_examples(), [gradient], call)
        subsets = C.subsets_for([] if gradient is None else [gradient])
        return skipped.checked(
            partial(subsets.run, call, ()) if subsets else call, [gradient], is_open
        )

    def call(self, name: str, function: Any, *args: Any) -> Any:
        ended = _ended_levels()
        converted = partial(self._later, function, *args)
        must_convert = self._is_converted or entry.is_running()
        ways: list[Any] = [converted if must_convert else partial(function, *args)]
        if not ended:
            return ways[0]()
        ways += [converted] if _shortcuts.rejoins and not must_convert else []
        return _by_first_way(name, ended, [*ways, partial(_for_each, ended, converted)])


def open_examples() -> list[Tensor]:
    """For each level at which this backward pass was started in a branch: who takes that."""
    levels = frames.levels(C.VmapLevel) if C.subsets_for([]) else ()
    masks = (x.open_examples() for x in levels if not x.follows_first)
    return [mask for mask in masks if mask is not None]


def _on_side(fork: C.Fork, side: bool, body: Callable[[], Any]) -> Any:
    fork.open(side)
    try:
        return body()
    finally:
        fork.close()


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
        middle = (start + stop) // 2
        if isinstance(fork := C.fork_on(index < middle), bool):
            # The others were padding.
            return among(start, middle) if fork else among(middle, stop)
        lower = _on_side(fork, True, partial(among, start, middle))
        return _merged(fork, lower, _on_side(fork, False, partial(among, middle, stop)))

    for level in levels:
        level.runs_singly = True
    try:
        return among(0, examples.count)
    finally:
        for level in levels:
            level.runs_singly = False


def _merged(fork: C.Fork, a: Any, b: Any) -> Any:
    """Gradients, of which None stands for zeros."""
    if isinstance(a, tuple | list) and isinstance(b, tuple | list | None):
        return tuple(map(partial(_merged, fork), a, b or itertools.repeat(None)))
    if not isinstance(given := b if a is None else a, Tensor):
        return given
    zeros = torch.zeros(given.shape, dtype=given.dtype, device=given.device)
    return fork.select(zeros if a is None else a, zeros if b is None else b)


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
