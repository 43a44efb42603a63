"""Attention. The fused kernels take a batch of sequences, so the examples join it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext import _torch
from torchext._torch import OpOverload
from torchext.core.native import C
from torchext.rules import support
from torchext.rules.attention_derivatives import BACKWARDS, unfused
from torchext.rules.registry import decomposition, rule
from torchext.rules.support import Call, Shared, argument_names, fold, pad_rank, unfold


@decomposition("scaled_dot_product_attention", takes_op=True)
def attention(op: OpOverload, *arguments: Any) -> Tensor:
    if arguments[4]:
        return unfused(*arguments)  # A fused kernel's dropout depends on how the batch is folded.
    return support.run_kernel(op, *arguments, key=support.IMPLICIT)


_PER_SEQUENCE = {"query", "key", "value", "out", "logsumexp", "grad_out", "grad_out_"}
_MASKS = {"attn_mask", "attn_bias"}


@rule(BACKWARDS)
@rule("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu")
@rule("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def fused(call: Call, *arguments: Any) -> Any:
    names = argument_names(call.op)
    given = dict(zip(names, arguments))
    others = [i for i, name in enumerate(names) if name not in _PER_SEQUENCE | _MASKS]
    if given["dropout_p"] or given.get("return_debug_mask") or any(map(call.is_batched, others)):
        return NotImplemented
    call.check_rank(names.index("query"), 4, 4)
    sequences = call.batched(names.index("query")).shape[1]
    args = list(arguments)
    for i, name in enumerate(names):
        if name in _PER_SEQUENCE:
            args[i] = fold(call.batched(i))
        elif name in _MASKS and args[i] is not None:
            args[i] = _folded_mask(pad_rank(call.batched(i), 4), sequences)
    _lay_out(call.op, dict(zip(names, range(len(names)))), args)
    results = call.run(args)
    # After the output and its log-sum-exp come only lengths and generator states.
    count = len(results) if _torch.base_name_of(call.op).endswith("backward") else 2
    return [
        Shared(x) if i >= count or x is None or x.dim() < 3 else unfold(x, call.size)
        for i, x in enumerate(results)
    ]


def _lay_out(op: OpOverload, places: dict[str, int], args: list[Any]) -> None:
    """Gives the folded arguments the strides that the kernels assume, and seldom check."""
    for i in (places[name] for name in ("query", "key", "value")):
        if not _is_aligned(args[i]):
            args[i] = args[i].clone(memory_format=torch.contiguous_format)
    if "out" not in places:
        return
    query, order = args[places["query"]], [0, 2, 1, 3]
    if "cudnn" in op.name():
        # As its forward has them. Its cache of plans tells no other layout of these apart.
        order = sorted(range(4), key=lambda dim: -query.stride(dim))
    for i in (0, places["out"]):
        if not (query.is_cpu and args[i].stride(-1) == 1):
            args[i] = _dense(args[i].permute(order)).permute([*map(order.index, range(4))])
    if not query.is_cpu or 0 in args[places["logsumexp"]].stride():
        args[places["logsumexp"]] = _dense(args[places["logsumexp"]])


def _dense(x: Tensor) -> Tensor:
    """`contiguous()` enters the tensor's device, which a fake tensor's machine may lack."""
    return x if x.is_contiguous() else x.clone(memory_format=torch.contiguous_format)


def _is_aligned(x: Tensor) -> bool:
    """On a GPU every row must start on a multiple of 16 bytes, and every sequence be its own."""
    starts = x.storage_offset(), *(x.stride(dim) for dim in range(x.dim() - 1) if x.shape[dim] > 1)
    return x.stride(-1) == 1 and (
        x.is_cpu or (x.stride(0) != 0 and all(start * x.itemsize % 16 == 0 for start in starts))
    )


def _folded_mask(mask: Tensor, sequences: int) -> Tensor:
    """Folds a mask, and keeps it broadcast where possible: a dense one would be huge."""
    shape = mask.shape[0] * sequences, *mask.shape[2:]
    if not any(C.derivatives_of([mask])):
        for dim in (d for d in range(4) if not mask.stride(d) and mask.shape[d]):
            mask = mask.narrow(dim, 0, 1)
    if not mask.is_cpu:
        # The CUDA kernels want each row to start on a multiple of 16 elements.
        mask = F.pad(mask, (0, -shape[-1] % 16))
    if mask.shape[:2] != (1, 1):
        mask = mask.expand(shape[0] // max(sequences, 1), sequences, -1, -1, -1)
    return fold(mask).narrow(-1, 0, shape[-1]).expand(shape)
