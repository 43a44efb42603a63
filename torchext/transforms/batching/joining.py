"""Puts the results of a batch's parts back in the examples' order."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.core import errors, trees
from torchext.transforms.batching.batch import Outputs

Examples = Sequence[int]


class Results:
    def __init__(self) -> None:
        self._done: list[tuple[Examples, Outputs]] = []

    def add(self, examples: Examples, outputs: Outputs) -> None:
        self._done.append((examples, outputs))

    def add_alone(self, examples: Examples, each: Iterable[Outputs]) -> None:
        """Adds the outputs of examples that ran alone, and so have no batch dimension."""
        each = list(each)
        first = each[0]
        if None not in first.dims and all(x.structure == first.structure for x in each):
            columns = list(zip(*(x.leaves for x in each)))
            if all(type(x) is Tensor and x.shape == ys[0].shape for ys in columns for x in ys):
                stacked = list(map(torch.stack, columns))
                return self.add(examples, Outputs(stacked, first.dims, first.structure))
        for example, outputs in zip(examples, each):
            self.add([example], outputs.as_batch_of_one(copy=len(each) == 1))

    def joined(self) -> Outputs:
        """All the parts as one, in the examples' order. A single part is handed over, not kept."""
        if len(self._done) == 1:
            return self._done.pop()[1]
        (first_examples, first), *rest = self._done
        for examples, outputs in rest:
            if outputs.structure != first.structure:
                raise errors.ValueError(
                    f"vmap: examples {first_examples[0]} and {examples[0]} return differently "
                    f"built results: {', '.join(trees.paths(first.structure, 'output'))} against "
                    f"{', '.join(trees.paths(outputs.structure, 'output'))}."
                )
        order = [example for examples, _ in self._done for example in examples]
        places = None
        if order != sorted(order):
            places = torch.tensor(sorted(range(len(order)), key=order.__getitem__), device="cpu")
        leaves = [self._join_leaf(i, places) for i in range(len(first.leaves))]
        return Outputs(leaves, first.dims, first.structure)

    def _join_leaf(self, position: int, places: Tensor | None) -> Any:
        values = [outputs.leaves[position] for _, outputs in self._done]
        first_examples, first = self._done[0]
        stacked = first.dims[position] is not None and isinstance(values[0], Tensor)

        def show(value: Any) -> str:
            if stacked and isinstance(value, Tensor):
                return f"has shape {list(value.shape[1:])}"
            is_scalar = isinstance(value, int | float | str | None)
            return f"is {value!r}" if is_scalar else f"is one {type(value).__name__}"

        shape = values[0].shape[1:] if stacked else None
        for (examples, _), value in zip(self._done, values):
            if isinstance(value, Tensor) and value.shape[1:] == shape:
                continue
            if stacked or not trees.are_same(value, values[0], _same_leaf):
                fix = "Pad them to one shape." if stacked else "Return a tensor, with an out_dim."
                raise errors.ValueError(
                    f"vmap: {trees.paths(first.structure, 'output')[position]} "
                    f"{show(values[0])} for example {first_examples[0]}, but {show(value)} for "
                    f"example {examples[0]}, so the results cannot be stacked. {fix}"
                )
        if not stacked:
            return values[0]
        whole = torch.cat(values)
        return whole if places is None else whole.index_select(0, places.to(whole.device))


def _same_leaf(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    return a is b or (type(a) is type(b) and ((a == b) is True or (a != a) is (b != b) is True))
