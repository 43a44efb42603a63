"""Searching, counting and finding what is unique."""

import math
from typing import Any

import torch
from torch import Tensor

from torchext._torch import OpOverload
from torchext.core import operators
from torchext.core.checks import require
from torchext.rules.registry import decomposition, rule
from torchext.rules.support import Call, aten, flatten_examples


@rule("searchsorted.Tensor")
def searchsorted(call: Call, sequence: Tensor, values: Tensor, *options: Any) -> Any:
    call.check_rank(0, 1)
    *flags, sorter = options
    shared = not call.is_batched(0) and not call.is_batched(5)
    if shared and call.rank(0) == 1:
        return call.run((sequence, values.contiguous(), *options))
    values = call.batched(1)
    rows = flatten_examples(values) if call.rank(0) == 1 else values
    sorter = None if sorter is None else call.batched(5).contiguous()
    found = call.run((call.batched(0).contiguous(), rows.contiguous(), *flags, sorter))
    return found.view(values.shape)


@decomposition("searchsorted.Scalar")
def searchsorted_scalar(sequence: Tensor, number: Any, *options: Any) -> Tensor:
    value = torch.full(
        (), number, dtype=torch.result_type(sequence, number), device=sequence.device
    )
    return operators.call(aten.searchsorted.Tensor, (sequence, value, *options))


@decomposition("bucketize.Tensor bucketize.Scalar")
def bucketize(values: Any, boundaries: Tensor, int32: bool, right: bool) -> Tensor:
    if boundaries.dim() != 1:
        raise RuntimeError(f"bucketize: boundaries must be a vector, not {list(boundaries.shape)}")
    return torch.searchsorted(boundaries, values, out_int32=int32, right=right)


@rule("isin.Tensor_Tensor")
def isin(call: Call, elements: Tensor, tests: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    # An example with no dimensions counts for less in promotion than its batch would.
    pair = enumerate((elements, tests))
    dtype = torch.result_type(*(torch.empty([0][: call.rank(i)], dtype=x.dtype) for i, x in pair))
    if not call.is_batched(1):
        return call.run((elements.to(dtype), tests.to(dtype), False, invert))
    elements = call.batched(0)
    rows, table = flatten_examples(elements).to(dtype), flatten_examples(tests).to(dtype)
    if table.shape[1] == 0:
        return torch.full_like(elements, invert, dtype=torch.bool)
    # NaN equals nothing, but would confuse the search.
    table = torch.where(table != table, table.nan_to_num(torch.inf, torch.inf, -torch.inf), table)
    table = table.sort().values
    nearest = torch.searchsorted(table, rows.contiguous()).clamp(max=table.shape[1] - 1)
    found = table.gather(1, nearest) == rows
    if dtype.is_floating_point:
        has_infinity = (flatten_examples(tests) == torch.inf).any(1, keepdim=True)
        found = torch.where(rows == torch.inf, has_infinity, found)
    return (found != invert).view(elements.shape)


@decomposition("isin.Tensor_Scalar")
def isin_scalar_test(elements: Tensor, test: Any, assume_unique: bool, invert: bool) -> Tensor:
    return (elements == test) != invert


@decomposition("isin.Scalar_Tensor")
def isin_scalar_element(element: Any, tests: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    return (tests == element).any() != invert


@decomposition("median nanmedian", takes_op=True)
def median(op: OpOverload, self: Tensor) -> Tensor:
    """As in torch, the elements that equal the median share its derivative evenly."""
    if not self.numel():
        undefined = torch.empty(0, dtype=self.dtype, device=self.device).median()
        return self.sum().to(self.dtype) + undefined
    chosen = op.overloadpacket.dim(self.flatten(), 0)[0]
    if not self.is_floating_point():
        return chosen
    ties = (self == chosen) | (self.isnan() & chosen.isnan())
    change = torch.where(ties & self.isfinite(), self - self.detach(), 0)
    # The mean of equal finite numbers may be rounded, and that of infinite ones is exact.
    mean = torch.where(ties, self, 0).sum() / ties.sum()
    return torch.where(chosen.isfinite(), chosen.detach() + change.sum() / ties.sum(), mean)


@decomposition("bincount")
def bincount(self: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    if self.dim() != 1 or self.is_floating_point() or minlength < 0:
        raise RuntimeError("bincount: needs a vector of integers, and a minlength of 0 or more")
    if weights is not None and weights.shape != self.shape:
        raise RuntimeError("bincount: weights must have the shape of the input")
    if not len(self):
        return torch.zeros(minlength, dtype=torch.long, device=self.device)
    if weights is None:
        weights = torch.ones_like(self, dtype=torch.long)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    length = int((self.max().long() + 1).clamp(min=minlength))
    return weights.new_zeros(length).scatter_add(0, self.long(), weights)


@decomposition("histc")
def histc(self: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    if bins <= 0 or low > high:
        raise RuntimeError("histc: bins must be positive, and max must not be below min")
    values = self.detach().flatten()
    start, end = values.new_full((), low), values.new_full((), high)
    if low == high and len(values):
        start, end = values.min(), values.max()
    start, end = start - (start == end).to(start.dtype), end + (start == end).to(start.dtype)
    require(start.isfinite() & end.isfinite(), "histc: the range must be finite")
    inside = (values >= start) & (values <= end)
    places = torch.where(inside, (values - start) * bins / (end - start), 0).long()
    return values.new_zeros(bins).scatter_add(0, places.clamp(max=bins - 1), inside.to(self.dtype))


@decomposition("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, output_size: int | None) -> Tensor:
    if repeats.dim() != 1:
        raise RuntimeError("repeat_interleave: repeats must be a vector")
    size = int(repeats.sum()) if output_size is None else output_size
    fits = (repeats >= 0).all() & (repeats.sum() == size)
    require(fits, "repeat_interleave: repeats must be 0 or more, and sum to output_size")
    positions = torch.arange(size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), positions, right=True).to(repeats.dtype)


def _runs(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finds runs of equal rows. Returns their starts, the run of each row, and their lengths."""
    changes = (values[1:] != values[:-1]).reshape(len(values[1:]), values[:1].numel()).any(1)
    is_start = torch.cat([changes.new_ones(min(len(values), 1)), changes])
    starts = is_start.nonzero()[:, 0]
    return starts, is_start.cumsum(0) - 1, starts.diff(append=starts.new_full((1,), len(values)))


def _unique(self: Tensor, dim: int | None, sort: bool, inverse: bool, counts: bool) -> Any:
    rows = self.flatten() if dim is None else self.movedim(dim, 0)
    order = torch.arange(len(rows), device=self.device)
    if sort and rows.numel():
        # Stable sorts from the last column to the first put the rows in lexical order.
        for column in reversed(rows.reshape(len(rows), -1).unbind(1)):
            order = order[column[order].argsort(stable=True)]
    starts, run_of, lengths = _runs(rows[order])
    values, places = rows[order[starts]], torch.empty_like(run_of).scatter(0, order, run_of)
    if dim is not None:
        return values.movedim(0, dim), places, lengths
    nothing = torch.empty(0, dtype=torch.long, device=self.device)
    return values, places.view(self.shape) if inverse else nothing, lengths if counts else nothing


decomposition("_unique")(lambda x, _, inverse: _unique(x, None, True, inverse, False)[:2])
decomposition("_unique2")(
    lambda x, _, inverse, counts: _unique(x, None, True, inverse or counts, counts)
)
decomposition("unique_dim")(lambda x, dim, _, *flags: _unique(x, dim, True, *flags))
decomposition("unique_consecutive")(
    lambda x, inverse, counts, dim: _unique(x, dim, False, inverse, counts)
)
decomposition("unique_dim_consecutive")(lambda x, dim, *flags: _unique(x, dim, False, *flags))


@decomposition("nonzero_static")
def nonzero_static(self: Tensor, size: int, fill_value: int) -> Tensor:
    found = (self != 0).flatten()
    wanted = torch.arange(size, device=self.device)
    flat = torch.searchsorted(found.cumsum(0), wanted, right=True)
    if not self.dim() or not self.numel():
        return flat.new_full((size, self.dim()), fill_value)
    # `unravel_index` would copy the shape from the host.
    steps = (math.prod(self.shape[dim + 1 :]) for dim in range(self.dim()))
    places = torch.stack([flat // step % size for step, size in zip(steps, self.shape)], 1)
    return places.masked_fill((flat == len(found))[:, None], fill_value)


decomposition("_aminmax")(lambda x: aten.aminmax(x))
