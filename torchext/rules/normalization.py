"""Normalizations in forms whose higher derivatives are right. `derivatives.py` says why."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext.rules.registry import decomposition, differentiable_form
from torchext.rules.support import aten
from torchext.transforms.reverse import vjp


def _gradients(function: Callable[..., Tensor], inputs: Any, wanted: Any, grad: Tensor) -> Any:
    """The gradient of `function(*inputs)` for each wanted input, and None for the others."""
    chosen = [i for i, x in enumerate(inputs) if wanted[i] and x is not None]

    def of_chosen(*values: Tensor) -> Tensor:
        given = dict(zip(chosen, values))
        return function(*(given.get(i, x) for i, x in enumerate(inputs)))

    found = (
        dict(zip(chosen, vjp(of_chosen, *(inputs[i] for i in chosen))[1](grad))) if chosen else {}
    )
    return tuple(found.get(i) for i in range(len(inputs)))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _standardize(x: Tensor, dims: list[int], eps: float) -> Tensor:
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Any, bias: Any, shape: Any) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _constants(*arguments: Any) -> list[Any]:
    return [x.detach() if isinstance(x, Tensor) else x for x in arguments]


def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    normalized = _standardize(_widened(x), list(range(-len(shape), 0)), eps)
    return _affine(normalized, weight, bias, shape).to(x.dtype)


@differentiable_form("native_layer_norm", replaces="forward")
def layer_norm(*arguments: Any) -> tuple[Tensor, ...]:
    # The kernel checks the arguments and supplies the statistics.
    statistics = torch.native_layer_norm(*_constants(*arguments))[1:]
    return _layer_norm(*arguments), *statistics


def _saved_eps(x: Tensor, dims: list[int], rstd: Tensor) -> Tensor:
    """A backward operator is not given `eps`, but its saved statistics imply it."""
    variance = _widened(x.detach()).var(dims, correction=0, keepdim=True)
    return rstd.detach().reshape(variance.shape) ** -2 - variance


@differentiable_form("native_layer_norm_backward", replaces="all")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Any,
    mean: Tensor,
    rstd: Tensor,
    weight: Any,
    bias: Any,
    wanted: Any,
) -> Any:
    eps = _saved_eps(x, list(range(-len(shape), 0)), rstd)
    return _gradients(
        lambda x, w, b: _layer_norm(x, shape, w, b, eps), (x, weight, bias), wanted, grad
    )


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, eps: Any
) -> Tensor:
    shape = [-1] + [1] * (x.dim() - 2)
    if training:
        normalized = _standardize(_widened(x), [0, *range(2, x.dim())], eps)
    else:
        normalized = (x - mean.reshape(shape)) * (var.reshape(shape) + eps).rsqrt()
    return _affine(normalized, weight, bias, shape).to(x.dtype)


def _batch_norm_form(name: str, kernel: Any, arrange: Callable[..., Any]) -> None:
    @differentiable_form(name, replaces="forward")
    def form(x: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
        # The kernel also updates the running statistics, once.
        others = kernel(*_constants(x, weight, bias, *rest))[1:]
        mean, var, training = arrange(*rest[:-2])
        return _batch_norm(x, weight, bias, mean, var, training, rest[-1]), *others


for _name in (
    "native_batch_norm",
    "_native_batch_norm_legit",
    "cudnn_batch_norm",
    "miopen_batch_norm",
):
    _batch_norm_form(_name, getattr(aten, _name).default, lambda *given: given)
_batch_norm_form(
    "_native_batch_norm_legit.no_stats",
    aten._native_batch_norm_legit.no_stats,
    lambda training: (None, None, training),
)
_batch_norm_form(
    "_batch_norm_with_update", aten._batch_norm_with_update.default, lambda *stats: (*stats, True)
)
_batch_norm_form(
    "_batch_norm_no_update", aten._batch_norm_no_update.default, lambda *stats: (*stats, False)
)


@differentiable_form("native_batch_norm_backward", replaces="all")
def batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Any, mean: Any, var: Any, *rest: Any
) -> Any:
    _, rstd, training, eps, wanted = rest
    zeros = (rstd if training else var).new_zeros(x.shape[1])
    inputs = x, zeros + 1 if weight is None else weight, zeros
    return _gradients(
        lambda x, w, b: _batch_norm(x, w, b, mean, var, training, eps), inputs, wanted, grad
    )


@differentiable_form("cudnn_batch_norm_backward miopen_batch_norm_backward", replaces="all")
def training_backward(x: Tensor, grad: Tensor, *rest: Any) -> Any:
    return batch_norm_backward(grad, x, *rest[:5], True, rest[5], [True] * 3)


@differentiable_form("batch_norm_backward", replaces="all")
def consolidated_backward(*arguments: Any) -> Any:
    return batch_norm_backward(*arguments[:-1])


@differentiable_form("native_group_norm", replaces="forward")
def group_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    checked, mean, _ = torch.native_group_norm(*_constants(x, weight, bias, *rest))
    count, channels, area, groups, eps = rest
    grouped = _widened(x).reshape(count, groups, channels // groups * area)
    normalized = _standardize(grouped, [2], eps).reshape(count, channels, area)
    output = _affine(normalized, weight, bias, (-1, 1)).reshape(x.shape).to(checked.dtype)
    # Unlike the other normalizations, this one lets its statistics be differentiated.
    variance, average = torch.var_mean(grouped, 2, correction=0)
    return output, average.to(mean.dtype), (variance + eps).rsqrt().to(mean.dtype)


def _norm_except(v: Tensor, dim: int) -> Tensor:
    others = [d for d in range(v.dim()) if d != dim % v.dim()]
    return torch.linalg.vector_norm(v, 2, others, keepdim=True) if others else v.abs()


@decomposition("_weight_norm_interface")
@differentiable_form("_weight_norm_interface", replaces="all")
def weight_norm(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    low = v.dtype in (torch.float16, torch.bfloat16)
    norm = _norm_except(v.float() if low else v, dim)
    return (v * (g.reshape(norm.shape) / norm)).to(v.dtype), norm.reshape(g.shape)


decomposition("_weight_norm_interface_backward")(aten._weight_norm_differentiable_backward.default)
