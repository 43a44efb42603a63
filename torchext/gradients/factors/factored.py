"""Gradients that are kept as a sum of terms. See Note [Factors].

Each statistic comes from the factors or from building a few examples at a time, whichever costs
less.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Self

import torch
from torch import Tensor

from torchext.gradients.factors.blocks import Block, concatenated
from torchext.gradients.factors.norms import are_in_range, inner_products, plain_norms
from torchext.gradients.factors.sketch import Sketch
from torchext.gradients.factors.snapshots import snapshot
from torchext.gradients.factors.terms import Convolution, Lookup, Product, Routed, Term
from torchext.rules.support import scratch

# A squared norm is trusted if it is this many rounding errors away from zero. In float32, the terms
# that it sums may then cancel to a sixteenth. The bound on a clipped example depends on this.
_MARGIN = 2.0**19
# Short of the largest float16, by what a sum of many terms may gain in rounding.
_HALF_LIMIT = 2.0**15
# What an element costs, in the multiplications of a matrix product.
_SCATTER_COST, _FOURIER_COST = 50, 300

# In a sum: take the next term, add the last two values, or cast the last to a dtype.
Step = str | torch.dtype
_TERM, _ADD = "term", "add"


class Factored(Block):
    """A sum of terms. `build` rounds it as a loop does, and the statistics do not round it."""

    def __init__(
        self,
        terms: tuple[Term, ...],
        dtype: torch.dtype,
        steps: tuple[Step, ...] = (_TERM,),
        checked_norms: Tensor | None = None,
    ) -> None:
        """`steps` is how a loop would add and cast the terms, in postfix notation."""
        self.steps = steps
        self.terms, self.shape = terms, terms[0].shape
        # Each example's norm, once `check` has passed. Until then, every statistic builds.
        self.checked_norms = checked_norms
        super().__init__(len(terms[0].left), math.prod(self.shape), dtype, terms[0].left.device)

    @classmethod
    def product(cls, term: Term) -> Self:
        """Takes a snapshot of the factors, which may be written to later."""
        return cls((term.map(snapshot),), term.right.dtype)

    @property
    def is_rounded(self) -> bool:
        """Whether a loop rounds each element more coarsely than the statistics do."""
        return any(term.right.dtype != self.wide for term in self.terms)

    @property
    def factor_size(self) -> int:
        """How many elements the factors of one example have."""
        return sum(math.prod(x.shape[1:]) for term in self.terms for x in term.tensors)

    # ---- As a value in a backward pass

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Applies `change`, which selects or moves examples, to each factor."""
        norms = None if self.checked_norms is None else change(self.checked_norms)
        return type(self)(
            tuple(term.map(change) for term in self.terms), self.dtype, self.steps, norms
        )

    def transposed(self) -> "Factored | None":
        terms = tuple(filter(None, (term.transposed() for term in self.terms)))
        return Factored(terms, self.dtype, self.steps) if len(terms) == len(self.terms) else None

    def plus(self, other: "Factored") -> "Factored | None":
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return None
        # The longer first, so that few values wait to be added.
        a, b = (self, other) if len(self.terms) >= len(other.terms) else (other, self)
        return Factored(a.terms + b.terms, self.dtype, (*a.steps, *b.steps, _ADD))

    def to(self, dtype: torch.dtype) -> "Factored | None":
        """The cast, or None if it would round."""
        if dtype == self.dtype:
            return self
        widens = dtype in (torch.float32, torch.float64) and dtype.itemsize > self.dtype.itemsize
        return Factored(self.terms, dtype, (*self.steps, dtype)) if widens else None

    def build(self) -> Tensor:
        """The gradients (B,rows,columns), contiguous and in new memory."""
        if not self.is_rounded:
            return _sum(_by_kind(self.terms))
        terms, values = iter(self.terms), []
        for step in self.steps:
            if step == _TERM:
                values.append(next(terms).build())
            else:
                last = values.pop()
                values.append(values.pop().add_(last) if step == _ADD else last.to(step))
        return values[0].contiguous()

    # ---- As a block

    @property
    def kind(self) -> Hashable:
        return self.dtype, self.steps, *((term.kind, term.length) for term in self.terms)

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Self:
        columns = zip(*(block.terms for block in blocks))
        return cls(tuple(_cat(column, 0) for column in columns), blocks[0].dtype, blocks[0].steps)

    def of(self, examples: slice | Tensor) -> Self:
        if isinstance(examples, slice) and examples.indices(self.count) == (0, self.count, 1):
            return self
        return self.map(lambda factor: factor[examples])

    def rows(self) -> Tensor:
        return self.build().flatten(1)

    @property
    def band_size(self) -> int:
        return self.shape[1] * math.lcm(*(term.band_rows for term in self.terms))

    def span(self, start: int, stop: int) -> Tensor:
        unit, columns = self.band_size, self.shape[1]
        first, last = start // unit * unit, -(-stop // unit) * unit
        terms = tuple(term.band(first // columns, last // columns) for term in self.terms)
        return Factored(terms, self.dtype, self.steps).rows()[:, start - first : stop - first]

    def norms(self, rescaled: bool) -> Tensor:
        return super().norms(rescaled) if self.checked_norms is None else self.checked_norms

    def weighted_sum(self, weights: Tensor, kept: Tensor | None) -> Tensor:
        if self.checked_norms is None:
            return super().weighted_sum(weights, kept)
        # A gradient of zero may have one large factor, which could overflow when it is weighted.
        weights = weights * self.checked_norms.sign()
        terms = [x for term in self._widened(may_stay_low=True) for x in term.pooled(weights)]
        # An example with a single row is rounded once, however long the sum that it joins.
        if self._length == 1:
            parts = (x.build_wide() for term in terms for x in term.unrounded())
            return functools.reduce(Tensor.add_, parts).flatten()
        return _accurate_sum(terms).flatten()

    def square_sum(self) -> Tensor:
        term, *others = _by_kind(self.terms)
        if (
            self.checked_norms is None
            or others
            or not (isinstance(term, Lookup) or term.length == 1)
        ):
            return super().square_sum()
        # Where no two outer products meet in an element, its square is a product of squares.
        term = term.widened(self.wide)
        term = term.coalesced() if isinstance(term, Lookup) else term.unfolded()
        squares = term.map_floats(Tensor.square).map(lambda x: x.transpose(0, 1))
        return squares.as_one_example().build().flatten()

    def dot(self, vector: Tensor) -> Tensor:
        if self.checked_norms is None:
            return super().dot(vector)
        matrix = vector.view(self.shape)
        return functools.reduce(torch.add, (term.dot(matrix) for term in self._widened()))

    def gram(self, other: Block) -> Tensor:
        if not (isinstance(other, Factored) and self._has_cheaper_overlaps_with(other)):
            return super().gram(other)
        longest = max(self._length, other._length)
        step = max(1, 2 * math.isqrt(scratch(self.device)) // longest)

        def tile(block: Factored, start: int) -> tuple[int, list[Term]]:
            some = block.of(slice(start, start + step))
            return some.count, [
                term.unfolded().as_one_example() for term in some._widened(may_stay_low=True)
            ]

        def between(rows: int, ours: list[Term], columns: int, theirs: list[Term]) -> Tensor:
            pairs = (_overlaps(a, b) for a in ours for b in theirs)
            products = (right.mul_(left).view(rows, -1, right.shape[2]) for left, right in pairs)
            each = (x.unflatten(2, (columns, -1)) for x in products)
            sums = (x.sum((1, 3)) if x.numel() > rows * columns else x[:, 0, :, 0] for x in each)
            return functools.reduce(Tensor.add_, sums)

        if max(self.count, other.count) <= step:
            return between(*tile(self, 0), *tile(other, 0))
        total = torch.empty(self.count, other.count, dtype=self.wide, device=self.device)
        for i in range(0, self.count, step):
            ours = tile(self, i)
            for j in range(i if other is self else 0, other.count, step):
                total[i : i + step, j : j + step] = part = between(*ours, *tile(other, j))
                if other is self and i != j:
                    total[j : j + step, i : i + step] = part.T
        return total

    def project(self, sketch: Sketch) -> Tensor:
        if self.checked_norms is None or self.shape != sketch.shape:
            return super().project(sketch)
        term, *others = _by_kind(self.terms)
        if others:
            blocks = (
                Factored((x,), self.dtype).checked(self.checked_norms) for x in (term, *others)
            )
            return functools.reduce(torch.add, (block.project(sketch) for block in blocks))
        if isinstance(term, Lookup):
            slices = self.slices(term.length * term.width)
            return concatenated([sketch.of_lookup(self.of(s)._widened()[0]) for s in slices])  # type: ignore[arg-type]
        by_fourier = term.length * sketch.size * _FOURIER_COST
        if isinstance(term, Routed) or by_fourier > self.size * (term.length + _SCATTER_COST):
            return super().project(sketch)
        slices = self.slices(term.length * max(sketch.size, term.width))
        return concatenated(
            [sketch.of_product(self.of(s)._widened()[0].unfolded()) for s in slices]
        )

    # ---- Conditioning

    def check(self) -> tuple[Tensor, Tensor]:
        """Each example's norm, and whether its factors are well-conditioned enough to use.

        They are not if their rows overflow, underflow, or cancel so nearly that rounding decides.
        """
        length, width = self._length, self._width
        by_overlaps = length * max(width, length) <= self.size and _have_overlaps(self.terms)
        each = length * length if by_overlaps else self.size
        if self.is_rounded or any(isinstance(term, Convolution) for term in self.terms):
            each = max(each, length * width // 4)
        measure = _by_overlaps if by_overlaps else _by_building

        def measured(some: slice) -> tuple[Tensor, ...]:
            terms = [x.unfolded() for x in self.of(some)._widened(may_stay_low=by_overlaps)]
            peaks = [torch.stack([x.peaks() for x in terms]).sum(0)] if may_overflow else []
            return *measure(terms), *peaks

        may_overflow = any(term.right.dtype == torch.float16 for term in self.terms)
        squares, gross, largest, *peaks = map(concatenated, zip(*map(measured, self.slices(each))))
        # What underflows in one factor is multiplied by the other.
        info = torch.finfo(self.wide)
        least = torch.add(gross * (_MARGIN * info.eps), largest + 1, alpha=info.tiny / info.eps)
        passed = (squares >= least) & (squares < torch.inf)
        # A `GradScaler` must see an inf wherever float16 would have one.
        return squares.sqrt(), passed & (peaks[0] < _HALF_LIMIT) if peaks else passed

    def checked(self, norms: Tensor) -> "Factored":
        return Factored(self.terms, self.dtype, self.steps, norms)

    def are_zero(self) -> Tensor:
        """Whether each example has a factor of zeros in every term, beside one that is in range."""

        def is_zero(term: Term) -> Tensor:
            factors = [x.flatten(1) for x in (term.left, term.right) if x.is_floating_point()]
            largest = torch.stack([torch.linalg.vector_norm(x, torch.inf, 1) for x in factors])
            limit = torch.finfo(self.wide).max ** 0.25
            return (largest.amin(0) == 0) & (largest.amax(0).to(self.wide) < limit)

        return functools.reduce(torch.logical_and, map(is_zero, self.terms))

    def _widened(self, may_stay_low: bool = False) -> Sequence[Term]:
        return _by_kind([term.widened(self.wide, may_stay_low) for term in self.terms])

    @property
    def _length(self) -> int:
        return sum(term.length for term in self.terms)

    @property
    def _width(self) -> int:
        return max(term.width for term in self.terms)

    def _has_cheaper_overlaps_with(self, other: "Factored") -> bool:
        ours, theirs = self.count * self._length, other.count * other._length
        by_building = self.size * (ours + theirs + self.count * other.count)
        return (
            self.checked_norms is not None
            and other.checked_norms is not None
            and (self.shape, self.wide, self.device) == (other.shape, other.wide, other.device)
            and _have_overlaps(self.terms + other.terms)
            and ours * theirs * self._width <= by_building
        )


def check_all(blocks: Sequence[Factored]) -> dict[Factored, tuple[Tensor, Tensor]]:
    """Each one's `check`. Those with one outer product need only the norms of its two factors."""
    checks, simple = {}, defaultdict(list)
    for block in blocks:
        first, *others = block.terms
        if (
            others
            or type(first) is not Product
            or first.length > 1
            or first.right.dtype == torch.float16
        ):
            checks[block] = block.check()
        else:
            simple[block.count, block.wide, block.device].append(block)
    for alike in simple.values():
        terms = [block.terms[0].widened(block.wide) for block in alike]
        both = torch.stack([plain_norms(x) for term in terms for x in (term.left, term.right)])
        both = both.view(len(alike), 2, -1)
        checks.update(zip(alike, zip(both.prod(1).unbind(), are_in_range(both).all(1).unbind())))
    return checks


def _by_kind(terms: Sequence[Term]) -> Sequence[Term]:
    """The same sum, with one term of each kind. Lookups come last, as they add cheaply."""
    if len(terms) == 1:
        return terms
    kinds: dict[Hashable, list[Term]] = {}
    for term in sorted(terms, key=lambda term: isinstance(term, Lookup)):
        kinds.setdefault(term.kind, []).append(term)
    return [_cat(same, 1) for same in kinds.values()]


def _cat(terms: Sequence[Term], dim: int) -> Term:
    """Terms of one kind as one: with more examples along 0, or with more rows along 1."""
    columns = zip(*(term.tensors for term in terms))
    return terms[0] if len(terms) == 1 else terms[0].map(lambda _: torch.cat(next(columns), dim))


def _sum(terms: Sequence[Term]) -> Tensor:
    total = terms[0].build().contiguous()
    for term in terms[1:]:
        total = term.add_to(total)
    return total


def _accurate_sum(terms: Sequence[Term]) -> Tensor:
    parts = (x.build_accurately() for term in terms for x in term.unrounded())
    return functools.reduce(Tensor.add_, parts)


def _have_overlaps(terms: Sequence[Term]) -> bool:
    """Whether `_overlaps` takes any two of them."""
    return len({term.band_rows if isinstance(term, Routed) else None for term in terms}) == 1


def _overlaps(one: Term, other: Term) -> tuple[Tensor, Tensor]:
    """The Gram matrices (B,K,L) of two unfolded terms' rows: of the left factors, and the right."""
    return _left_overlaps(one, other), inner_products(one.right, other.right)


def _left_overlaps(one: Term, other: Term) -> Tensor:
    if isinstance(one, Lookup):
        if isinstance(other, Lookup):
            return one.left[:, :, None] == other.left[:, None, :]
        return _left_overlaps(other, one).mT
    if isinstance(other, Lookup):
        return one.left.gather(2, other.left[:, None, :].expand(-1, one.length, -1))
    products = inner_products(one.left, other.left)
    if isinstance(one, Routed) and isinstance(other, Routed):
        return products.mul_(one.experts[:, :, None] == other.experts[:, None, :])
    return products


# These two take unfolded terms, and return for each example: its squared norm, the sum of the
# magnitudes that were added to get that, and a bound on the squared norm of any row of a factor.


def _by_overlaps(terms: list[Term]) -> tuple[Tensor, Tensor, Tensor]:
    products, diagonals = [], []
    for one in terms:
        for other in terms:
            left, right = _overlaps(one, other)
            if one is other:
                diagonals.append(left.diagonal(0, 1, 2) + right.diagonal(0, 1, 2))
            products.append(right.mul_(left).flatten(1))
    flat = concatenated(products, 1)
    return flat.sum(1), flat.abs_().sum(1), concatenated(diagonals, 1).sum(1)


def _by_building(terms: list[Term]) -> tuple[Tensor, Tensor, Tensor]:
    left = concatenated([term.left_squares() for term in terms], 1)
    right = concatenated([plain_norms(term.right).square() for term in terms], 1)
    squares = plain_norms(_accurate_sum(terms).flatten(1)).square()
    return squares, (left * right).sum(1), (left + right).sum(1)
