"""Runs a batch to its end: as it is, converted if its examples disagree, or else in parts."""

import functools
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torchext import _shortcuts
from torchext._context import setting
from torchext.control.eager.run import thread
from torchext.core import frames
from torchext.core.native import C
from torchext.core.transformed import innermost_function
from torchext.transforms.batching import collectives, loops, slicing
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

# The functions whose examples diverged at the last call. They start out converted.
_diverging: dict[int, weakref.ref[CodeType]] = {}


def run(batch: Batch, chunk_size: int | None, first: Outputs | Divergence | None = None) -> Any:
    """`first` is the outcome of a plain run of the whole batch, if there has been one."""
    seeds = C.Seeds() if batch.randomness == "same" else None
    whole = chunk_size is None or batch.size <= chunk_size
    if first is None and whole and not starts_converted(batch.func):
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


def _code_of(func: Any) -> CodeType | None:
    return getattr(innermost_function(func), "__code__", None)


def starts_converted(func: Any) -> bool:
    # Inside converted code, whatever the function changes must be noted.
    return thread.run is not None or (
        bool(_diverging)
        and _shortcuts.rejoins
        and id(_code_of(func)) in _diverging
        # A checkpoint counts what is saved, so its two runs must abandon the same.
        and not C.saved_tensor_hook_count()
    )


def _remember(func: Any, parts: bool) -> None:
    if (code := _code_of(func)) is not None:
        key = id(code)
        if parts:
            _diverging[key] = weakref.ref(code, lambda _: _diverging.pop(key, None))
        else:
            _diverging.pop(key, None)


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
        self._converted = starts_converted(batch.func)
        self._runs_to_spare = 0
        self._in_levels = in_levels
        self.results = results or Results()

    def run_chunk(
        self, examples: Examples | None, leaves: list[Any], first: Divergence | None = None
    ) -> None:
        """`examples` is None for all. `first` is a plain run's outcome, if there was one."""
        batch = self._batch
        size = batch.size if examples is None else len(examples)
        outcome: Outputs | Divergence | None = first
        if outcome is None and not self._converted:
            outcome = batch.run(leaves, size, self._seeds)
        if outcome is None or (isinstance(outcome, Divergence) and _shortcuts.rejoins):
            if outcome is not None:
                outcome.level.rewind_generators()
            plain = outcome
            outcome = batch.run(leaves, size, self._seeds, RunOptions(converted=True))
            self._converted = not batch.report.hit_unconvertible
            _remember(batch.func, batch.report.has_diverged and self._converted)
            if not self._converted and plain and isinstance(outcome, Divergence):
                # The groups run as written, so they are those of the first disagreement.
                outcome.keys, outcome.places = plain.keys, plain.places
        if isinstance(outcome, Outputs):
            # No `range(size)`, which would specialize a symbolic size.
            return self.results.add(examples or (), outcome)
        self._runs_to_spare = 1 + size // _EXAMPLES_PER_ABANDONED_RUN
        self._regroup(examples or range(size), leaves, outcome, _LOPSIDED_SPLITS)

    @setting(collectives.in_groups, True)
    def _regroup(
        self, examples: Examples, leaves: list[Any], split: Divergence, patience: int
    ) -> None:
        """Runs the examples of an abandoned run again, in groups that agree."""
        if not split.raised:
            loops.announce(split.event)
        split.level.rewind_generators()
        if split.level.has_read_draws or (self._batch.randomness == "different" and _inside_same()):
            self._replay_draws(examples, leaves)
            split.event.alone = len(examples)
        else:
            split.event.alone = self._run_groups(examples, split, patience)
        if split.raised:
            # Had the error been the function's own, it would have come again by now.
            loops.announce(split.event)
        loops.conclude(split.event)

    def _run_groups(self, examples: Examples, split: Divergence, patience: int) -> int:
        """Returns how many examples ran alone."""
        groups, alone = [], []
        for group in _groups(examples, split):
            left = patience - (4 * len(group) > 3 * len(examples))
            if len(group) < _SMALLEST_GROUP or left < 0:
                alone += group
            else:
                groups.append((group, left))
        for (group, left), leaves in zip(
            groups, slicing.groups(self._batch, [x for x, _ in groups])
        ):
            if self._runs_to_spare < 0:
                alone += group
                continue
            run_group = functools.partial(self._batch.run, leaves, len(group), self._seeds)
            outcome = run_group(RunOptions(self._converted, on_copies=True))
            if self._batch.report.hit_unconvertible and isinstance(outcome, Divergence):
                self._converted = False
                outcome = run_group(RunOptions(on_copies=True))
            if isinstance(outcome, Outputs):
                self.results.add(group, outcome)
            else:
                self._runs_to_spare -= 1
                self._regroup(group, leaves, outcome, left)
        # A read always agrees in a level of one example. Any other cause would split again.
        self._run_alone(sorted(alone), self._in_levels and split.keys is not None)
        return len(alone)

    def _run_alone(self, examples: Examples, in_levels: bool) -> None:
        batch = self._batch
        if batch.randomness == "same":
            # Only a level rewinds the generators.
            return self._run_in_levels(examples, None)
        if in_levels:
            examples = self._try_in_levels(examples)
        if examples:
            each = map(batch.run_alone, slicing.singles(batch, examples, keep_dim=False))
            self.results.add_alone(examples, each)

    def _try_in_levels(self, examples: Examples) -> Examples:
        """Returns those from the first that cannot be batched even by itself."""
        each = slicing.singles(self._batch, examples, keep_dim=True)
        for place, leaves in enumerate(each):
            outcome = self._batch.run(leaves, 1, None, RunOptions(thread.run is not None))
            if isinstance(outcome, Divergence):
                outcome.level.rewind_generators()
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
            options = RunOptions(thread.run is not None, tape=tape)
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
