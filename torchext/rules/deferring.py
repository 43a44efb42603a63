"""The operators in which a backward pass makes a shared weight's per-example gradient."""

from typing import Any

import torch
from torch import Tensor

from torchext.rules.registry import deferring_rule
from torchext.rules.support import Call
from torchext.transforms.batching.deferred import Deferred
from torchext.transforms.batching.factored import Factored


def _product(left: Tensor, right: Tensor, shape: Any) -> Any:
    """`left` is B,K,N and `right` is B,K,M."""
    matrix = left.shape[2], right.shape[2]
    plain = type(left) is type(right) is Tensor and left.dtype == right.dtype
    if (
        not plain
        or not left.is_floating_point()
        or min(matrix) < 2
        or not 0 < left.shape[1] == right.shape[1]
    ):
        return NotImplemented
    return Deferred.of(Factored.product(left, right, *matrix), shape)


@deferring_rule("mm")
def mm(call: Call, a: Tensor, b: Tensor) -> Any:
    # The gradient of a loss that is linear in the layer's output is the same for all examples.
    if call.rank(0) != 2 or call.rank(1) != 2:
        return NotImplemented
    shared = [call.args[i] for i in (0, 1) if not call.is_batched(i)]
    if shared and a.shape[-1] > min(a.shape[-2], b.shape[-1]):
        return NotImplemented  # The shared factor is a weight, and this an activation's gradient.
    a, b = call.batched(0), call.batched(1)
    return _product(a.mT, b, (call.size, a.shape[1], b.shape[2]))


@deferring_rule("bmm")
def single_bmm(call: Call, a: Tensor, b: Tensor) -> Any:
    """`einsum` makes every product a batch of them, if only of one."""
    if not (a.dim() == b.dim() == 4 and call.dims == (0, 0) and a.shape[1] == b.shape[1] == 1):
        return NotImplemented
    return _product(a[:, 0].mT, b[:, 0], (call.size, 1, a.shape[2], b.shape[3]))


@deferring_rule("mul.Tensor")
def outer_product(call: Call, a: Any, b: Any) -> Any:
    if call.dims != (0, 0) or max(a.dim(), b.dim()) != 3 or min(a.dim(), b.dim()) < 2:
        return NotImplemented
    a, b = torch.broadcast_tensors(*(x.unsqueeze(1) if x.dim() == 2 else x for x in (a, b)))
    for column, row in ((a, b), (b, a)):
        if column.stride(2) == 0 and row.stride(1) == 0 and a.numel():
            return _product(column[:, None, :, 0], row[:, :1], a.shape)
    return NotImplemented


@deferring_rule("embedding_dense_backward")
def embedding(
    call: Call, _: Tensor, __: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    grad = call.batched(0)
    ids = call.batched(1).reshape(call.size, -1).long()
    if by_frequency or type(grad) is not Tensor or not grad.is_floating_point() or not grad.numel():
        return NotImplemented
    grad = grad.reshape(*ids.shape, grad.shape[-1])
    if padding >= 0:
        grad = grad.masked_fill((ids == padding)[..., None], 0)
    matrix = rows, grad.shape[2]
    return Deferred.of(Factored.product(ids, grad, *matrix), (call.size, *matrix))
