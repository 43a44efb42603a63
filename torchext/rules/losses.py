"""The rarer losses. Those that take a batch of rows get the examples as more rows."""

from typing import Any

import torch
from torch import Tensor

from torchext.core.checks import require
from torchext.rules.registry import decomposition, differentiable_form, rule
from torchext.rules.support import Call, aten, fold

_NONE, _MEAN, _SUM = range(3)


def _reduce(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@differentiable_form("mse_loss_backward", replaces="forward")
def mse_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    # torch's formula divides a constant's tangent in place, and that is made of immutable zeros.
    return (x - target) * grad * (2 / max(x.numel(), 1) if reduction == _MEAN else 2)


@decomposition("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    # Written so that its derivatives are right at 0 too. The CPU's backward reads result 1.
    negative = x < 0
    small = torch.where(negative, x, -x).exp()
    return torch.where(negative, x, 0) - small.log1p(), small if x.is_cpu else x.new_empty(0)


@rule("log_sigmoid_backward")
def log_sigmoid_backward(call: Call, *_: Any) -> Any:
    return call.run(call.all_batched())


@decomposition("multi_margin_loss")
@differentiable_form("multi_margin_loss", replaces="all")
def multi_margin(
    x: Tensor, target: Tensor, p: Any, margin: Any, weight: Any, reduction: int
) -> Tensor:
    rows = x.reshape(1, -1) if x.dim() < 2 else x
    fits = x.dim() <= 2 and target.dim() <= 1 and target.numel() == len(rows)
    if not fits or p not in (1, 2) or (weight is not None and weight.numel() != rows.shape[1]):
        raise RuntimeError(
            "multi_margin_loss: needs one target for each row, one weight for each class, and "
            f"p of 1 or 2; got scores {list(x.shape)}, targets {list(target.shape)} and p={p}"
        )
    classes = target.reshape(-1, 1)
    terms = (margin - rows.gather(1, classes) + rows).relu().scatter(1, classes, 0) ** p
    losses = terms.mean(1) if weight is None else terms.mean(1) * weight.flatten()[classes[:, 0]]
    return _reduce(losses if target.dim() else losses[0], reduction)


@decomposition("multilabel_margin_loss_forward")
@differentiable_form("multilabel_margin_loss_forward", replaces="all")
def multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    if x.dim() > 2 or target.numel() != x.numel() or (x.dim() == 2 and target.shape != x.shape):
        raise RuntimeError(
            f"multilabel_margin_loss: targets {list(target.shape)} do not fit {list(x.shape)}"
        )
    rows = x.reshape(1, -1) if x.dim() < 2 else x
    labels, classes = target.reshape(rows.shape), rows.shape[1]
    require(((labels >= -1) & (labels < classes)).all(), "target is out of range")
    # A row's labels end at its first -1.
    listed = (labels >= 0).cumprod(1).bool()
    labels = labels * listed
    is_target = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) > 0
    terms = (1 - rows.gather(1, labels)[:, :, None] + rows[:, None, :]).relu()
    losses = terms.masked_fill(~listed[:, :, None] | is_target[:, None, :], 0).sum((1, 2)) / classes
    flags = is_target.to(x.dtype).reshape(target.shape)
    return _reduce(losses if x.dim() == 2 else losses[0], reduction), flags


@decomposition("ctc_loss.Tensor ctc_loss.IntList")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    """Keeps the lengths as tensors, where torch would read them and so split the batch."""
    single = log_probs.dim() == 2
    inputs, wanted = (
        torch.as_tensor(lengths, device=log_probs.device).long().reshape(-1)
        for lengths in (input_lengths, target_lengths)
    )
    if targets.dim() == 1:
        # Concatenated targets, padded to the one length that is known without reading any.
        starts = wanted.cumsum(0) - wanted
        positions = starts[:, None] + torch.arange(len(targets), device=wanted.device)
        require(wanted.sum() <= len(targets), "ctc_loss: target_lengths exceed targets")
        targets = targets[positions.clamp(max=max(len(targets) - 1, 0)).to(targets.device)]
    scores = log_probs.unsqueeze(1) if single else log_probs
    targets = targets.to(scores.device, torch.long)
    losses = aten._ctc_loss.Tensor(scores, targets, inputs, wanted, blank, zero_infinity)[0]
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0, losses)
    if reduction == _MEAN:
        return (losses / wanted.clamp(min=1)).mean()
    return _reduce(losses[0] if single else losses, reduction)


def _fold_time_major(value: Tensor) -> Tensor:
    """B,T,N,C -> T,(B*N),C"""
    return value.movedim(0, 1).flatten(1, 2)


@rule("_ctc_loss.Tensor")
def ctc_kernel(call: Call, *_: Any) -> Any:
    if call.rank(1) != 2:
        return NotImplemented
    log_probs, *rest = call.all_batched()
    return call.run_folded((_fold_time_major(log_probs), *map(fold, rest)))


@rule("_ctc_loss_backward.Tensor")
def ctc_kernel_backward(call: Call, *_: Any) -> Any:
    if call.rank(2) != 2:
        return NotImplemented
    grad, log_probs, *rest = call.all_batched()
    result = call.run((fold(grad), _fold_time_major(log_probs), *map(fold, rest)))
    return result.unflatten(1, (call.size, -1)).movedim(1, 0)


@decomposition("_ctc_loss_backward")
def ctc_backward_with_lists(grad: Tensor, log_probs: Tensor, targets: Tensor, *rest: Any) -> Tensor:
    lengths = [torch.tensor(each, device="cpu") for each in rest[:2]]
    return aten._ctc_loss_backward.Tensor(grad, log_probs, targets, *lengths, *rest[2:])
