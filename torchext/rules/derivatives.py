"""Forms of operators whose derivatives torch lacks or gets wrong, made of ones that it gets right.

The usual fault is a formula that uses a saved result, such as a mean or an LU factorization, which
has no derivative of its own. The first derivative is then right and the second silently wrong.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext.rules.linalg import pdist, weight_norm
from torchext.rules.registry import differentiable_form
from torchext.rules.support import aten
from torchext.transforms.reverse import vjp


def gradients(function: Callable[..., Tensor], inputs: Any, wanted: Any, grad: Tensor) -> Any:
    """The gradient of `function(*inputs)` for each wanted input, and None for the others."""
    chosen = [i for i, x in enumerate(inputs) if wanted[i] and x is not None]

    def of_chosen(*values: Tensor) -> Tensor:
        given = dict(zip(chosen, values))
        return function(*(given.get(i, x) for i, x in enumerate(inputs)))

    found = dict(zip(chosen, vjp(of_chosen, *(inputs[i] for i in chosen))[1](grad))) if chosen else {}
    return tuple(found.get(i) for i in range(len(inputs)))


# ---- Normalization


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
    grad: Tensor, x: Tensor, shape: Any, mean: Tensor, rstd: Tensor, weight: Any, bias: Any, wanted: Any
) -> Any:
    eps = _saved_eps(x, list(range(-len(shape), 0)), rstd)
    return gradients(lambda x, w, b: _layer_norm(x, shape, w, b, eps), (x, weight, bias), wanted, grad)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, eps: Any) -> Tensor:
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
        return _batch_norm(x, weight, bias, *arrange(*rest[:-2]), rest[-1]), *others


for _name in ("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm"):
    _batch_norm_form(_name, getattr(aten, _name).default, lambda *given: given)
_batch_norm_form(
    "_native_batch_norm_legit.no_stats",
    aten._native_batch_norm_legit.no_stats,
    lambda training: (None, None, training),
)
_batch_norm_form(
    "_batch_norm_with_update", aten._batch_norm_with_update.default, lambda *stats: (*stats, True)
)


@differentiable_form("native_batch_norm_backward", replaces="all")
def batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, mean: Any, var: Any, *rest: Any) -> Any:
    _, rstd, training, eps, wanted = rest
    zeros = (rstd if training else var).new_zeros(x.shape[1])
    inputs = x, zeros + 1 if weight is None else weight, zeros
    return gradients(lambda *xs: _batch_norm(*xs, mean, var, training, eps), inputs, wanted, grad)


@differentiable_form("native_group_norm", replaces="forward")
def group_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    statistics = torch.native_group_norm(*_constants(x, weight, bias, *rest))[1:]
    count, channels, area, groups, eps = rest
    grouped = _widened(x).reshape(count, groups, channels // groups * area)
    normalized = _standardize(grouped, [2], eps).reshape(count, channels, area)
    return _affine(normalized, weight, bias, (-1, 1)).reshape(x.shape).to(x.dtype), *statistics


differentiable_form("_weight_norm_interface", replaces="all")(weight_norm)


# ---- Distances


@differentiable_form("_cdist_forward", replaces="forward")
def cdist(x1: Tensor, x2: Tensor, p: float, _: Any = None) -> Tensor:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)


@differentiable_form("_cdist_backward", replaces="all")
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, _: Tensor) -> Tensor:
    x1 = x1.expand(*grad.shape[:-2], *x1.shape[-2:])
    return vjp(lambda x: cdist(x, x2, p), x1)[1](grad)[0]


differentiable_form("_pdist_forward", replaces="all")(pdist)


# ---- Linear algebra


@differentiable_form("_linalg_slogdet", replaces="forward")
def slogdet(a: Tensor) -> tuple[Tensor, ...]:
    sign, _, lu, pivots = aten._linalg_slogdet(a.detach())
    diagonal = torch.linalg.lu_factor_ex(a).LU.diagonal(0, -2, -1)
    if a.is_complex():
        sign = sign * (diagonal.sgn() / diagonal.detach().sgn()).prod(-1)
    return sign, diagonal.abs().log().sum(-1), lu, pivots


def _small_det(a: Tensor) -> Tensor:
    """As a polynomial, for at most three rows."""
    size = a.shape[-1]
    if size < 2:
        return a.diagonal(0, -2, -1).prod(-1)
    if size == 2:
        return a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]
    return (a[..., 0, :] * torch.linalg.cross(a[..., 1, :], a[..., 2, :])).sum(-1)


@differentiable_form("_linalg_det", replaces="all")
def det(a: Tensor) -> tuple[Tensor, ...]:
    """Smooth at singular matrices and at repeated singular values, where torch's formulas are not."""
    value, lu, pivots = aten._linalg_det(a.detach())
    large = a.shape[-1] - 3
    if large <= 0:
        smooth = _small_det(a)
    else:
        # Turned so that the three smallest singular values are last. Those go to the polynomial,
        # and only the rest are divided by. With a fourth zero, three derivatives vanish too.
        u, singular, vh = torch.linalg.svd(a.detach().nan_to_num(0, 0, 0))
        turned = u.mH @ a @ vh.mH
        usable = singular[..., large - 1] > singular[..., 0] * torch.finfo(singular.dtype).eps
        identity = torch.eye(large, dtype=a.dtype, device=a.device)
        corner = torch.where(usable[..., None, None], turned[..., :large, :large], identity)
        rest = turned[..., large:, :large] @ torch.linalg.inv(corner) @ turned[..., :large, large:]
        pivot_product = torch.linalg.lu_factor_ex(corner).LU.diagonal(0, -2, -1).prod(-1)
        scale = torch.linalg.det(u @ vh) * usable
        smooth = scale * pivot_product * _small_det(turned[..., large:, large:] - rest)
    change = torch.where(smooth.isfinite(), smooth - smooth.detach(), smooth)
    return value + change, lu, pivots


@differentiable_form("cholesky_inverse", replaces="all")
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse = torch.linalg.solve_triangular(factor, identity, upper=upper)
    return inverse @ inverse.mH if upper else inverse.mH @ inverse


@differentiable_form("_linalg_solve_ex", replaces="forward")
def solve(a: Tensor, b: Tensor, left: bool, check_errors: bool) -> tuple[Tensor, ...]:
    others = aten._linalg_solve_ex(a.detach(), b.detach(), left=left, check_errors=check_errors)[1:]
    vectors = b.dim() == 1 or b.shape == a.shape[:-1]
    lu, pivots, _ = torch.linalg.lu_factor_ex(a)
    x = torch.linalg.lu_solve(lu, pivots, b.unsqueeze(-1) if vectors else b, left=left)
    return x.squeeze(-1) if vectors else x, *others
