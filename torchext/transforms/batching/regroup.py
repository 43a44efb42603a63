"""Runs a batch in parts, for `chunk_size` or because examples disagree, and joins the results."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext import _errors
from torchext._native import C
from torchext.transforms.batching import loops
from torchext.transforms.batching.batch import Batch, Disagreement, Outputs
from torchext.transforms.value import trees
from torchext.transforms.value.base import overlap

# A vectorized run costs as much as a few plain ones, so a smaller group runs example by example.
_SMALLEST_GROUP = 4
# A `while` loop sheds a few examples at each step, and rerunning the rest every time would be
# quadratic. So a group may stay most of its parent only this often.
_LOPSIDED_SPLITS = 3

Examples = Sequence[int]


def run(batch: Batch, chunk_size: int | None) -> Any:
    seeds = C.Seeds() if batch.randomness == "same" else None
    if chunk_size is None or batch.size <= chunk_size:
        first = batch.run(batch.leaves, batch.size, seeds)
        if type(first) is Outputs:
            return first.placed()
        parts = _Parts(batch, seeds)
        parts.settle(range(batch.size), first, _LOPSIDED_SPLITS)
    else:
        parts = _Parts(batch, seeds)
        for examples in _chunks(batch.size, chunk_size):
            parts.run_chunk(examples)
    return parts.joined().placed()


def run_each_chunk(batch: Batch, chunk_size: int | None) -> Iterator[Any]:
    seeds = C.Seeds() if batch.randomness == "same" else None
    for examples in _chunks(batch.size, chunk_size):
        parts = _Parts(batch, seeds)
        parts.run_chunk(examples)
        yield parts.joined().placed()


def _chunks(size: int, chunk_size: int | None) -> list[range]:
    step = chunk_size or max(size, 1)
    return [range(start, min(start + step, size)) for start in range(0, max(size, 1), step)]


class _Parts:
    def __init__(self, batch: Batch, seeds: C.Seeds | None) -> None:
        self._batch = batch
        self._seeds = seeds
        self._done: list[tuple[Examples, Outputs]] = []

    def run_chunk(self, examples: range) -> None:
        leaves = self._batch.sliced(lambda x, dim: x.narrow(dim, examples.start, len(examples)))
        self.settle(examples, self._batch.run(leaves, len(examples), self._seeds), _LOPSIDED_SPLITS)

    def settle(self, examples: Examples, outcome: Outputs | Disagreement, patience: int) -> None:
        """Keeps a run's outputs, or runs its examples again in groups that agree."""
        if isinstance(outcome, Outputs):
            self._done.append((examples, outcome))
            return
        alone: list[int] = []
        for group in _groups(examples, outcome.keys):
            left = patience - (4 * len(group) > 3 * len(examples))
            if len(group) < _SMALLEST_GROUP or left < 0:
                alone += group
            else:
                self.settle(group, self._run_group(group), left)
        self._run_alone(sorted(alone))
        loops.conclude(outcome.event)

    def _run_group(self, examples: Examples) -> Outputs | Disagreement:
        batch = self._batch
        index = torch.tensor(examples)
        recording, copies = torch.is_grad_enabled(), []

        def gather(tensor: Tensor, dim: int) -> Tensor:
            # Inference tensors would not count their writes.
            with torch.inference_mode(False), torch.set_grad_enabled(recording):
                copy = tensor.index_select(dim, index.to(tensor.device))
            copies.append((tensor, dim, copy, copy._version))
            return copy

        outcome = batch.run(batch.sliced(gather), len(examples), self._seeds)
        if isinstance(outcome, Outputs) and outcome.level and outcome.level.outside_write:
            for tensor, dim, copy, version in copies:
                # A write through `.data` is not counted, and must not be recorded.
                counted = copy._version != version
                if counted or not _same_leaf(
                    copy, tensor.index_select(dim, index.to(tensor.device))
                ):
                    self._refuse_aliases(tensor)
                    with torch.set_grad_enabled(recording and counted):
                        tensor.index_copy_(dim, index.to(tensor.device), copy)
        return outcome

    def _refuse_aliases(self, written: Tensor) -> None:
        inputs = trees.tensors_in((self._batch.leaves, self._batch.kwargs))
        if sum(overlap(x, written) for x in inputs) > 1:
            raise RuntimeError(
                "vmap: after the batch has split, the function writes to an argument that shares "
                "memory with another argument, which would not see the write. Pass a clone()."
            )

    def _run_alone(self, examples: Examples) -> None:
        batch = self._batch
        if not examples:
            return
        if batch.randomness == "same":
            # Only a level rewinds the generators.
            for example in examples:
                leaves = batch.sliced(lambda x, dim, i=example: x.narrow(dim, i, 1))
                outcome = batch.run(leaves, 1, self._seeds)
                if isinstance(outcome, Disagreement):
                    raise RuntimeError(
                        "vmap: this function cannot be batched even one example at a time under "
                        'randomness="same". Draw the numbers outside it and pass them in.'
                    )
                self._done.append(([example], outcome))
            return
        before = _generator_states() if batch.randomness == "error" else None
        for example in examples:
            leaves = batch.sliced(lambda x, dim, i=example: x.select(dim, i))
            self._done.append(([example], batch.run_alone(leaves)))
        if before is not None and before != _generator_states():
            raise RuntimeError(
                'vmap: the function draws random numbers, but randomness="error". Pass '
                'randomness="different" for new numbers in each example, or randomness="same" '
                "for the same in all."
            )

    def joined(self) -> Outputs:
        """Hands the results over, and keeps no reference to them."""
        if len(self._done) == 1:
            return self._done.pop()[1]
        (first_examples, first), *rest = self._done
        for examples, outputs in rest:
            if outputs.structure != first.structure:
                raise _errors.ValueError(
                    f"vmap: examples {first_examples[0]} and {examples[0]} return differently "
                    f"built results: {', '.join(trees.paths(first.structure, 'output'))} against "
                    f"{', '.join(trees.paths(outputs.structure, 'output'))}."
                )
        order = [example for examples, _ in self._done for example in examples]
        places = None
        if order != sorted(order):
            places = torch.tensor(sorted(range(len(order)), key=order.__getitem__))
        leaves = [self._join_leaf(i, places) for i in range(len(first.leaves))]
        return Outputs(leaves, first.dims, first.structure)

    def _join_leaf(self, position: int, places: Tensor | None) -> Any:
        values = [outputs.leaves[position] for _, outputs in self._done]
        first_examples, first = self._done[0]
        stacked = first.dims[position] is not None and isinstance(values[0], Tensor)

        def show(value: Any) -> str:
            if stacked and isinstance(value, Tensor):
                return f"has shape {list(value.shape[1:])}"
            return (
                f"is {value!r}"
                if isinstance(value, int | float | str | None)
                else f"is one {type(value).__name__}"
            )

        shape = values[0].shape[1:] if stacked else None
        for (examples, _), value in zip(self._done, values):
            if isinstance(value, Tensor) and value.shape[1:] == shape:
                continue
            if stacked or not _same(value, values[0]):
                fix = "Pad them to one shape." if stacked else "Return a tensor, with an out_dim."
                raise _errors.ValueError(
                    f"vmap: {trees.paths(first.structure, 'output')[position]} "
                    f"{show(values[0])} for example {first_examples[0]}, but {show(value)} for "
                    f"example {examples[0]}, so the results cannot be stacked. {fix}"
                )
        if not stacked:
            return values[0]
        whole = torch.cat(values)
        return whole if places is None else whole.index_select(0, places.to(whole.device))


def _groups(examples: Examples, keys: Tensor | None) -> list[list[int]]:
    if keys is None:
        return [[example] for example in examples]
    groups: dict[Any, list[int]] = {}
    for example, row in zip(examples, keys.reshape(len(examples), -1).tolist()):
        groups.setdefault(tuple(row), []).append(example)
    return list(groups.values())


def _same(one: Any, other: Any) -> bool:
    (ours, structure), (theirs, their_structure) = trees.flatten(one), trees.flatten(other)
    return structure == their_structure and all(map(_same_leaf, ours, theirs))


def _same_leaf(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    return a is b or (type(a) is type(b) and ((a == b) is True or (a != a) is (b != b) is True))


def _generator_states() -> list[bytes]:
    def read() -> list[bytes]:
        states = [torch.get_rng_state()]
        if torch.cuda.is_initialized():
            states += torch.cuda.get_rng_state_all()
        return [bytes(state.tolist()) for state in states]

    return C.run_in_frame(None, read, ())
