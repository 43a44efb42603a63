"""Sparse tensors: their products under `vmap`, and derivatives that torch gets wrong."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.core import operators
from torchext.core.native import C
from torchext.rules.embedding import first_largest
from torchext.rules.registry import differentiable_form, sparse_rule
from torchext.rules.support import Call, aten, pad_rank


@differentiable_form("_sparse_mm_reduce_impl", replaces="all")
def extreme_products(matrix: Tensor, dense: Tensor, reduce: str) -> Any:
    """The kernel saves its argmax only if its own arguments require grad, and below a level they
    do not. Its backward then reads an empty tensor, and crashes.
    """
    if reduce not in ("amax", "max", "amin", "min"):
        return NotImplemented
    value, argmax = aten._sparse_mm_reduce_impl(matrix.detach(), dense.detach(), reduce)
    starts, columns = matrix.crow_indices().long(), matrix.col_indices().long()
    rows = torch.repeat_interleave(starts.diff(), output_size=len(columns))
    terms = matrix.values()[:, None] * dense[columns]
    if reduce.endswith("max"):
        return first_largest(terms, rows, torch.zeros_like(value)), argmax
    return -first_largest(-terms, rows, torch.zeros_like(value)), argmax


def _is_shared_matrix(call: Call, i: int) -> bool:
    matrix = call.args[i]
    return not call.is_batched(i) and matrix.layout is not torch.strided and matrix.dim() == 2


def _is_dense(call: Call, i: int, rank: int) -> bool:
    return call.args[i].layout is torch.strided and call.rank(i) == rank


def _product(call: Call, first: int, multiply: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """Multiplies arguments `first` and `first + 1`, with the batch folded into the dense one."""
    left, right = call.args[first : first + 2]
    rank = 1 if _torch.base_name_of(call.op).endswith("mv") else 2
    if _is_shared_matrix(call, first) and _is_dense(call, first + 1, rank):
        # N,K x B,K,M -> N,K x K,(B*M)
        columns = call.batched(first + 1).movedim(0, 1)
        product = multiply(left, columns.flatten(1).contiguous())
        return product.unflatten(1, columns.shape[1:]).movedim(1, 0)
    if rank == 2 and _is_dense(call, first, 2) and _is_shared_matrix(call, first + 1):
        rows = call.batched(first)
        return multiply(rows.flatten(0, 1), right).unflatten(0, rows.shape[:2])
    return NotImplemented


@sparse_rule("mm mv")
def product(call: Call, *_: Tensor) -> Any:
    return _product(call, 0, torch.mm)


@sparse_rule("addmm addmv _sparse_addmm")
def add_product(call: Call, addend: Tensor, left: Tensor, _: Tensor, beta: Any, alpha: Any) -> Any:
    if addend.layout is not torch.strided or addend.dtype != left.dtype:
        return NotImplemented
    # Only this operator keeps the gradient of a sparse matrix sparse.
    keeps_sparse = call.op is aten._sparse_addmm.default

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        zeros = addend.new_zeros(a.shape[0], b.shape[1])
        return (aten._sparse_addmm if keeps_sparse else torch.addmm)(zeros, a, b, alpha=alpha)

    result = _product(call, 1, multiply)
    if result is NotImplemented or call.rank(0) >= result.dim():
        return NotImplemented
    addend = pad_rank(addend, result.dim() - 1) if call.is_batched(0) else addend
    addend = addend.expand_as(result)
    # With beta = 0, even a NaN in the addend is ignored.
    return result.add(addend, alpha=beta) if beta != 0 else result


@sparse_rule("linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if not (_is_shared_matrix(call, 1) and x.layout is torch.strided and call.rank(0)):
        return NotImplemented
    if bias is not None and not _is_dense(call, 2, 1):
        return NotImplemented
    x = call.batched(0)
    result = torch.mm(x.flatten(0, -2), weight.t()).unflatten(0, x.shape[:-1])
    return result if bias is None else result + pad_rank(call.batched(2), call.rank(0))


class _FromEntries(torch.autograd.Function):
    """torch's backward reads the gradient with `_values()`, which loses every second derivative."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[Tensor], Tensor], indices: Tensor, values: Tensor) -> Any:
        ctx.make = make
        ctx.save_for_backward(indices)
        return make(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (indices,) = ctx.saved_tensors
        if not grad.is_sparse or grad.sparse_dim() != len(indices) or not len(indices):
            dense = grad.to_dense()
            rows = dense[tuple(indices)] if len(indices) else dense
            return None, None, rows.expand(indices.shape[1], *dense.shape[len(indices) :])
        grad = grad.coalesce()
        steps = [math.prod(grad.shape[dim + 1 : len(indices)]) for dim in range(len(indices))]
        held, wanted = ((x.T * x.new_tensor(steps)).sum(1) for x in (grad.indices(), indices))
        # An entry that the gradient lacks gets the row of zeros at the end.
        places = torch.searchsorted(held, wanted)
        found = torch.cat([held, held.new_full((1,), -1)])[places] == wanted
        values = grad.values()
        values = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
        return None, None, values[torch.where(found, places, len(held))]

    @staticmethod
    def jvp(ctx: Any, _: None, __: Any, tangent: Tensor) -> Any:
        return ctx.make(tangent)


@differentiable_form("_sparse_coo_tensor_with_dims_and_tensors", replaces="all")
def from_entries(*arguments: Any) -> Any:
    indices, values = arguments[3:5]
    if not C.derivatives_of([values])[0]:
        return NotImplemented

    def make(values: Tensor) -> Tensor:
        op = aten._sparse_coo_tensor_with_dims_and_tensors.default
        return operators.call(op, (*arguments[:4], values, *arguments[5:]))

    return _FromEntries.apply(make, indices, values)


@differentiable_form("_sparse_softmax _sparse_log_softmax", replaces="all", takes_op=True)
def softmax(op: _torch.OpOverload, x: Tensor, dim: int, _: bool) -> Tensor:
    op(x.detach(), dim, False)  # Checks the arguments.
    x, dim = x.coalesce(), dim % max(x.dim(), 1)
    indices, values = x.indices(), x.values()
    if dim >= len(indices):
        logs = values.log_softmax(dim - len(indices) + 1)
    else:
        others = indices.index_fill(0, indices.new_tensor([dim]), 0)
        groups = torch.unique(others, dim=1, return_inverse=True)[1] if len(values) else indices[0]
        places = groups.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
        zeros = torch.zeros_like(values)
        largest = zeros.scatter_reduce(0, places, values.detach(), "amax", include_self=False)
        shifted = values - largest[groups]
        logs = shifted - zeros.index_add(0, groups, shifted.exp())[groups].log()
    new = logs.exp() if op is aten._sparse_softmax.default else logs
    return torch.sparse_coo_tensor(indices, new, x.shape, is_coalesced=True, check_invariants=False)
