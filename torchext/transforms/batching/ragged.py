"""Maps over nested tensors. Their examples differ in shape, so each runs by itself."""

from collections.abc import Iterator
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from torchext.core import call_site, errors, trees
from torchext.core.native import C
from torchext.transforms.batching import loops
from torchext.transforms.batching.batch import Batch, Outputs
from torchext.transforms.batching.joining import Results
from torchext.transforms.lazy_inputs import built


def mapped_in(leaves: list[Any], dims: list[Any]) -> list[Tensor]:
    mapped = (x for x, dim in zip(leaves, dims) if dim is not None)
    return [x for x in mapped if issubclass(type(x), Tensor) and x.is_nested]


def run(batch: Batch) -> Any:
    """Every tensor that is stacked becomes a nested one, whether or not its shapes differ."""
    each = list(_examples(batch))
    layout = mapped_in(batch.leaves, batch.dims)[0].layout
    columns = {}
    first, results = each[0], Results()
    for i, (leaf, dim) in enumerate(zip(first.leaves, first.dims)):
        if dim is None or not isinstance(leaf, Tensor):
            continue
        if dim:
            raise errors.ValueError(
                f"vmap: out_dims is {dim} for {trees.paths(first.structure, 'output')[i]}, but a "
                "nested tensor is mapped, so the results are nested. Use 0 or None."
            )
        alike = all(x.structure == first.structure and torch.is_tensor(x.leaves[i]) for x in each)
        if alike:
            columns[i] = [x.leaves[i][0] for x in each]
    # What is left must agree, as between any parts of a batch.
    for example, outputs in enumerate(each):
        outputs.leaves = [None if i in columns else x for i, x in enumerate(outputs.leaves)]
        results.add([example], outputs)
    joined = results.joined()
    for i, column in columns.items():
        joined.leaves[i] = _nested(column, layout, trees.paths(first.structure, "output")[i])
    return joined.placed()


def run_into(results: Results, batch: Batch) -> Iterator[None]:
    """Adds each example's outputs to `results`, as a batch of one, and pauses after each."""
    for example, outputs in enumerate(_examples(batch)):
        results.add([example], outputs)
        yield


def _examples(batch: Batch) -> Iterator[Outputs]:
    if not batch.size:
        raise errors.ValueError("vmap: cannot map an empty nested tensor, which has no shape")
    cause = "a nested tensor is mapped"
    event = loops.Event("split", cause, call_site.find(), "Pad it with to_padded_tensor")
    loops.announce(event)
    event.alone = batch.size
    columns = [
        [leaf] * batch.size if dim is None else _cut(leaf, dim, batch.size)
        for leaf, dim in zip(batch.leaves, batch.dims)
    ]
    seeds = C.Seeds() if batch.randomness == "same" else None
    for leaves in map(list, zip(*columns)):
        yield batch.run_alone(leaves, seeds).as_batch_of_one()
    loops.conclude(event)


def _cut(leaf: Any, dim: int, size: int) -> list[Any]:
    tree = built(leaf)
    if isinstance(tree, Tensor) and tree.is_nested:
        return list(tree.unbind())
    return [trees.map_tensors(methodcaller("select", dim, i), tree) for i in range(size)]


def _nested(parts: list[Tensor], layout: torch.layout, path: str) -> Tensor:
    first = parts[0]
    if any(x.dim() != first.dim() for x in parts):
        raise errors.ValueError(
            f"vmap: {path} does not have as many dimensions in every example, so it cannot be a "
            "nested tensor. Reshape it."
        )
    if any(map(C.level_of, parts)):
        raise RuntimeError(
            f"vmap: {path} would be a nested tensor, which the enclosing transform cannot hold. "
            "Loop over the argument's unbind(), or pad it with to_padded_tensor."
        )
    if not (first.dim() and all(x.shape[1:] == first.shape[1:] for x in parts)):
        layout = torch.strided
    return torch.nested.as_nested_tensor(parts, layout=layout)
