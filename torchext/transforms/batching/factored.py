"""A shared weight's per-example gradients, as the products of thin factors that they are.

For a linear map such a gradient is `left.T @ right`, a sum over the few rows that one example
has. Its norm and any weighted sum over the batch follow from the factors, at the cost of a plain
gradient. Where that would give another value than building does, a few examples are built at a
time.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchext.transforms.batching.norms import row_norms
from torchext.transforms.batching.snapshots import snapshot

# Elements of scratch space that an operation may take at a time.
_SCRATCH = 1 << 19
# A squared norm is trusted if it is this many rounding errors away from zero.
_MARGIN = 1e4


class Term(NamedTuple):
    """`left.mT @ right` for each example. A factor is B,K,N; or B,K of ids, for one-hot rows."""

    left: Tensor
    right: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.right.dtype if _is_ids(self.left) else self.left.dtype


@dataclass(frozen=True, eq=False)
class Factored:
    """A batch of `rows` by `columns` matrices, each a sum of terms. It is immutable.

    Each term is rounded to its own dtype, and the terms are added in order, in `dtype`. Call the
    methods with autocast off.
    """

    terms: tuple[Term, ...]
    rows: int
    columns: int
    dtype: torch.dtype

    @classmethod
    def product(cls, left: Tensor, right: Tensor, rows: int, columns: int) -> Self:
        """Of the factors as they are now, whoever writes to them later."""
        term = Term(snapshot(left), snapshot(right))
        return cls((term,), rows, columns, term.dtype)

    def __len__(self) -> int:
        return len(self.terms[0].left)

    @property
    def device(self) -> torch.device:
        return self.terms[0].left.device

    def transposed(self) -> "Factored":
        terms = tuple(Term(right, left) for left, right in self.terms)
        return Factored(terms, self.columns, self.rows, self.dtype)

    def plus(self, other: "Factored") -> "Factored | None":
        """None if the sum is not a list of terms."""
        if (self.rows, self.columns, self.dtype) != (other.rows, other.columns, other.dtype):
            return None
        if len(other.terms) == 1 or not _is_low(self.dtype):
            return replace(self, terms=self.terms + other.terms)
        # In low precision, (a + b) + (c + d) is not ((a + b) + c) + d.
        return other.plus(self) if len(self.terms) == 1 else None

    def to(self, dtype: torch.dtype) -> "Factored | None":
        """None if a list of terms would leave out a rounding."""
        if dtype == self.dtype:
            return self
        widens = dtype in (torch.float32, torch.float64) and dtype.itemsize > self.dtype.itemsize
        return replace(self, dtype=dtype) if widens and len(self.terms) == 1 else None

    def build(self) -> Tensor:
        """B,rows,columns, contiguous and in new memory."""
        if self._is_rounded:
            products = (self._rounded_product(term).to(self.dtype) for term in self.terms)
            return functools.reduce(Tensor.add_, products).contiguous()
        return _sum_of_products(_merged(self.terms), self.rows, self.columns).contiguous()

    def norms(self) -> Tensor:
        """The Frobenius norm of each matrix, in at least float32."""
        return self._survey[0].clone()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Over the batch, in at least float32."""
        weights = weights.to(self.device, self._wide)
        sound = self._survey[1]
        if sound.all():
            return self._sum_from_factors(weights)
        total = weights.new_zeros(self.rows * self.columns)
        for examples, matrices in self._built_in_turn(~sound):
            total.addmv_(matrices.mT, weights[examples])
        total = total.view(self.rows, self.columns)
        return total + self._of(sound)._sum_from_factors(weights[sound]) if sound.any() else total

    @property
    def _wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def _is_rounded(self) -> bool:
        """Whether each element is rounded more coarsely than sums over the factors would be."""
        return any(term.dtype != self._wide for term in self.terms)

    def _of(self, examples: slice | Tensor) -> "Factored":
        return replace(self, terms=tuple(Term(a[examples], b[examples]) for a, b in self.terms))

    def _rounded_product(self, term: Term) -> Tensor:
        if _is_ids(term.right):
            return self.transposed()._rounded_product(Term(term.right, term.left)).mT
        if not _is_ids(term.left):
            return term.left.mT @ term.right
        # One long table, by the kernel that a single example meets: `scatter_add` rounds otherwise.
        count = len(self) * self.rows
        ids = term.left + torch.arange(0, count, self.rows, device=self.device)[:, None]
        table: Tensor = torch.ops.aten.embedding_dense_backward(term.right, ids, count, -1, False)
        return table.view(len(self), self.rows, self.columns)

    def _built_in_turn(self, chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The positions of a few chosen examples at a time, and their flattened matrices."""
        positions = chosen.nonzero()[:, 0]
        step = max(1, _SCRATCH // (self.rows * self.columns))
        for start in range(0, len(positions), step):
            examples = positions[start : start + step]
            yield examples, self._of(examples).build().flatten(1).to(self._wide)

    def _sum_from_factors(self, weights: Tensor) -> Tensor:
        """The batch is just more rows of one product."""
        terms = []
        for term in self.terms:
            factors = list(term)
            side = min((0, 1), key=lambda i: (_is_ids(factors[i]), factors[i].shape[-1]))
            factors[side] = factors[side] * weights[:, None, None]
            terms.append(Term(*(x.flatten(0, 1)[None] for x in factors)))
        return _sum_of_products(terms, self.rows, self.columns)[0].contiguous()

    @functools.cached_property
    def _survey(self) -> tuple[Tensor, Tensor]:
        """Each example's norm, and whether its factors are sound: fit to stand for its matrix.

        They are not if their rows overflow, underflow, or cancel so nearly that rounding decides.
        """
        if self._is_rounded:
            norms = torch.empty(len(self), dtype=self._wide, device=self.device)
            sound = torch.zeros_like(norms, dtype=torch.bool)
        else:
            squares, doubt = self._squares_and_doubt()
            norms, sound = squares.sqrt(), (squares >= doubt) & (squares < torch.inf)
            if sound.all():
                return norms, sound
            # Examples with no gradient can be most of a batch, and need no building.
            sound |= self._are_zero() & (squares == 0)
        for examples, matrices in self._built_in_turn(~sound):
            norms[examples] = row_norms(matrices)
        return norms, sound

    def _are_zero(self) -> Tensor:
        def blank(factor: Tensor) -> Tensor:
            return ~factor.flatten(1).any(1) & (not _is_ids(factor))

        return torch.stack([blank(left) | blank(right) for left, right in self.terms]).all(0)

    def _squares_and_doubt(self) -> tuple[Tensor, Tensor]:
        """Squared norms by the cheaper way, and the least that each must be to be trusted."""
        length = sum(term.left.shape[1] for term in self.terms)
        width = sum(
            max(0 if _is_ids(factor) else factor.shape[2] for factor in side)
            for side in zip(*self.terms)
        )
        size = self.rows * self.columns
        by_overlaps = length * max(width, length) <= size
        step = max(1, _SCRATCH // (length * length if by_overlaps else size))
        parts = []
        for start in range(0, len(self), step):
            terms = _merged(self._of(slice(start, start + step)).terms)
            parts.append(
                _by_overlaps(terms) if by_overlaps else _by_building(terms, self.rows, self.columns)
            )
        squares, gross, largest = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts))
        # What underflows in one factor is multiplied by the other.
        info = torch.finfo(self.dtype)
        return squares, gross * (_MARGIN * info.eps) + (largest + 1) * (info.tiny / info.eps)


def _is_ids(factor: Tensor) -> bool:
    return factor.dim() == 2


def _is_low(dtype: torch.dtype) -> bool:
    return dtype.itemsize < 4


def _merged(terms: tuple[Term, ...]) -> list[Term]:
    """Terms of one kind are one term with more rows."""
    kinds: dict[tuple[bool, bool], list[Term]] = {}
    for term in terms:
        kinds.setdefault((_is_ids(term.left), _is_ids(term.right)), []).append(term)
    return [
        same[0] if len(same) == 1 else Term(*(torch.cat(side, 1) for side in zip(*same)))
        for same in kinds.values()
    ]


def _sum_of_products(terms: list[Term], rows: int, columns: int) -> Tensor:
    total = None
    for left, right in (term for term in terms if not any(map(_is_ids, term))):
        product = left.mT * right if left.shape[1] == 1 else left.mT @ right
        total = product if total is None else total.add_(product)
    for left, right in (term for term in terms if any(map(_is_ids, term))):
        ids, values = (left, right) if _is_ids(left) else (right, left)
        total = values.new_zeros(len(values), rows, columns) if total is None else total
        target = total if _is_ids(left) else total.mT
        target.scatter_add_(1, ids[..., None].expand_as(values), values)
    assert total is not None
    return total


def _overlaps(one: Tensor, other: Tensor) -> Tensor:
    """The inner product of each row of one factor with each row of another."""
    if _is_ids(one):
        return one[:, :, None] == other[:, None, :] if _is_ids(other) else _overlaps(other, one).mT
    if _is_ids(other):
        return one.gather(2, other[:, None, :].expand(-1, one.shape[1], -1))
    return one @ other.mT


# Both ways return, for each example: its squared norm, the gross size of what was summed to get
# that, and a bound on the squared norm of any row of a factor.


def _by_overlaps(terms: list[Term]) -> tuple[Tensor, Tensor, Tensor]:
    products, diagonals = [], []
    for one in terms:
        for other in terms:
            left, right = _overlaps(one.left, other.left), _overlaps(one.right, other.right)
            products.append((left * right).flatten(1))
            if one is other:
                diagonals.append(left.diagonal(0, 1, 2) + right.diagonal(0, 1, 2))
    flat = _side_by_side(products)
    return flat.sum(1), flat.abs().sum(1), _side_by_side(diagonals).sum(1)


def _by_building(terms: list[Term], rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    def squares(factor: Tensor) -> Tensor | int:
        return 1 if _is_ids(factor) else torch.linalg.vector_norm(factor, dim=2).square()

    norms = torch.linalg.vector_norm(_sum_of_products(terms, rows, columns), dim=(1, 2))
    lengths = [(squares(left), squares(right)) for left, right in terms]
    gross = _side_by_side([torch.mul(left, right) for left, right in lengths])
    largest = _side_by_side([torch.add(left, right) for left, right in lengths])
    return norms.square(), gross.sum(1), largest.sum(1)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
