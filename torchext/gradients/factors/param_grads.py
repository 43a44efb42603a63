"""One parameter's gradients for a whole batch, in blocks. See Note [Factors]."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchext.gradients.factors.blocks import Block, Built, as_real
from torchext.gradients.factors.factored import Factored, check_all
from torchext.gradients.factors.norms import (
    false_indices,
    is_transformed,
    may_read,
    on,
    out_of_range,
)
from torchext.gradients.factors.precision import wide_of
from torchext.gradients.factors.sketch import Sketch

# Joining blocks copies them, which pays only against the overhead of many.
_MOST_BLOCKS_APART = 3


class Piece(NamedTuple):
    # The block's indices in the batch, on its device. None for the whole batch, in order.
    examples: Tensor | None
    block: Block

    def indices(self) -> Tensor:
        if self.examples is None:
            return torch.arange(self.block.count, device=self.block.device)
        return self.examples

    def select(self, vector: Tensor) -> Tensor:
        vector = on(self.block.device, vector)
        return vector if self.examples is None else vector[self.examples]

    def of(self, chosen: Sequence[int]) -> "Piece":
        index = torch.tensor(chosen, device=self.block.device)
        return Piece(index if self.examples is None else self.examples[index], self.block.of(index))


@dataclass(frozen=True, eq=False)
class ParamGrads:
    """One parameter's gradient for each example. It is zero for one that is in no piece."""

    # The parameter's.
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    count: int
    pieces: Sequence[Piece]
    # The gradients are this many times what the pieces hold, which would be rounded if multiplied.
    scale: float | Tensor = 1

    @property
    def wide(self) -> torch.dtype:
        return wide_of(self.dtype)

    def materialized(self) -> "ParamGrads":
        """See `Built.materialized`."""
        pieces = [
            x._replace(block=x.block.materialized()) if isinstance(x.block, Built) else x
            for x in self.pieces
        ]
        return replace(self, pieces=pieces)

    def weighted_sum(self, weights: Tensor, kept: Tensor | None = None) -> Tensor:
        """The result is at least float32."""
        weights = scaled(weights.to(self.wide), self.scale)
        sums = [
            x.block.weighted_sum(x.select(weights), None if kept is None else x.select(kept))
            for x in self.pieces
        ]
        return self._shaped(self._total(sums))

    def square_sum(self) -> Tensor:
        total = self._total([piece.block.square_sum() for piece in self.pieces])
        total = total.view(-1, 2).sum(1) if self.dtype.is_complex else total
        return scaled(total, self.scale**2).view(self.shape).to(self.dtype.to_real())

    def dot(self, other: Tensor) -> Tensor:
        dtype = torch.promote_types(self.dtype, torch.float32)
        vector = as_real(other.to(self.device, dtype)).flatten()
        return scaled(self.scattered([x.block.dot(vector) for x in self.pieces]), self.scale)

    def gram(self, other: "ParamGrads") -> Tensor:
        def against(block: Block) -> Tensor:
            columns = [block.gram(piece.block).T.to(other.device) for piece in other.pieces]
            return other.scattered(columns, block.count).T.to(self.device)

        products = self.scattered([against(piece.block) for piece in self.pieces], other.count)
        return scaled(scaled(products, self.scale), other.scale)

    def project(self, size: int, key: str) -> Tensor:
        rows = math.prod(self.shape[:1])
        sketch = Sketch.of((rows, self._size // max(rows, 1)), size, key, self.device)
        return scaled(
            self.scattered([x.block.project(sketch) for x in self.pieces], size), self.scale
        )

    def dense(self) -> Tensor:
        """The built gradients, in new memory."""
        parts = [piece.block.rows() for piece in self.pieces]
        rows = scaled(self.scattered(parts, self._size, dtype=self.dtype.to_real()), self.scale)
        is_stored = parts and rows is parts[0] and isinstance(self.pieces[0].block, Built)
        return self._shaped(rows.clone() if is_stored else rows, self.count)

    def scattered(
        self, parts: Sequence[Tensor], *shape: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Scatters each piece's rows to their indices in the batch. The other rows are zeros."""
        if len(parts) == 1 and self.pieces[0].examples is None:
            return parts[0]
        dtype = parts[0].dtype if parts else dtype or self.wide
        total = torch.zeros(self.count, *shape, dtype=dtype, device=self.device)
        if not parts:
            return total
        indices = torch.cat([piece.indices() for piece in self.pieces])
        return total.index_copy(0, indices, torch.cat(list(parts)))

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


def scaled(value: Tensor, scale: float | Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        return value * scale.to(value.device, wide_of(value.dtype))
    return value if scale == 1 else value * scale


def consolidated(pieces: Sequence[Piece]) -> list[Piece]:
    """The same gradients, with many pieces of one kind joined into one."""
    if len(pieces) <= _MOST_BLOCKS_APART:
        return list(pieces)
    kinds: dict[Hashable, list[Piece]] = {}
    for piece in pieces:
        kinds.setdefault(piece.block.kind, []).append(piece)
    return [
        Piece(torch.cat([x.indices() for x in same]), same[0].block.joined([x.block for x in same]))
        if len(same) > 1
        else same[0]
        for same in kinds.values()
    ]


def validated(grads: Sequence[ParamGrads]) -> list[ParamGrads]:
    """Checks the factors, and moves the examples that fail to pieces that will be built.

    The host reads once for all the parameters, and once more if any example fails.
    """
    blocks = (piece.block for grad in grads for piece in grad.pieces)
    checks = check_all([x for x in blocks if isinstance(x, Factored)])
    failures = false_indices([passed for _, passed in checks.values()])
    suspects = [block for block, found in zip(checks, failures) if found]
    # Examples with no gradient can be most of a batch, and need no building.
    to_build = dict(zip(suspects, false_indices([checks[x][1] | x.are_zero() for x in suspects])))

    def divided(piece: Piece) -> list[Piece]:
        block = piece.block
        if not isinstance(block, Factored):
            return [piece]
        marked = piece._replace(block=block.checked(checks[block][0]))
        if not (apart := to_build.get(block)):
            return [marked]
        rest = sorted(set(range(block.count)).difference(apart))
        return [marked.of(rest), piece.of(apart)] if rest else [piece]

    return [replace(x, pieces=[y for piece in x.pieces for y in divided(piece)]) for x in grads]


def norms_of(grads: Sequence[ParamGrads]) -> list[Tensor]:
    """The examples' norms for each parameter. One read on the host finds those out of range."""
    blocks = [piece.block for grad in grads for piece in grad.pieces]
    readable = all(may_read(block.values) for block in blocks if isinstance(block, Built))
    readable = readable and not is_transformed()
    norms = [block.norms(rescaled=not readable) for block in blocks]
    doubtful = [i for i, x in enumerate(blocks) if getattr(x, "checked_norms", None) is None]
    outside = out_of_range([norms[i] for i in doubtful]) if readable else ()
    for i, unsafe in zip(doubtful, outside):
        if unsafe:
            some = torch.tensor(unsafe, device=norms[i].device)
            norms[i] = norms[i].index_copy(0, some, blocks[i].rescaled_norms_of(unsafe))
    found = iter(norms)
    return [scaled(x.scattered([next(found) for _ in x.pieces]), x.scale) for x in grads]
