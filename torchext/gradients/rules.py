"""The operators in which a backward pass makes a shared weight's per-example gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor

from torchext.core.native import C
from torchext.gradients.factors import deferral
from torchext.gradients.factors.deferred import Deferred
from torchext.gradients.factors.factored import Factored
from torchext.gradients.factors.terms import Convolution, Geometry, Lookup, Product, Routed, Term
from torchext.rules import grouped_mm
from torchext.rules.grouped import are_usual_products
from torchext.rules.registry import decomposition, deferring_rule
from torchext.rules.support import Call, aten, composite_kernel, fold, unfold


def _deferred(term: Term, shape: Sequence[int]) -> Any:
    """A `Deferred`, or NotImplemented if the factors are unusual or larger than their product."""
    left, right = term.left, term.right
    usual = (
        type(left) is type(right) is Tensor
        and right.is_floating_point()
        and (left.dtype == right.dtype or isinstance(term, Lookup))
        and left.shape[1] == right.shape[1]
        and left.numel() > 0
        and min(term.shape) > 1
        and not right.is_meta
    )
    if usual and C.takes(C.Shortcut.deferral, left.numel() + right.numel() <= math.prod(shape)):
        return Deferred.of(Factored.product(term), shape)
    return NotImplemented


@deferring_rule("mm")
def mm(call: Call, a: Tensor, b: Tensor) -> Any:
    if call.rank(0) != 2 or call.rank(1) != 2:
        return NotImplemented
    # A factor may be shared: a loss that is linear in the output gives all the same gradient.
    shared = [call.args[i] for i in (0, 1) if not call.is_batched(i)]
    if shared and a.shape[-1] > min(a.shape[-2], b.shape[-1]):
        return NotImplemented  # The shared factor is a weight, and this an activation's gradient.
    a, b = call.batched(0), call.batched(1)
    return _deferred(Product(a.mT, b), (call.size, a.shape[1], b.shape[2]))


@deferring_rule("bmm")
def single_bmm(call: Call, a: Tensor, b: Tensor) -> Any:
    """`einsum` makes every product a batch of them, if only of one."""
    if not (a.dim() == b.dim() == 4 and call.dims == (0, 0) and a.shape[1] == b.shape[1] == 1):
        return NotImplemented
    return _deferred(Product(a[:, 0].mT, b[:, 0]), (call.size, 1, a.shape[2], b.shape[3]))


@deferring_rule("mul.Tensor")
def outer_product(call: Call, a: Any, b: Any) -> Any:
    if call.dims != (0, 0) or max(a.dim(), b.dim()) != 3 or min(a.dim(), b.dim()) < 2:
        return NotImplemented
    a, b = torch.broadcast_tensors(*(x.unsqueeze(1) if x.dim() == 2 else x for x in (a, b)))
    for column, row in ((a, b), (b, a)):
        if column.stride(2) == 0 and row.stride(1) == 0 and a.numel():
            return _deferred(Product(column[:, None, :, 0], row[:, :1]), a.shape)
    return NotImplemented


@deferring_rule("embedding_dense_backward")
def embedding(
    call: Call, _: Tensor, __: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    grad = call.batched(0)
    ids = call.batched(1).reshape(call.size, -1).long()
    if by_frequency or not grad.numel():
        return NotImplemented
    grad = grad.reshape(*ids.shape, grad.shape[-1])
    if padding >= 0:
        grad = grad.masked_fill((ids == padding)[..., None], 0)
    return _deferred(Lookup(ids, grad, rows), (call.size, rows, grad.shape[2]))


_sparse_gradient = composite_kernel(
    aten.embedding_sparse_backward.default, DispatchKey.CompositeImplicitAutograd
)


@decomposition("embedding_sparse_backward")
def sparse_embedding(*arguments: Any) -> Tensor:
    """Factors are as small as a sparse tensor, and unlike it they can be batched."""
    by_frequency = arguments[4]  # torch refuses it.
    if deferral.wants_dense.get() and not by_frequency:
        return aten.embedding_dense_backward(*arguments)
    return _sparse_gradient(*arguments)


@deferring_rule("convolution_backward")
def convolution(call: Call, _: Tensor, __: Tensor, weight: Tensor, *rest: Any) -> Any:
    bias_shape, stride, padding, dilation, transposed, extra, groups, wanted = rest
    rank = weight.dim() - 2
    if call.is_batched(2) or not wanted[1] or groups != 1 or any(extra):
        return NotImplemented
    if not call.rank(0) == call.rank(1) == weight.dim() or not 1 <= rank <= 3:
        return NotImplemented
    grad, images = call.batched(0), call.batched(1)
    along = (tuple(x * rank if len(x) == 1 else x) for x in (stride, padding, dilation))
    geometry = Geometry(tuple(weight.shape[2:]), *along)
    # A transposed convolution is a plain one from its output to its input.
    term = Convolution(*((images, grad) if transposed else (grad, images)), geometry)
    of_weight = _deferred(term, (call.size, *weight.shape))
    if of_weight is NotImplemented:
        return NotImplemented
    of_input = None
    if wanted[0]:
        options = bias_shape, stride, padding, dilation, transposed, extra, 1, (True, False, False)
        of_input = unfold(call.op(fold(grad), fold(images), weight, *options)[0], call.size)
    return of_input, of_weight, grad.sum((1, *range(3, grad.dim()))) if wanted[2] else None


@deferring_rule("_grouped_mm")
def experts(call: Call, a: Tensor, b: Tensor, *_: Any) -> Any:
    if not are_usual_products(call) or call.rank(0) != 2 or call.rank(1) != 2:
        return NotImplemented
    left, right, ends = call.batched(0).mT, call.batched(1), call.batched(2)
    count = ends.shape[1]
    groups = grouped_mm.groups_of(ends, left.shape[1])
    idle = (groups == count)[..., None]
    term = Routed(left.masked_fill(idle, 0), right.masked_fill(idle, 0), groups, count)
    return _deferred(term, (call.size, count, left.shape[2], right.shape[2]))
