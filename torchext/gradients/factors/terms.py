"""The kinds of product that one use of a weight adds to its gradient. See Note [Factors]."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext.gradients.factors.precision import (
    has_wide_products,
    product_eps,
    unrounded,
    wide_product,
)
from torchext.rules import grouped_mm
from torchext.rules.support import scratch

aten = torch.ops.aten

# How many rows a kernel may add one after another. With 512 equal rows, float32 is off by about
# 4e-6. Each run writes a whole matrix, so only a lookup's, which writes one row, can be shorter.
_RUN, _LOOKUP_RUN = 512, 16


@dataclass(frozen=True, eq=False)
class Term:
    """A sum of outer products for each example. Dimension 0 is the examples, and 1 is summed."""

    left: Tensor
    right: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one example's matrix."""
        raise NotImplementedError

    @property
    def length(self) -> int:
        """How many outer products each matrix sums."""
        return self.left.shape[1]

    @property
    def width(self) -> int:
        """How many numbers the two rows of one outer product hold."""
        return self.left.shape[2] + self.right.shape[2]

    @property
    def band_rows(self) -> int:
        """A band of the matrix begins and ends at multiples of this."""
        return 1

    @property
    def eps(self) -> float:
        """The precision of the operands in the kernels that multiply the factors."""
        return product_eps(self.right)

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in vars(self).values() if isinstance(x, Tensor)]

    @property
    def kind(self) -> tuple[object, ...]:
        """Terms of one kind can be joined, to sum over the rows of both."""
        fields = [type(self), *vars(self).values()]
        return tuple((x.shape[2:], x.dtype) if isinstance(x, Tensor) else x for x in fields)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*[change(x) if isinstance(x, Tensor) else x for x in vars(self).values()])

    def map_floats(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self.map(lambda x: change(x) if x.is_floating_point() else x)

    def widened(self, wide: torch.dtype, may_stay_low: bool = False) -> Self:
        """With `may_stay_low`, only if its products would otherwise be rounded."""
        return self if self.right.dtype == wide else self.map_floats(lambda x: x.to(wide))

    def unrounded(self) -> list[Self]:
        """Terms that add up to it, though their kernels round their operands, as with TF32."""
        return [self._with(*pair) for pair in unrounded(self.left, self.right, self.eps)]

    def _with(self, left: Tensor, right: Tensor) -> Self:
        is_same = left is self.left and right is self.right
        return self if is_same else type(self)(left, right, *list(vars(self).values())[2:])

    def as_one_example(self) -> Self:
        """The sum over the examples, whose rows become those of one."""
        return self.map(lambda x: x.flatten(0, 1)[None])

    def build(self) -> Tensor:
        """The matrices (B,rows,columns) in new memory, rounded as one example's gradient is."""
        raise NotImplementedError

    def build_wide(self) -> Tensor:
        """Like `build` for a `widened` term, in at least float32."""
        return self.build()

    def build_accurately(self) -> Tensor:
        """Like `build_wide`, with an error that does not grow with `length`.

        A kernel may add the rows one after another, and round each time in the same direction.
        So it gets short runs of them, and the runs are added pairwise.
        """
        if self.length <= _RUN or self.right.dtype == torch.float64:
            return self.build_wide()
        if self.left.shape[1] == 1:  # One image, with many positions.
            return self.unfolded().build_accurately()
        return self._sum_of_two(self.left.shape[1] // 2)

    def _sum_of_two(self, cut: int) -> Tensor:
        first, second = self.map(lambda x: x[:, :cut]), self.map(lambda x: x[:, cut:])
        return first.build_accurately().add_(second.build_accurately())

    def add_to(self, total: Tensor) -> Tensor:
        return total.add_(self.build())

    def band(self, start: int, stop: int) -> "Term":
        """The term for rows `start:stop` of each matrix."""
        return replace(self, left=self.left[:, :, start:stop])

    def pooled(self, weights: Tensor) -> list[Self]:
        """For a `widened` term: terms with one example, which add up to the weighted sum."""
        on_left = self.left.is_floating_point() and self.left.numel() <= self.right.numel()
        factor = self.left if on_left else self.right
        parts = [weighted := factor * weights.view(-1, *[1] * (factor.dim() - 1))]
        if weighted.dtype != factor.dtype:
            # Rounded in one piece, it would not have the norm that was measured.
            high = weighted.to(factor.dtype)
            parts = [high, weighted.sub_(high).to(factor.dtype)]
        pairs = ((x, self.right) if on_left else (self.left, x) for x in parts)
        return [self._with(*pair).as_one_example() for pair in pairs]

    def dot(self, matrix: Tensor) -> Tensor:
        """Each example's inner product with `matrix`."""
        raise NotImplementedError

    def transposed(self) -> "Term | None":
        return None

    def unfolded(self) -> "Term":
        """An equal term with a row in `right` (B,K,M) for each outer product, as by im2col."""
        return self

    def peaks(self) -> Tensor:
        """For an unfolded term: a bound on any element of each example's matrix."""
        largest = [
            x.abs().amax(2).float() for x in (self.left, self.right) if x.is_floating_point()
        ]
        return torch.stack(largest).prod(0).sum(1)

    def left_squares(self) -> Tensor:
        """The squared norm of each row of an unfolded term's left factor."""
        return torch.linalg.vector_norm(self.left, dim=2).square()


class Product(Term):
    """A linear map's weight gradient: `left.mT @ right`, of B,K,N and B,K,M."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[2], self.right.shape[2]

    def build(self) -> Tensor:
        return self.left.mT * self.right if self.length == 1 else self.left.mT @ self.right

    def widened(self, wide: torch.dtype, may_stay_low: bool = False) -> Self:
        stays = may_stay_low and wide == torch.float32 and has_wide_products(self.right)
        return self if stays else super().widened(wide)

    def build_wide(self) -> Tensor:
        return wide_product(self.left.mT, self.right)

    def build_accurately(self) -> Tensor:
        count, (runs, rest) = len(self.left), divmod(self.length, _RUN)
        if runs < 2 or count * runs * math.prod(self.shape) > scratch(self.right.device):
            return super().build_accurately()
        if rest:
            return self._sum_of_two(runs * _RUN)
        # One call for all the runs, where a call for each would cost more than its arithmetic.
        as_examples = self.map(lambda x: x.reshape(count * runs, _RUN, -1))
        return as_examples.build_wide().unflatten(0, (count, runs)).sum(1)

    def add_to(self, total: Tensor) -> Tensor:
        return total.baddbmm_(self.left.mT, self.right)

    def dot(self, matrix: Tensor) -> Tensor:
        return ((self.left @ matrix) * self.right).sum((1, 2))

    def transposed(self) -> "Product":
        return Product(self.right, self.left)


@dataclass(frozen=True, eq=False)
class Lookup(Term):
    """An embedding's gradient: each row of `right` is added to the row that `left` (B,K) names."""

    rows: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.right.shape[2]

    @property
    def width(self) -> int:
        return self.right.shape[2]

    def build(self) -> Tensor:
        # One long table, by the kernel that a single example meets: `scatter_add` rounds otherwise.
        count = len(self.left) * self.rows
        ids = self.left + torch.arange(0, count, self.rows, device=self.left.device)[:, None]
        return self._table(ids, count).view(len(self.left), *self.shape)

    def build_accurately(self) -> Tensor:
        if self.length <= 2 * _LOOKUP_RUN or self.right.dtype == torch.float64:
            return self.build()
        table = _sum_by_group(self._table, self.left, self.rows, _LOOKUP_RUN)
        return table.view(len(self.left), *self.shape)

    def _table(self, ids: Tensor, count: int) -> Tensor:
        rows = self.right.flatten(0, 1)
        table: Tensor = aten.embedding_dense_backward(rows, ids.flatten(), count, -1, False)
        return table

    def add_to(self, total: Tensor) -> Tensor:
        return total.scatter_add_(1, self.left[..., None].expand_as(self.right), self.right)

    def band(self, start: int, stop: int) -> "Lookup":
        outside = (self.left < start) | (self.left >= stop)
        ids = (self.left - start).masked_fill(outside, 0)
        return Lookup(ids, self.right.masked_fill(outside[..., None], 0), stop - start)

    def dot(self, matrix: Tensor) -> Tensor:
        return (F.embedding(self.left, matrix) * self.right).sum((1, 2))

    def left_squares(self) -> Tensor:
        return self.right.new_ones(self.left.shape)

    def coalesced(self) -> "Lookup":
        """An equal term with one row of `right` for each distinct id, padded with zeros."""
        ids, order = self.left.sort(1)
        slots = F.pad((ids.diff() != 0).cumsum(1), (1, 0))
        own_slots = torch.empty_like(slots).scatter_(1, order, slots)
        sums = Lookup(own_slots, self.right, self.length).build_accurately()
        return Lookup(torch.zeros_like(ids).scatter_(1, slots, ids), sums, self.rows)


@dataclass(frozen=True, eq=False)
class Routed(Term):
    """The gradients of `count` experts, concatenated. `experts` (B,K) has each row's expert."""

    experts: Tensor
    count: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.count * self.left.shape[2], self.right.shape[2]

    @property
    def band_rows(self) -> int:
        return self.left.shape[2]

    def build(self) -> Tensor:
        groups = grouped_mm.apart(self.experts, self.count)
        return self._products(groups, len(self.left) * self.count).reshape(-1, *self.shape)

    def build_accurately(self) -> Tensor:
        if self.length <= _RUN:
            return self.build()
        # A row that no expert has is zeros, and so may go to any.
        experts = self.experts.clamp(max=self.count - 1)
        return _sum_by_group(self._products, experts, self.count, _RUN // 2).view(-1, *self.shape)

    def _products(self, groups: Tensor, count: int) -> Tensor:
        left, right = self.left.flatten(0, 1), self.right.flatten(0, 1)
        return grouped_mm.products(left, right, groups, count).flatten(1)

    def band(self, start: int, stop: int) -> "Routed":
        first, count = start // self.band_rows, (stop - start) // self.band_rows
        experts = torch.where(self.experts < first, count, self.experts - first)
        return replace(self, experts=experts, count=count)

    def dot(self, matrix: Tensor) -> Tensor:
        matrices = matrix.unflatten(0, (self.count, -1))
        rows = grouped_mm.routed(self.left.flatten(0, 1), matrices, self.experts.flatten())
        return (rows.view(self.right.shape) * self.right).sum((1, 2))


class Geometry(NamedTuple):
    """A convolution's settings, each with an entry for every spatial dimension."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def arguments(self) -> tuple[object, ...]:
        """What `convolution` takes after the bias."""
        return self.stride, self.padding, self.dilation, False, [0] * len(self.taps), 1


@dataclass(frozen=True, eq=False)
class Convolution(Term):
    """A filter's gradient, from the output's gradient (B,N,O,...) and the input (B,N,C,...).

    The patches of the input are many times its size, so they are made only when needed.
    """

    geometry: Geometry

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[2], self.right.shape[2] * math.prod(self.geometry.taps)

    @property
    def length(self) -> int:
        return self.left.shape[1] * math.prod(self.left.shape[3:])

    @property
    def width(self) -> int:
        return sum(self.shape)

    @property
    def eps(self) -> float:
        backend: Any = torch.backends.cudnn if self.right.is_cuda else torch.backends.mkldnn
        # Its unfolded form is used in matrix products.
        return max(product_eps(self.right, backend.conv), product_eps(self.right))

    def build(self) -> Tensor:
        size = len(self.left)
        if size == 1:
            shape = self.left.shape[2], self.right.shape[2], *self.geometry.taps
            arguments = self.left.new_empty(shape), None, *self.geometry.arguments
            wanted = False, True, False
            grads = aten.convolution_backward(self.left[0], self.right[0], *arguments, wanted)
            return grads[1].reshape(1, *self.shape)
        total = self.left.new_empty(size, *self.shape)
        step = max(1, scratch(total.device) // (self.length * self.shape[1]))
        for left, right, out in zip(*(x.split(step) for x in (self.left, self.right, total))):
            some = Convolution(left, right, self.geometry).unfolded()
            torch.bmm(some.left.mT, some.right, out=out)
        return total

    def dot(self, matrix: Tensor) -> Tensor:
        filters = matrix.unflatten(1, (-1, *self.geometry.taps))
        output = aten.convolution(self.right.flatten(0, 1), filters, None, *self.geometry.arguments)
        return (output.view(self.left.shape) * self.left).flatten(1).sum(1)

    def unfolded(self) -> Product:
        taps, strides, padding, dilations = self.geometry
        rank = len(taps)
        patches = F.pad(self.right, [n for each in padding[::-1] for n in (each, each)])
        for d, (count, stride, dilation) in enumerate(zip(taps, strides, dilations)):
            patches = patches.unfold(3 + d, (count - 1) * dilation + 1, stride)[..., ::dilation]
        # B,N,C,(positions),(taps) -> B,C,(taps),N,(positions), which copies along the positions.
        patches = patches.permute(0, 2, *range(3 + rank, 3 + 2 * rank), 1, *range(3, 3 + rank))
        patches = patches.flatten(2 + rank).flatten(1, 1 + rank)
        return Product(self.left.transpose(1, 2).flatten(2).mT, patches.mT)


def _sum_by_group(
    kernel: Callable[[Tensor, int], Tensor], groups: Tensor, count: int, run: int
) -> Tensor:
    """The sum for each example's `count` groups, by a kernel that adds under `2 * run` rows to any.

    `groups` (B,K) has each row's group, and `kernel(groups, total)` returns a row for each. In
    sorted order, a run of rows that lies within one group is summed in a spare group first. The
    shapes depend on no value, so the host reads nothing.
    """
    groups, total = grouped_mm.apart(groups, count), len(groups) * count
    in_order, order = (
        x[: len(groups) // run * run].view(-1, run) for x in groups.sort(stable=True)
    )
    spare = torch.arange(total, total + len(order), device=groups.device)
    moved = torch.where(in_order[:, :1] == in_order[:, -1:], spare[:, None], in_order)
    sums = kernel(groups.scatter(0, order.flatten(), moved.flatten()), total + len(spare))
    runs = Lookup(in_order[None, :, 0], sums[None, total:], total).coalesced()
    return sums[:total].index_add_(0, runs.left[0], runs.right[0])
