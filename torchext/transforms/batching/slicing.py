"""Cuts a batch's arguments into parts."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.transforms.batching.batch import Batch
from torchext.transforms.lazy_inputs import map_leaf

# Where a part begins, and how many examples it has; None for one with no batch dimension.
Span = tuple[int, int | None]

_FAN_OUT = 8


def _views(tensor: Tensor, dim: int, spans: Sequence[Span], offset: int = 0) -> list[Tensor]:
    """Takes many views as a tree, since the backward of each fills its parent with zeros.

    `split` and `unbind` would have one backward for all, but autograd forbids writing to those.
    """
    if len(spans) <= _FAN_OUT or not tensor.requires_grad:
        select, narrow = tensor.select, tensor.narrow
        return [narrow(dim, i - offset, n) if n else select(dim, i - offset) for i, n in spans]
    views, step = [], -(-len(spans) // _FAN_OUT)
    for some in (spans[i : i + step] for i in range(0, len(spans), step)):
        start, end = some[0][0], some[-1][0] + (some[-1][1] or 1)
        views += _views(tensor.narrow(dim, start - offset, end - start), dim, some, start)
    return views


def _parts(
    batch: Batch, count: int, cut: Callable[[Tensor, int], list[Tensor]]
) -> Iterator[list[Any]]:
    # A `Lazy` is cut when it is first used.
    done: dict[tuple[int, int], tuple[Tensor, list[Tensor]]] = {}

    def part(i: int, dim: int, tensor: Tensor) -> Tensor:
        if (id(tensor), dim) not in done:
            done[id(tensor), dim] = tensor, cut(tensor, dim)
        return done[id(tensor), dim][1][i]

    pairs = list(zip(batch.leaves, batch.dims))
    if not batch.has_lazy:
        return map(list, zip(*([x] * count if dim is None else cut(x, dim) for x, dim in pairs)))
    return (
        [x if dim is None else map_leaf(x, functools.partial(part, i, dim)) for x, dim in pairs]
        for i in range(count)
    )


def chunks(batch: Batch, ranges: Sequence[range]) -> Iterator[list[Any]]:
    """The leaves for each range of examples, as views."""

    def cut(tensor: Tensor, dim: int) -> list[Tensor]:
        # Makes a trace refuse a larger batch, whose last examples its fixed chunks would leave out.
        tensor.split_with_sizes([ranges[-1].stop], dim)
        return _views(tensor, dim, [(each.start, len(each)) for each in ranges])

    return _parts(batch, len(ranges), cut)


def singles(batch: Batch, examples: Sequence[int], keep_dim: bool) -> Iterator[list[Any]]:
    """The leaves for each of the sorted `examples`, as views."""
    spans = [(example, 1 if keep_dim else None) for example in examples]
    return _parts(batch, len(spans), lambda tensor, dim: _views(tensor, dim, spans))


def groups(batch: Batch, members: Sequence[Sequence[int]]) -> Iterator[list[Any]]:
    """The leaves for each group, as copies."""

    def cut(tensor: Tensor, dim: int) -> list[Tensor]:
        index = torch.tensor([i for group in members for i in group], device=tensor.device)
        ends = list(itertools.accumulate(map(len, members)))
        spans = [(end - len(group), len(group)) for end, group in zip(ends, members)]
        # Copies, so that one group's write does not bump the version of another's.
        return [view.clone() for view in _views(tensor.index_select(dim, index), dim, spans)]

    return _parts(batch, len(members), cut) if members else iter(())
