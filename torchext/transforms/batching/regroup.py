"""Runs a batch to its end: as it is, converted if its examples disagree, or else in parts."""

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchext import _shortcuts
from torchext._context import setting
from torchext.control.eager.run import thread
from torchext.core import frames
from torchext.core.compiler import OpaqueResult
from torchext.core.native import C
from torchext.transforms.batching import collectives, history, loops, slicing
from torchext.transforms.batching.batch import Batch, Divergence, Outputs, RunOptions
from torchext.transforms.batching.joining import Examples, Results

# A vectorized run costs as much as a few plain ones, so a smaller group runs example by example.
_SMALLEST_GROUP = 4
# A `while` loop sheds a few examples at each step, and rerunning the rest every time would be
# quadratic. So a group may stay most of its parent only this often.
_LOPSIDED_SPLITS = 3
# One more group's run may be abandoned for this many examples. After that the rest run alone, so
# that regrouping never costs much more than a loop.
_EXAMPLES_PER_ABANDONED_RUN = 64


def run(batch: Batch, chunk_size: int | None, first: Outputs | Divergence | None = None) -> Any:
    """`first` is the outcome of a plain run of the whole batch, if there has been one."""
    seeds = C.Seeds() if batch.randomness == "same" else None
    whole = chunk_size is None or batch.size <= chunk_size
    if first is None and whole and not batch.fuser and history.starts_as_usual(batch.func):
        first = batch.run(batch.leaves, batch.size, seeds)
    if isinstance(first, Outputs):
        return first.placed()
    parts = _Parts(batch, seeds)
    for examples, leaves in _chunks(batch, chunk_size):
        parts.run_chunk(examples, leaves, first)
    return parts.results.joined().placed()


def run_into(
    results: Results, batch: Batch, chunk_size: int | None, in_levels: bool
) -> Iterator[None]:
    """Adds each part's outputs to `results`, and pauses after each chunk.

    With `in_levels`, an example that must run by itself does so in a level if it can.
    """
    parts = _Parts(batch, C.Seeds() if batch.randomness == "same" else None, results, in_levels)
    for examples, leaves in _chunks(batch, chunk_size):
        parts.run_chunk(examples, leaves)
        yield


def _chunks(batch: Batch, chunk_size: int | None) -> Iterator[tuple[Examples | None, list[Any]]]:
    if chunk_size is None or batch.size <= chunk_size:
        return iter([(None, batch.leaves)])
    size = batch.size
    ranges = [range(start, min(start + chunk_size, size)) for start in range(0, size, chunk_size)]
    return zip(ranges, slicing.chunks(batch, ranges))


class _Parts:
    def __init__(
        self,
        batch: Batch,
        seeds: C.Seeds | None,
        results: Results | None = None,
        in_levels: bool = False,
    ) -> None:
        self._batch = batch
        self._seeds = seeds
        self._converted = bool(batch.fuser) or history.starts_converted(batch.func)
        self._runs_to_spare = 0
        self._in_levels = in_levels
        # The example that a plain run of this chunk has followed to its end, with the outcome.
        self._first: tuple[int, Divergence] | None = None
        self.results = results or Results()

    def run_chunk(
        self, examples: Examples | None, leaves: list[Any], first: Divergence | None = None
    ) -> None:
        """`examples` is None for all. `first` is a plain run's outcome, if there was one."""
        batch = self._batch
        size = batch.size if examples is None else len(examples)
        plain: Outputs | Divergence | None = first
        recall = functools.partial(history.recall_loss, batch.func, size, fuses=bool(batch.fuser))
        loss = None if first else recall(have_disagreed=False)
        if plain is None and not (self._converted or loss):
            plain = batch.run(leaves, size, self._seeds)
        if isinstance(plain, Outputs):
            history.forget_loss(batch.func)
            # No `range(size)`, which would specialize a symbolic size.
            return self.results.add(examples or (), plain)
        if not (loss or (plain and plain.has_drawn)):
            loss = recall(have_disagreed=True)
        outcome: Outputs | Divergence
        if loss:
            outcome = Divergence(None, None, loss, plain.level if plain else None)
        else:
            outcome = (
                plain if plain and not _shortcuts.rejoins else self._convert(leaves, size, plain)
            )
        if isinstance(outcome, Outputs):
            return self.results.add(examples or (), outcome)
        examples = examples or range(size)
        self._runs_to_spare = 1 + size // _EXAMPLES_PER_ABANDONED_RUN
        self._first = (examples[0], plain) if plain and plain.followed else None
        alone = self._finish(examples, leaves, outcome)
        if not (loss or outcome.has_drawn) and 4 * alone > 3 * size and size > 2 * _SMALLEST_GROUP:
            history.note_loss(batch.func, size, outcome.event)

    def _convert(
        self, leaves: list[Any], size: int, plain: Divergence | None
    ) -> Outputs | Divergence:
        batch, started = self._batch, time.perf_counter()
        if plain:
            plain.rewind_generators()
        options = RunOptions(converted=True, first=plain.followed if plain else None)
        outcome = batch.run(leaves, size, self._seeds, options)
        self._converted = not batch.report.hit_unconvertible
        history.note_run(batch.func, batch.report.has_diverged and self._converted)
        if isinstance(outcome, Outputs) and batch.report.loss:
            history.note_loss(batch.func, size, batch.report.loss)
            loops.report(batch.report.loss, time.perf_counter() - started)
        elif isinstance(outcome, Outputs):
            history.forget_loss(batch.func)
        elif not self._converted and plain:
            # The groups run as written, so they are those of the first disagreement.
            outcome.keys, outcome.places = plain.keys, plain.places
        return outcome

    @setting(collectives.in_groups, True)
    def _finish(self, examples: Examples, leaves: list[Any], split: Divergence) -> int:
        """Runs an abandoned run's examples in groups that agree. Returns how many ran alone."""
        self._alone: list[tuple[list[int], Divergence]] = []
        self._regroup(examples, leaves, split, _LOPSIDED_SPLITS)
        # Last and in order, as only those that run alone may add to a log.
        causes = {example: cause for some, cause in self._alone for example in some}
        for _, run in itertools.groupby(sorted(causes), lambda x: id(causes[x])):
            started, cause = time.perf_counter(), causes[(some := list(run))[0]]
            # A read always agrees in a level of one example. Any other cause would split again.
            self._run_alone(some, self._in_levels and cause.keys is not None)
            cause.seconds += time.perf_counter() - started
        for some, cause in self._alone:
            if cause.raised:
                # Had the error been the function's own, it would have come again by now.
                loops.announce(cause.event)
            cause.event.alone += len(some)
            loops.report(cause.event, cause.seconds)
        return len(causes)

    def _regroup(
        self, examples: Examples, leaves: list[Any], split: Divergence, patience: int
    ) -> None:
        if not split.raised:
            loops.announce(split.event)
        split.rewind_generators()
        self._alone.append((alone := [], split))
        started = time.perf_counter()
        has_read_draws = split.level and split.level.has_read_draws
        if has_read_draws or (self._batch.randomness == "different" and _inside_same()):
            self._replay_draws(examples, leaves)
            split.event.alone, split.seconds = len(examples), time.perf_counter() - started
            return
        groups, first = [], self._first and self._first[0]
        for group in _groups(examples, split):
            if group[0] == first and self._first:
                alone.append(group.pop(0))
            left = patience - (4 * len(group) > 3 * len(examples))
            if len(group) < _SMALLEST_GROUP or left < 0:
                alone += group
            else:
                groups.append((group, left))
        for (group, left), own in zip(groups, slicing.groups(self._batch, [x for x, _ in groups])):
            if self._runs_to_spare < 0:
                alone += group
                continue
            started = time.perf_counter()
            run_group = functools.partial(self._batch.run, own, len(group), self._seeds)
            outcome = run_group(RunOptions(self._converted, on_copies=True))
            if self._batch.report.hit_unconvertible and isinstance(outcome, Divergence):
                self._converted = False
                outcome = run_group(RunOptions(on_copies=True))
            split.seconds += time.perf_counter() - started
            if isinstance(outcome, Outputs):
                self.results.add(group, outcome)
            else:
                self._runs_to_spare -= 1
                self._regroup(group, own, outcome, left)

    def _finish_first(self, example: int, plain: Divergence) -> bool:
        """Gives the example that a plain run has followed its result, and no second effects."""
        outputs = plain.first
        # Its graph has rows for the others, and a hook need not make zeros of their zeros.
        is_tracked = outputs and any(
            isinstance(x, OpaqueResult) or (isinstance(x, Tensor) and any(C.derivatives_of([x])))
            for x in outputs.leaves
        )
        if outputs is None or is_tracked:
            leaves = next(slicing.singles(self._batch, [example], keep_dim=True))
            options = RunOptions(converted=True, first=plain.followed)
            again = self._batch.run(leaves, 1, self._seeds, options)
            has_graph = outputs and any(isinstance(x, OpaqueResult) for x in outputs.leaves)
            outputs = again if isinstance(again, Outputs) else None if has_graph else outputs
        if outputs is not None:
            self.results.add([example], outputs)
        return outputs is not None

    def _run_alone(self, examples: Examples, in_levels: bool) -> None:
        batch = self._batch
        if self._first and examples[0] == self._first[0] and self._finish_first(*self._first):
            examples = examples[1:]
        if in_levels:
            examples = self._try_in_levels(examples)
        if examples:
            singles = slicing.singles(batch, examples, keep_dim=False)
            self.results.add_alone(examples, (batch.run_alone(x, self._seeds) for x in singles))

    def _try_in_levels(self, examples: Examples) -> Examples:
        """Returns those from the first that cannot be batched even by itself."""
        each = slicing.singles(self._batch, examples, keep_dim=True)
        for place, leaves in enumerate(each):
            outcome = self._batch.run(leaves, 1, self._seeds, RunOptions(thread.run is not None))
            if isinstance(outcome, Divergence):
                outcome.rewind_generators()
                return examples[place:]
            self.results.add([examples[place]], outcome)
        return ()

    def _replay_draws(self, examples: Examples, leaves: list[Any]) -> None:
        """See Note [Reading draws]."""
        tape = C.Tape()
        recording = RunOptions(self._converted, tape=tape, records=True)
        self._batch.run(leaves, len(examples), self._seeds, recording)
        self._run_in_levels(examples, tape)

    def _run_in_levels(self, examples: Examples, tape: C.Tape | None) -> None:
        each = slicing.singles(self._batch, examples, keep_dim=True)
        for place, (example, leaves) in enumerate(zip(examples, each)):
            if tape:
                tape.play(place)
            first = self._first[1].followed if self._first and example == self._first[0] else None
            options = RunOptions(bool(first or thread.run), tape=tape, first=first)
            outcome = self._batch.run(leaves, 1, self._seeds, options)
            if isinstance(outcome, Divergence):
                raise RuntimeError(
                    f"vmap: {outcome.event.problem()}. But it cannot be batched even one example "
                    "at a time, which its random numbers need. Draw them outside, and pass them."
                )
            self.results.add([example], outcome)


def _inside_same() -> bool:
    """Whether an outer vmap wants the same draws, however each of its examples regroups."""
    return any(level.randomness == C.Randomness.same for level in frames.levels(C.VmapLevel))


def _groups(examples: Examples, split: Divergence) -> list[list[int]]:
    if split.keys is None:
        return [[example] for example in examples]
    places = range(len(examples)) if split.places is None else split.places.tolist()
    keys = dict(zip(places, map(tuple, split.keys.reshape(len(places), -1).tolist())))
    groups: dict[Any, list[int]] = {}
    for place, example in enumerate(examples):
        groups.setdefault(keys.get(place), []).append(example)
    return list(groups.values())
