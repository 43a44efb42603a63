"""A weight's gradients for some examples, and their statistics. See Note [Factors]."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from torchext.gradients.factors.norms import is_transformed, may_read, plain_norms, rescaled_norms
from torchext.gradients.factors.precision import is_coarse, product_eps, wide_of
from torchext.gradients.factors.sketch import Sketch
from torchext.rules.support import scratch

# A band of all the examples may take this many times the scratch space: a thin one is slow.
_BAND = 8


class Block:
    """A flattened gradient of `size` elements for each of `count` examples.

    The methods here build a few examples at a time, and serve where factors have no better way.
    """

    def __init__(self, count: int, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.count, self.size, self.dtype, self.device = count, size, dtype, device
        self.wide = wide_of(dtype)

    @property
    def kind(self) -> Hashable:
        """Blocks of one kind can be joined."""
        raise NotImplementedError

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        raise NotImplementedError

    def of(self, examples: slice | Tensor) -> Self:
        raise NotImplementedError

    def rows(self) -> Tensor:
        """The built gradients (B,size), in their own dtype."""
        raise NotImplementedError

    @property
    def band_size(self) -> int:
        """A span costs least if it begins and ends at multiples of this."""
        return 1

    def span(self, start: int, stop: int) -> Tensor:
        """`rows()[:, start:stop]`, without building the rest."""
        raise NotImplementedError

    def spans(self, count: int) -> list[tuple[int, int]]:
        """Cuts a gradient into spans that fit in memory for `count` examples."""
        unit = self.band_size
        step = unit * max(1, _BAND * scratch(self.device) // (unit * max(count, 1)))
        return [(start, min(start + step, self.size)) for start in range(0, self.size, step)]

    def in_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields a slice of the examples at a time, with their rows."""
        for some in self.slices(self.size):
            yield some, self.of(some).rows().to(self.wide)

    def slices(self, each: int) -> list[slice]:
        """Cuts the examples into slices that fit the scratch space, at `each` elements apiece."""
        step = max(1, scratch(self.device) // max(each, 1))
        return [slice(start, start + step) for start in range(0, self.count, step)]

    def norms(self, rescaled: bool) -> Tensor:
        """Unless `rescaled`, a norm is wrong if its square overflows or underflows."""
        measure = rescaled_norms if rescaled else plain_norms
        return concatenated([measure(rows) for _, rows in self.in_chunks()])

    def rescaled_norms_of(self, examples: list[int]) -> Tensor:
        """Builds the same slices as `in_chunks`, since another batch could round differently."""
        parts = []
        for some in self.slices(self.size):
            if own := [i - some.start for i in examples if some.start <= i < some.stop]:
                parts.append(rescaled_norms(self.of(some).rows()[own].to(self.wide)))
        return concatenated(parts)

    def weighted_sum(self, weights: Tensor, kept: Tensor | None) -> Tensor:
        """The examples that are not `kept` have a weight of 0, and may hold an inf or a NaN."""
        total = None
        for some, rows in self.in_chunks():
            rows = rows if kept is None else torch.where(kept[some, None], rows, 0)
            if is_coarse(product_eps(rows), rows):
                # A product would round the rows, which would no longer have the norms measured.
                part = (weights[some, None] * rows).sum(0)
                total = part if total is None else total.add_(part)
            elif total is None:
                total = weights[some] @ rows
            else:
                total.addmv_(rows.T, weights[some])
        assert total is not None
        return total

    def square_sum(self) -> Tensor:
        parts = (
            rows[0].square() if rows.shape[0] == 1 else rows.square().sum(0)
            for _, rows in self.in_chunks()
        )
        return functools.reduce(Tensor.add_, parts)

    def dot(self, vector: Tensor) -> Tensor:
        return concatenated([rows @ vector for _, rows in self.in_chunks()])

    def gram(self, other: "Block") -> Tensor:
        dtype = torch.promote_types(self.wide, other.wide)
        total = None
        coarser = max(self, other, key=lambda block: block.band_size)
        for start, stop in coarser.spans(self.count + other.count):
            ours = self.span(start, stop).to(dtype)
            theirs = ours if other is self else other.span(start, stop).to(ours)
            total = ours @ theirs.T if total is None else torch.addmm(total, ours, theirs.T)
        assert total is not None
        return total

    def project(self, sketch: Sketch) -> Tensor:
        total = torch.zeros(self.count, sketch.size, dtype=self.wide, device=self.device)
        for start, stop in self.spans(self.count):
            total = sketch.add_span(total, self.span(start, stop).to(self.wide), start)
        return total


class Built(Block):
    """Ordinary gradients, which may be traced or differentiated, and so are taken all at once."""

    def __init__(self, values: Tensor) -> None:
        super().__init__(values.shape[0], values.shape[1], values.dtype, values.device)
        self.values = values

    @classmethod
    def of_gradients(cls, grads: Tensor) -> Self:
        real = as_real(grads if grads.layout is torch.strided else grads.to_dense())
        return cls(real if real.dim() == 2 else real[..., None].flatten(1))

    @property
    def kind(self) -> Hashable:
        return Built

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        return cls(torch.cat([block.values for block in blocks]))

    def of(self, examples: slice | Tensor) -> Self:
        return type(self)(self.values[examples])

    def materialized(self) -> Self:
        """A copy that a compiled graph stores, so that the norm and the sum read the same numbers.

        Inductor may compute a tensor anew for each use, and leave out other roundings each time.
        It has to store one that `as_strided` reads.
        """
        values = self.values.to(self.wide, copy=True, memory_format=torch.contiguous_format)
        return type(self)(values.as_strided(values.shape, values.stride()))

    def rows(self) -> Tensor:
        return self.values

    def span(self, start: int, stop: int) -> Tensor:
        return self.values[:, start:stop]

    def spans(self, count: int) -> list[tuple[int, int]]:
        # A symbolic batch size must not decide how many steps there are.
        return super().spans(count if isinstance(count, int) else 1)

    def in_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        if (
            self.dtype != self.wide
            and may_read(self.values)
            and not is_transformed()
            and self.count
        ):
            return super().in_chunks()
        return iter([(slice(None), self.values.to(self.wide))])


def as_real(value: Tensor) -> Tensor:
    """Views each complex number as two real ones."""
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def concatenated(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
