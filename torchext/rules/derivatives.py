"""Forms of operators whose derivatives torch lacks or gets wrong, made of ones that it gets right.

The usual fault is a formula that uses a saved result, such as a mean or an LU factorization, which
has no derivative of its own. The first derivative is then right and the second silently wrong.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext.rules.linalg import pdist
from torchext.rules.registry import differentiable_form
from torchext.rules.support import aten
from torchext.transforms.autograd.tangents import tangent_from_backward
from torchext.transforms.reverse import vjp

# ---- Distances


@differentiable_form("_cdist_forward", replaces="forward")
def cdist(x1: Tensor, x2: Tensor, p: float, _: Any = None) -> Tensor:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)


@differentiable_form("_cdist_backward", replaces="all")
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, _: Tensor) -> Tensor:
    x1 = x1.expand(*grad.shape[:-2], *x1.shape[-2:])
    return vjp(lambda x: cdist(x, x2, p), x1)[1](grad)[0]


@differentiable_form("linalg_vector_norm", replaces="forward")
def vector_norm(x: Tensor, order: Any, dim: Any, keepdim: bool, dtype: Any) -> Any:
    # The norm of nothing is a constant, and torch's formula divides by it.
    if x.numel():
        return NotImplemented
    return torch.linalg.vector_norm(x.detach(), order, dim, keepdim, dtype=dtype)


@differentiable_form("norm.Scalar norm.ScalarOpt_dtype", replaces="forward")
def whole_norm(x: Tensor, order: Any, dtype: torch.dtype | None = None) -> Any:
    # torch's tangent keeps the dimensions that the result has lost.
    return torch.linalg.vector_norm(x, 2 if order is None else order, dtype=dtype)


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
    """The determinant of at most three rows, as a polynomial."""
    size = a.shape[-1]
    if size < 2:
        return a.diagonal(0, -2, -1).prod(-1)
    if size == 2:
        return a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]
    return (a[..., 0, :] * torch.linalg.cross(a[..., 1, :], a[..., 2, :])).sum(-1)


@differentiable_form("_linalg_det", replaces="all")
def det(a: Tensor) -> tuple[Tensor, ...]:
    """Smooth at singular matrices and repeated singular values, unlike torch's formulas."""
    value, lu, pivots = aten._linalg_det(a.detach())
    large = a.shape[-1] - 3
    if large <= 0:
        smooth = _small_det(a)
    else:
        # Rotated so that the three smallest singular values are last. Those go to the polynomial,
        # and only the rest are divided by. With a fourth zero, three derivatives vanish too.
        u, singular, vh = torch.linalg.svd(a.detach().nan_to_num(0, 0, 0))
        rotated = u.mH @ a @ vh.mH
        usable = singular[..., large - 1] > singular[..., 0] * torch.finfo(singular.dtype).eps
        identity = torch.eye(large, dtype=a.dtype, device=a.device)
        corner = torch.where(usable[..., None, None], rotated[..., :large, :large], identity)
        lower, upper = rotated[..., large:, :large], rotated[..., :large, large:]
        rest = lower @ torch.linalg.inv_ex(corner).inverse @ upper
        pivot_product = torch.linalg.lu_factor_ex(corner).LU.diagonal(0, -2, -1).prod(-1)
        scale = torch.linalg.det(u @ vh) * usable
        smooth = scale * pivot_product * _small_det(rotated[..., large:, large:] - rest)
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


@differentiable_form("triangular_solve", replaces="forward")
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Any:
    matrix = a.mT if transpose else a
    x = torch.linalg.solve_triangular(matrix, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone()


@differentiable_form("linalg_householder_product", replaces="all")
def householder_product(a: Tensor, tau: Tensor) -> Any:
    torch.linalg.householder_product(a.detach(), tau.detach())  # Checks the arguments.
    if not tau.shape[-1]:
        return NotImplemented
    identity = torch.eye(*a.shape[-2:], dtype=a.dtype, device=a.device)
    vectors, product = a.tril(-1) + identity, identity
    for i in reversed(range(tau.shape[-1])):
        v = vectors[..., i : i + 1]
        product = product - tau[..., i, None, None] * v * (v.mH @ product)
    return product


@differentiable_form("_linalg_eigh", replaces="own_tangent")
def eigh(a: Tensor, triangle: str, with_vectors: bool) -> Any:
    # torch's tangent divides by zero on the diagonal and then overwrites it, which gives NaN in
    # a later backward. Its backward does not.
    if a.is_complex():
        return NotImplemented
    return tangent_from_backward("aten::_linalg_eigh", (a, triangle, with_vectors))


# ---- Products, whose tangents torch computes by dividing, with a patch for a single zero


@differentiable_form("cumprod", replaces="forward")
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Any:
    if not x.dim() or x.size(dim) < 2:
        return NotImplemented
    x, size, reach = x.to(dtype or x.dtype), x.size(dim), 1
    while reach < size:
        done, rest = x.split([reach, size - reach], dim)
        x, reach = torch.cat([done, rest * x.narrow(dim, 0, size - reach)], dim), 2 * reach
    return x


@differentiable_form("prod.dim_int", replaces="forward")
def prod_along(x: Tensor, dim: int, keepdim: bool, dtype: torch.dtype | None) -> Any:
    if not x.dim() or x.size(dim) < 2:
        return NotImplemented
    x = x.to(dtype or x.dtype)
    while (size := x.size(dim)) > 1:
        first, second, odd = x.split([size // 2, size // 2, size % 2], dim)
        x = torch.cat([first * second, odd], dim)
    return x if keepdim else x.squeeze(dim)


differentiable_form("prod", replaces="forward")(
    lambda x, dtype: prod_along(x.flatten(), 0, False, dtype)
)


@differentiable_form("scatter_reduce.two", replaces="forward")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool
) -> Any:
    """torch gives a product no tangent at all. This one is exact to the second order at zeros."""
    if how != "prod":
        return NotImplemented
    if source.dim() == index.dim():
        source = source[tuple(slice(size) for size in index.shape)]

    def total(own: Tensor, scattered: Tensor) -> Tensor:
        return own.scatter_add(dim, index, scattered)

    if not include_self:
        x = x.masked_fill(total(torch.zeros_like(x), torch.ones_like(source)) != 0, 1)
    factors = [torch.where(each == 0, 1, each) for each in (x, source)]
    zeros = [torch.where(each == 0, each, 0) for each in (x, source)]
    value = factors[0].detach().scatter_reduce(dim, index, factors[1].detach(), "prod")
    growth = total(*((each / each.detach()).log() for each in factors)).exp()
    count, single = total((x == 0).long(), (source == 0).long()), total(*zeros)
    pair = (single * single - total(*(each * each for each in zeros))) / 2
    unless_single = torch.where(count == 2, pair, (count == 0).to(x.dtype))
    return value * growth * torch.where(count == 1, single, unless_single)


# ---- Activations


@differentiable_form("glu", replaces="forward")
def glu(x: Tensor, dim: int) -> Any:
    if not x.dim() or x.size(dim) % 2 or not x.size(dim):
        return NotImplemented
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@differentiable_form("hardsigmoid_backward", replaces="all")
def hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.where((x > -3) & (x < 3), grad / 6, 0)


@differentiable_form("_safe_softmax", replaces="forward")
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    hidden = x.isneginf().all(dim, keepdim=True)
    return x.masked_fill(hidden, 0).softmax(dim, dtype=dtype).masked_fill(hidden, 0)


@differentiable_form("logaddexp", replaces="all")
def logaddexp(a: Tensor, b: Tensor) -> Any:
    if a.is_complex() or b.is_complex():
        return NotImplemented
    # torch's formula overflows where one term is -inf, as a masked one is.
    value = torch.logaddexp(a.detach(), b.detach())
    finite = value.isfinite()
    shares = [torch.where(finite, each - value, 0).exp() for each in (a, b)]
    change = (shares[0] + shares[1]).log()
    return torch.where(value.isposinf(), torch.maximum(a, b), value + (change - change.detach()))


# ---- What the Functionalize pass emits


@differentiable_form("copy", replaces="all")
def copy(x: Tensor, source: Tensor, _: bool) -> Tensor:
    # Unlike a clone of the source, this is laid out as `x` is.
    never = torch.zeros((), dtype=torch.bool, device=x.device)
    return torch.where(never, x, source.to(x.device, x.dtype).expand_as(x))


# ---- Losses


@differentiable_form("torch_nn::_linear_cross_entropy_batch_chunked", replaces="all")
def linear_cross_entropy(
    x: Tensor, matrix: Tensor, target: Tensor, bias: Any, weight: Any, reduction: str, *rest: Any
) -> tuple[Tensor, ...]:
    """The operator computes its gradients ahead, for whatever requires grad at one level only."""
    ignore_index, smoothing = rest[:2]
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": smoothing}
    loss = F.cross_entropy(F.linear(x, matrix, bias), target, weight, **options)
    return loss, *[x.new_empty(0)] * 3


@differentiable_form("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction", replaces="all")
def linear_cross_entropies(*arguments: Any) -> Tensor:
    return linear_cross_entropy(*arguments[:5], "none", arguments[5], 0.0)[0]
