"""One parameter's gradients for a whole batch, in blocks. See Note [Factors]."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchext.gradients.factors.blocks import Block, Built, as_real
from torchext.gradients.factors.factored import Factored
from torchext.gradients.factors.norms import are_safe, falses, is_watched, may_read
from torchext.gradients.factors.sketch import Sketch

# Joining blocks copies them, which pays only against the overhead of many.
_MOST_BLOCKS_APART = 3


class Piece(NamedTuple):
    # Their places in the batch, on the block's device. None for the whole batch, in order.
    examples: Tensor | None
    block: Block

    def share_of(self, vector: Tensor) -> Tensor:
        vector = vector.to(self.block.device)
        return vector if self.examples is None else vector[self.examples]

    def of(self, chosen: Sequence[int]) -> "Piece":
        index = torch.tensor(chosen, device=self.block.device)
        return Piece(index if self.examples is None else self.examples[index], self.block.of(index))


@dataclass(frozen=True, eq=False)
class ParamGrads:
    """An example that is in no piece has a gradient of zeros."""

    # The parameter's.
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    count: int
    pieces: Sequence[Piece]

    @property
    def wide(self) -> torch.dtype:
        """Of the statistics."""
        return torch.promote_types(self.dtype.to_real(), torch.float32)

    def pinned(self) -> "ParamGrads":
        """See `Built.pinned`."""
        pieces = [
            x._replace(block=x.block.pinned()) if isinstance(x.block, Built) else x
            for x in self.pieces
        ]
        return replace(self, pieces=pieces)

    def weighted_sum(self, weights: Tensor, kept: Tensor | None = None) -> Tensor:
        """In at least float32."""
        weights = weights.to(self.wide)
        sums = [
            x.block.weighted_sum(x.share_of(weights), None if kept is None else x.share_of(kept))
            for x in self.pieces
        ]
        return self._shaped(self._total(sums))

    def square_sum(self) -> Tensor:
        total = self._total([piece.block.square_sum() for piece in self.pieces])
        total = total.view(-1, 2).sum(1) if self.dtype.is_complex else total
        return total.view(self.shape).to(self.dtype.to_real())

    def dot(self, other: Tensor) -> Tensor:
        dtype = torch.promote_types(self.dtype, torch.float32)
        vector = as_real(other.to(self.device, dtype)).flatten()
        return self.spread([piece.block.dot(vector) for piece in self.pieces])

    def gram(self, other: "ParamGrads") -> Tensor:
        def against(block: Block) -> Tensor:
            columns = [block.gram(piece.block).T.to(other.device) for piece in other.pieces]
            return other.spread(columns, block.count).T.to(self.device)

        return self.spread([against(piece.block) for piece in self.pieces], other.count)

    def project(self, size: int, key: str) -> Tensor:
        rows = math.prod(self.shape[:1])
        sketch = Sketch.of((rows, self._size // max(rows, 1)), size, key, self.device)
        return self.spread([piece.block.project(sketch) for piece in self.pieces], size)

    def dense(self) -> Tensor:
        """In new memory."""
        parts = [piece.block.rows() for piece in self.pieces]
        rows = self.spread(parts, self._size, dtype=self.dtype.to_real())
        whole = parts and rows is parts[0]
        is_ours = whole and not isinstance(self.pieces[0].block, Factored)
        return self._shaped(rows.clone() if is_ours else rows, self.count)

    def spread(
        self, parts: Sequence[Tensor], *shape: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """From a row for each example of each piece, a row for each example of the batch."""
        if len(parts) == 1 and self.pieces[0].examples is None:
            return parts[0]
        dtype = parts[0].dtype if parts else dtype or self.wide
        total = torch.zeros(self.count, *shape, dtype=dtype, device=self.device)
        if not parts:
            return total
        places = torch.cat([_places(piece) for piece in self.pieces])
        return total.index_copy(0, places, torch.cat(list(parts)))

    @property
    def _size(self) -> int:
        return math.prod(self.shape) * (1 + self.dtype.is_complex)

    def _total(self, parts: Sequence[Tensor]) -> Tensor:
        if not parts:
            return torch.zeros(self._size, dtype=self.wide, device=self.device)
        return functools.reduce(torch.add, parts)

    def _shaped(self, flat: Tensor, *batch: int) -> Tensor:
        if self.dtype.is_complex:
            return torch.view_as_complex(flat.reshape(*batch, *self.shape, 2).contiguous())
        return flat.reshape((*batch, *self.shape))


def _places(piece: Piece) -> Tensor:
    if piece.examples is None:
        return torch.arange(piece.block.count, device=piece.block.device)
    return piece.examples


def gathered(pieces: Sequence[Piece]) -> list[Piece]:
    """The same gradients, with many pieces of one kind joined into one."""
    if len(pieces) <= _MOST_BLOCKS_APART:
        return list(pieces)
    kinds: dict[Hashable, list[Piece]] = {}
    for piece in pieces:
        kinds.setdefault(piece.block.kind, []).append(piece)
    return [
        Piece(torch.cat(list(map(_places, same))), same[0].block.joined([x.block for x in same]))
        if len(same) > 1
        else same[0]
        for same in kinds.values()
    ]


def validated(grads: Sequence[ParamGrads]) -> list[ParamGrads]:
    """With the sound factors marked so, and the other examples in pieces of their own.

    The host reads once for all the parameters, and once more if any example is in doubt.
    """
    blocks = [
        piece.block
        for grad in grads
        for piece in grad.pieces
        if isinstance(piece.block, Factored) and not piece.block.is_rounded
    ]
    surveys = [block.survey() for block in blocks]
    norms = {block: each for block, (each, _) in zip(blocks, surveys)}
    flags = {block: sound for block, (_, sound) in zip(blocks, surveys)}
    doubted = [block for block, found in zip(blocks, falses(list(flags.values()))) if found]
    # Examples with no gradient can be most of a batch, and need no building.
    unsound = dict(zip(doubted, falses([flags[block] | block.are_blank() for block in doubted])))

    def divided(piece: Piece) -> list[Piece]:
        block = piece.block
        if not isinstance(block, Factored) or block not in norms:
            return [piece]
        marked = piece._replace(block=Factored(block.terms, block.dtype, norms[block]))
        if not (apart := unsound.get(block)):
            return [marked]
        rest = sorted(set(range(block.count)).difference(apart))
        return [marked.of(rest), piece.of(apart)] if rest else [piece]

    return [replace(x, pieces=[y for piece in x.pieces for y in divided(piece)]) for x in grads]


def norms_of(grads: Sequence[ParamGrads]) -> list[Tensor]:
    """Each parameter's. Plain norms are checked with one read on the host, for all of them."""
    blocks = [piece.block for grad in grads for piece in grad.pieces]
    readable = all(may_read(block.values) for block in blocks if isinstance(block, Built))
    readable = readable and not is_watched()
    norms = [block.norms(rescaled=not readable) for block in blocks]
    for i, unsafe in enumerate(falses(list(map(are_safe, norms))) if readable else ()):
        if unsafe and getattr(blocks[i], "sound_norms", None) is None:
            some = torch.tensor(unsafe, device=norms[i].device)
            norms[i] = norms[i].index_copy(0, some, blocks[i].rescaled_norms_of(unsafe))
    found = iter(norms)
    return [grad.spread([next(found) for _ in grad.pieces]) for grad in grads]
