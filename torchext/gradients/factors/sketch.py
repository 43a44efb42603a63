"""The random map of `project`: each element is added to one of `size` bins, with a sign.

An element's bin is the sum of its row's and its column's, and its sign their product. The sketch of
an outer product is then the circular convolution of its factors' sketches (TensorSketch, by Pham
and Pagh), and the map takes no more memory than a row and a column.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchext.gradients.factors.terms import Lookup, Term

_WORD = 0xFFFFFFFF


class _Axis(NamedTuple):
    bins: Tensor
    signs: Tensor


@dataclass(frozen=True)
class Sketch:
    size: int
    rows: _Axis
    columns: _Axis

    @classmethod
    def of(cls, shape: tuple[int, int], size: int, key: str, device: torch.device) -> Self:
        """Hashes `key`, so that no device, generator or version of torch changes the map."""
        digest = hashlib.blake2s(key.encode(), digest_size=8).digest()
        state = torch.arange(sum(shape), device=device)
        for word in (digest[:4], digest[4:]):
            state = _mixed(state ^ int.from_bytes(word, "little"))
        bins, signs = ((state >> 1) % size).split(shape), (1 - 2 * (state & 1)).split(shape)
        return cls(size, *map(_Axis, bins, signs))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows.bins), len(self.columns.bins)

    def add_span(self, total: Tensor, values: Tensor, start: int) -> Tensor:
        """`total`, plus the sketch of the flattened matrices' elements from `start` on."""
        width, count = self.shape[1], values.shape[1]
        first, skipped = divmod(start, width)
        bins, signs = self._of_rows(slice(first, first + (skipped + count + width - 1) // width))
        bins, signs = (x.flatten()[skipped : skipped + count] for x in (bins, signs))
        return total.scatter_add(1, bins.expand_as(values), values * signs.to(values.dtype))

    def of_lookup(self, term: Lookup) -> Tensor:
        bins, signs = self._of_rows(term.left)
        total = term.right.new_zeros(len(term.right), self.size)
        return total.scatter_add_(1, bins.flatten(1), (term.right * signs).flatten(1))

    def of_product(self, term: Term) -> Tensor:
        def spectra(factor: Tensor, axis: _Axis) -> Tensor:
            sketches = factor.new_zeros(*factor.shape[:2], self.size)
            sketches.scatter_add_(2, axis.bins.expand_as(factor), factor * axis.signs)
            return torch.fft.rfft(sketches)

        products = spectra(term.left, self.rows) * spectra(term.right, self.columns)
        return torch.fft.irfft(products.sum(1), self.size)

    def _of_rows(self, rows: slice | Tensor) -> _Axis:
        bins = (self.rows.bins[rows][..., None] + self.columns.bins) % self.size
        return _Axis(bins, self.rows.signs[rows][..., None] * self.columns.signs)


def _mixed(state: Tensor) -> Tensor:
    """Scrambles words of 32 bits. The multipliers are odd, and too small to overflow an int64."""
    for multiplier in (0x6C8E9CF5, 0x5A3D71E7):
        state = ((state ^ (state >> 16)) * multiplier) & _WORD
    return state ^ (state >> 16)
