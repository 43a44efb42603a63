"""Linear algebra. Most of it already takes a stack of matrices."""

from typing import Any

import torch
from torch import Tensor

from torchext.core.native import C
from torchext.rules import support
from torchext.rules.registry import Function, decomposition, rule
from torchext.rules.support import Call, Shared, aten, flatten_examples, pad_rank


def _aligned(call: Call, cores: tuple[int, ...]) -> list[Any]:
    """Batches the first arguments, each a stack of tensors of rank `cores[i]`, for broadcasting."""
    args = list(call.args)
    given = [(i, core) for i, core in enumerate(cores) if args[i] is not None]
    for i, core in given:
        call.check_rank(i, core)
    stack_rank = max(call.rank(i) - core for i, core in given)
    for i, core in given:
        args[i] = pad_rank(call.batched(i), stack_rank + core)
    return args


def _unless_omitted(result: Tensor) -> Any:
    # torch returns an empty vector for a factor that was not asked for.
    return Shared(result) if result.shape == (0,) else result


def stacks(*cores: int) -> Function:
    return lambda call, *_: support.map_results(_unless_omitted, call.run(_aligned(call, cores)))


rule("""
    linalg_cholesky_ex cholesky cholesky_inverse linalg_inv_ex linalg_qr geqrf
    linalg_lu linalg_lu_factor_ex linalg_ldl_factor_ex linalg_eig _linalg_eigvals _linalg_eigh
    _linalg_svd _linalg_det _linalg_slogdet linalg_matrix_sqrth linalg_polar
""")(stacks(2))
rule("cholesky_solve _cholesky_solve_helper linalg_solve_triangular triangular_solve")(stacks(2, 2))
rule("_cdist_forward _euclidean_dist")(stacks(2, 2))
rule("linalg_householder_product lu_unpack")(stacks(2, 1))
rule("linalg_lu_solve linalg_ldl_solve ormqr")(stacks(2, 1, 2))
rule("linalg_pinv.atol_rtol_tensor")(stacks(2, 0, 0))


@decomposition("linalg_svdvals")
def singular_values(self: Tensor, driver: str | None) -> Tensor:
    # torch computes the vectors for any wrapper, and then one example's inf raises for them all.
    return aten._linalg_svd(self, False, any(C.derivatives_of([self])), driver=driver)[1]


@rule("linalg_matrix_exp")
def matrix_exp(call: Call, self: Tensor) -> Tensor:
    call.check_rank(0, 2)
    return call.run((self.contiguous(),))  # The kernel views its input as one flat stack.


def _is_vector_case(call: Call) -> bool:
    a, b = call.batched(0), call.batched(1)
    return b.dim() == 2 or b.shape == a.shape[:-1]


@rule("_linalg_solve_ex")
def solve(call: Call, *_: Any) -> Any:
    # torch guesses from the shapes whether b holds vectors, and the batch could mislead it.
    call.check_rank(0, 2)
    call.check_rank(1, 1)
    a, b, vectors = call.batched(0), call.batched(1), _is_vector_case(call)
    b = b.unsqueeze(-1) if vectors else b
    rank = max(a.dim(), b.dim()) - 1
    x, lu, pivots, info = call.run((pad_rank(a, rank), pad_rank(b, rank), *call.args[2:]))
    x = x.squeeze(-1) if vectors else x
    return x, lu.reshape(a.shape), pivots.reshape(a.shape[:-1]), info.reshape(a.shape[:-2])


def _gelsy_by_gelsd(call: Call, a: Tensor, b: Tensor, rcond: Any) -> tuple[Tensor, ...]:
    """`gelsy` starts from leftover pivots, such as another example's, and then misses a rank.

    `gelsd` has the same solution, but raises for the whole stack if it meets a NaN or inf.
    """
    in_a, in_b = a.isfinite(), b.isfinite()
    x, _, rank, values = call.run((a.where(in_a, 0), b.where(in_b, 0), rcond, "gelsd"))
    finite = in_a.all((-2, -1), keepdim=True) & in_b.all(-2, keepdim=True)
    omitted = [values.new_empty(0) for _ in range(2)]
    return x * torch.where(finite, 1, values.new_full((), torch.nan)), omitted[0], rank, omitted[1]


@rule("linalg_lstsq")
def lstsq(call: Call, a: Tensor, b: Tensor, rcond: Any, driver: Any) -> Any:
    call.check_rank(0, 2)
    a, b, vectors = call.batched(0), call.batched(1), _is_vector_case(call)
    b = pad_rank(b.unsqueeze(-1), a.dim() - 1) if vectors else b
    if a.is_cpu and driver in (None, "gelsy"):
        x, *rest = _gelsy_by_gelsd(call, a, b, rcond)
    else:
        x, *rest = call.run((a, b, rcond, driver))
    # One matrix of low rank costs the whole stack its residuals, but not the other examples.
    lost = a.shape[-2] > a.shape[-1] and driver in ("gelsd", "gelss") and rest[0].shape == (0,)
    if lost and flatten_examples(rest[1] == a.shape[-1]).all(1).any():
        return NotImplemented
    return x.squeeze(-1) if vectors else x, *map(_unless_omitted, rest)


@rule("linalg_cross")
def cross(call: Call, a: Tensor, b: Tensor, dim: int) -> Any:
    call.check_rank(0, max(dim + 1, -dim))
    call.check_rank(1, call.rank(0), call.rank(0))
    return call.run((call.batched(0), call.batched(1), dim + (dim >= 0)))


@rule("diag_embed")
def diag_embed(call: Call, self: Tensor, offset: int, *dims: int) -> Any:
    call.check_rank(0, max(1, *(max(dim, -dim - 1) for dim in dims)))
    return call.run((self, offset, *(dim + (dim >= 0) for dim in dims)))


@rule("_cdist_backward")
def cdist_backward(call: Call, *_: Any) -> Any:
    grad, x1, x2, p, distances = call.all_batched()
    stack = distances.shape[:-2]
    x1, x2 = (pad_rank(x, distances.dim() - 1).expand(*stack, *x.shape[-2:]) for x in (x1, x2))
    grad, x1, x2, distances = (x.contiguous() for x in (grad, x1, x2, distances))
    return call.run((grad, x1, x2, p, distances))


decomposition("block_diag dist conv_tbc _chunk_cat", takes_op=True)(support.run_kernel)


@decomposition("trace")
def trace(self: Tensor) -> Tensor:
    if self.dim() != 2:
        raise RuntimeError(f"trace: expected a matrix, but got {self.dim()} dimensions")
    return self.diagonal().sum()


@decomposition("vdot")
def vdot(self: Tensor, other: Tensor) -> Tensor:
    return torch.dot(self.conj(), other)


@decomposition("addr")
def addr(self: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    if self.dtype == left.dtype == right.dtype == torch.bool:
        beta, alpha = bool(beta), bool(alpha)  # An integer would promote the result.
    outer = torch.outer(left, right) * alpha
    # With beta = 0, even a NaN in `self` is ignored.
    kept = self * beta if beta else self.masked_fill(self.new_ones((), dtype=torch.bool), 0)
    return kept.expand_as(outer) + outer


@decomposition("addbmm")
def addbmm(self: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    if left.dim() != 3 or right.dim() != 3 or left.shape[::2] != right.shape[:2]:
        raise RuntimeError(f"addbmm: shapes {list(left.shape)} and {list(right.shape)} do not fit")
    rows, columns = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    return torch.addmm(self, rows, columns, beta=beta, alpha=alpha)


@decomposition("_addmm_activation")
def addmm_activation(
    self: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any, gelu: bool
) -> Tensor:
    product = torch.addmm(self, a, b, beta=beta, alpha=alpha)
    if not gelu:
        return product.relu()
    return torch.nn.functional.gelu(product, approximate="tanh" if self.is_cuda else "none")


@decomposition("_trilinear")
def trilinear(*arguments: Any) -> Tensor:
    factors, added, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = factors[0].dim() + len(added[0])
    operands: list[Any] = []
    for factor, missing in zip(factors, added):
        present = [d for d in range(rank) if d not in missing and d - rank not in missing]
        operands += [factor, present]
    return torch.einsum(*operands, [d for d in range(rank) if d not in summed])


@decomposition("renorm")
def renorm(self: Tensor, p: Any, dim: int, maxnorm: Any) -> Tensor:
    if self.dim() < 2 or p <= 0 or maxnorm < 0:
        raise RuntimeError("renorm: needs at least 2 dimensions, p > 0 and maxnorm >= 0")
    self.size(dim)  # Raises if `dim` is out of range.
    others = [d for d in range(self.dim()) if d != dim % self.dim()]
    norm = torch.linalg.vector_norm(self, p, others, keepdim=True)
    return self * torch.where(norm > maxnorm, maxnorm / (norm + 1e-7), 1)


@decomposition("_pdist_forward")
def pdist(self: Tensor, p: float) -> Tensor:
    first, second = torch.triu_indices(len(self), len(self), 1, device=self.device)
    return torch.linalg.vector_norm(self[first] - self[second], p, dim=-1)
