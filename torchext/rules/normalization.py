"""Normalizations in forms whose higher derivatives are right. `derivatives.py` says why."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext._torch import OpOverload
from torchext.rules.registry import decomposition, differentiable_form
from torchext.rules.support import argument_names, aten, detached
from torchext.transforms.reverse import vjp


def _gradients(function: Callable[..., Tensor], inputs: Any, wanted: Any, grad: Tensor) -> Any:
    """The gradient of `function(*inputs)` for each wanted input, and None for the others."""
    chosen = [i for i, x in enumerate(inputs) if wanted[i] and x is not None]

    def of_chosen(*values: Tensor) -> Tensor:
        given = dict(zip(chosen, values))
        return function(*(given.get(i, x) for i, x in enumerate(inputs)))

    grads = vjp(of_chosen, *(inputs[i] for i in chosen))[1](grad) if chosen else ()
    found = dict(zip(chosen, grads))
    return tuple(found.get(i) for i in range(len(inputs)))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _standardize(x: Tensor, dims: list[int], eps: float) -> Tensor:
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Any, bias: Any, shape: Any) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _layer_norm(x: Tensor, weight: Any, bias: Any, shape: Any, eps: Any) -> Tensor:
    normalized = _standardize(_widened(x), list(range(-len(shape), 0)), eps)
    return _affine(normalized, weight, bias, shape).to(x.dtype)


@differentiable_form("native_layer_norm", replaces="forward")
def layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    # The kernel checks the arguments and supplies the statistics.
    statistics = torch.native_layer_norm(*detached(x, shape, weight, bias, eps))[1:]
    return _layer_norm(x, weight, bias, shape, eps), *statistics


def _saved_eps(x: Tensor, dims: list[int], rstd: Tensor) -> Tensor:
    """A backward operator is not given `eps`, but its saved statistics imply it."""
    variance = _widened(x.detach()).var(dims, correction=0, keepdim=True)
    return rstd.detach().reshape(variance.shape) ** -2 - variance


@differentiable_form("native_layer_norm_backward", replaces="all")
def layer_norm_backward(grad: Tensor, x: Tensor, shape: Any, *rest: Any) -> Any:
    _, rstd, weight, bias, wanted = rest
    eps = _saved_eps(x, list(range(-len(shape), 0)), rstd)
    return _gradients(partial(_layer_norm, shape=shape, eps=eps), (x, weight, bias), wanted, grad)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, eps: Any
) -> Tensor:
    shape = [-1] + [1] * (x.dim() - 2)
    if training:
        normalized = _standardize(_widened(x), [0, *range(2, x.dim())], eps)
    else:
        normalized = (x - mean.reshape(shape)) * (var.reshape(shape) + eps).rsqrt()
    return _affine(normalized, weight, bias, shape).to(x.dtype)


_BATCH_NORMS = """
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats cudnn_batch_norm
    miopen_batch_norm _batch_norm_with_update _batch_norm_no_update
"""


@differentiable_form(_BATCH_NORMS, replaces="forward", takes_op=True)
def batch_norm(op: OpOverload, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    # The kernel also updates the running statistics, once.
    others = op(*detached(x, weight, bias, *rest))[1:]
    given = dict(zip(argument_names(op)[3:], rest))
    training = given.get("training", op is aten._batch_norm_with_update.default)
    mean, var = given.get("running_mean"), given.get("running_var")
    return _batch_norm(x, weight, bias, mean, var, training, rest[-1]), *others


@differentiable_form("native_batch_norm_backward", replaces="all")
def batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    mean, var, _, rstd, training, eps, wanted = rest
    zeros = (rstd if training else var).new_zeros(x.shape[1])
    inputs = x, zeros + 1 if weight is None else weight, zeros
    forward = partial(_batch_norm, mean=mean, var=var, training=training, eps=eps)
    return _gradients(forward, inputs, wanted, grad)


@differentiable_form("cudnn_batch_norm_backward miopen_batch_norm_backward", replaces="all")
def training_backward(x: Tensor, grad: Tensor, *rest: Any) -> Any:
    return batch_norm_backward(grad, x, *rest[:5], True, rest[5], [True] * 3)


@differentiable_form("batch_norm_backward", replaces="all")
def consolidated_backward(*arguments: Any) -> Any:
    return batch_norm_backward(*arguments[:-1])


@differentiable_form("native_group_norm", replaces="forward")
def group_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    checked, mean, _ = torch.native_group_norm(*detached(x, weight, bias, *rest))
    count, channels, area, groups, eps = rest
    grouped = _widened(x).reshape(count, groups, channels // groups * area)
    normalized = _standardize(grouped, [2], eps).reshape(count, channels, area)
    output = _affine(normalized, weight, bias, (-1, 1)).reshape(x.shape).to(checked.dtype)
    # Unlike the other normalizations, this one lets its statistics be differentiated.
    variance, average = torch.var_mean(grouped, 2, correction=0)
    return output, average.to(mean.dtype), (variance + eps).rsqrt().to(mean.dtype)


@decomposition("_weight_norm_interface")
@differentiable_form("_weight_norm_interface", replaces="all")
def weight_norm(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    wide = v.float() if v.dtype in (torch.float16, torch.bfloat16) else v
    others = [d for d in range(v.dim()) if d != dim % v.dim()]
    norm = torch.linalg.vector_norm(wide, 2, others, keepdim=True) if others else wide.abs()
    return (v * (g.reshape(norm.shape) / norm)).to(v.dtype), norm.reshape(g.shape)


decomposition("_weight_norm_interface_backward")(aten._weight_norm_differentiable_backward.default)
