"""Forward mode for sparse tensors, which torch lacks. Nearly all their operators are linear.

A tangent has its primal's layout. It may have other entries: `to_sparse` drops the zeros of a
primal, but a zero can have a derivative.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchext import _torch
from torchext._torch import OpOverload
from torchext.core import operators, trees
from torchext.core.transformed import is_differentiable

# Gets the operator, its primal arguments, and a tangent or None for each tensor among them.
Rule = Callable[[OpOverload, Sequence[Any], Sequence[Any]], Tensor | None]

# The tangents of which `values()` gave a copy, with their primal's version at that time.
_copied_at = WeakIdKeyDictionary()


def check_unwritten(primal: Tensor, tangent: Tensor) -> None:
    version = _copied_at.get(tangent) if is_sparse(primal) else None
    if version is not None and version != _torch.version_of(primal):
        raise RuntimeError(
            "jvp: the values() of a sparse tensor were written, and its tangent has other entries "
            "and cannot follow. Make a new sparse tensor from the new values."
        )


def is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout in _LAYOUTS


_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_LAYOUTS = (torch.sparse_coo, torch.sparse_csc, torch.sparse_bsc, *_BY_ROWS)


def _coalesced(x: Tensor) -> Tensor:
    return x.coalesce() if x.is_sparse else x


def _pattern(x: Tensor) -> tuple[Tensor, ...]:
    if x.is_sparse:
        return (_torch.raw_indices(x),)
    if x.layout in _BY_ROWS:
        return x.crow_indices(), x.col_indices()
    return x.ccol_indices(), x.row_indices()


def _with_values(like: Tensor, values: Tensor) -> Tensor:
    options: dict[str, Any] = {"check_invariants": False, "size": like.shape}
    if like.is_sparse:
        return torch.sparse_coo_tensor(
            _torch.raw_indices(like), values, is_coalesced=like.is_coalesced(), **options
        )
    compressed, plain = _pattern(like)
    return torch.sparse_compressed_tensor(compressed, plain, values, layout=like.layout, **options)


def _zeros_like(x: Tensor) -> Tensor:
    if not is_sparse(x):
        return torch.zeros_like(x)
    values = _torch.raw_values(x) if x.is_sparse else x.detach().values()
    return _with_values(x, torch.zeros_like(values))


def _has_pattern_of(x: Tensor, places: Tensor) -> bool:
    ready = not x.is_sparse or x.is_coalesced()
    return ready and all(map(torch.equal, _pattern(x), _pattern(places)))


def _values_at(x: Tensor, places: Tensor) -> Tensor:
    """The values of `x` where the coalesced `places` has entries."""
    x = _coalesced(x)
    if _has_pattern_of(x, places):
        return x.values()
    return (x if x.is_sparse else x.to_dense()).sparse_mask(places.detach()).values()


# ---- Rules


def _linear(op: OpOverload, primals: Sequence[Any], tangents: Sequence[Any]) -> Tensor:
    """The rule for an operator that is linear in all its floating-point tensors together."""
    leaves, structure = trees.flatten(primals)
    given = [
        t if t is not None else _zeros_like(x) if is_differentiable(x) else x
        for x, t in zip(leaves, trees.flatten(tangents)[0])
    ]
    return operators.call(op, trees.unflatten(structure, given))


def _with(primals: Sequence[Any], place: int, value: Any) -> list[Any]:
    return [value if i == place else x for i, x in enumerate(primals)]


def _total(terms: list[Tensor]) -> Tensor | None:
    return functools.reduce(operator.add, terms) if terms else None


def _product(op: OpOverload, primals: Sequence[Any], tangents: Sequence[Any]) -> Tensor | None:
    places = [i for i in (0, 1) if tangents[i] is not None]
    return _total([operators.call(op, _with(primals, i, tangents[i])) for i in places])


def _sum_and_product(
    op: OpOverload, primals: Sequence[Any], tangents: Sequence[Any]
) -> Tensor | None:
    terms = []
    if any(t is not None for t in tangents[1:3]):
        without = _with(primals, 0, _zeros_like(primals[0]))
        places = [i for i in (1, 2) if tangents[i] is not None]
        terms = [operators.call(op, _with(without, i, tangents[i])) for i in places]
    # With beta = 0, even a NaN in the addend is ignored.
    if tangents[0] is not None and (beta := primals[3]) != 0:
        shape = (*primals[1].shape[:-1], *primals[2].shape[1:][-1:])
        terms.append((tangents[0] if is_sparse(tangents[0]) else tangents[0].expand(shape)) * beta)
    return _total(terms)


def _quotient(op: OpOverload, primals: Sequence[Any], tangents: Sequence[Any]) -> Tensor | None:
    (top, bottom), terms = primals, []
    if tangents[0] is not None:
        terms.append(tangents[0] / bottom)
    if tangents[1] is not None:
        terms.append(top * (-tangents[1] / bottom / bottom))
    return _total(terms)


def _masked(op: OpOverload, primals: Sequence[Any], tangents: Sequence[Any]) -> Tensor | None:
    if tangents[0] is None:
        return None
    return operators.call(op, _with(primals, 0, tangents[0]))


def _values(op: OpOverload, primals: Sequence[Any], tangents: Sequence[Any]) -> Tensor:
    matrix, tangent = primals[0], tangents[0]
    if not _has_pattern_of(tangent, matrix):
        _copied_at.setdefault(tangent, _torch.version_of(matrix))
    return _values_at(tangent, matrix)


def _compress(op: OpOverload, primals: Sequence[Any], tangents: Sequence[Any]) -> Tensor:
    if is_sparse(primals[0]):
        return _linear(op, primals, tangents)
    # With every entry, since the tangent's zeros may have derivatives too.
    everywhere = operators.call(op, _with(primals, 0, torch.ones_like(primals[0])))
    return tangents[0].sparse_mask(everywhere)


def _pointwise(op: OpOverload, primals: Sequence[Any], tangents: Sequence[Any]) -> Tensor | None:
    tangent = _coalesced(tangents[0])
    values = _torch.make_dual(_values_at(primals[0], tangent), tangent.values(), 0)
    pushed = _torch.unpack_dual(operators.call(op, _with(primals, 0, values)), 0)[1]
    return None if pushed is None else _with_values(tangent, pushed)


_FAMILIES: dict[Rule, str] = {
    _linear: """clone neg t transpose permute unsqueeze select index_select narrow_copy cat stack
        add sub sum _sparse_sum _sparse_sum_backward _to_copy _to_dense _coalesce _conj_physical
        _sparse_broadcast_to _sparse_coo_tensor_with_dims_and_tensors sparse_compressed_tensor""",
    _product: "mul mm mv bmm hspmm _sparse_sparse_matmul",
    _sum_and_product: "addmm addmv _sparse_addmm sparse_sampled_addmm",
    _masked: "sparse_mask _sparse_mask_projection",
    _values: "values",
    _compress: "_to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc",
}
_RULES = {f"aten::{name}": rule for rule, names in _FAMILIES.items() for name in names.split()}
_MAKERS = ("aten::_sparse_coo_tensor_with_dims_and_tensors", "aten::sparse_compressed_tensor")


def rule_for(op: OpOverload, leaves: Sequence[Any]) -> Rule | None:
    """None if the call has nothing to do with sparse tensors, or is not known to be linear."""
    name = _torch.schema_of(op).name
    rule = _RULES.get(name)
    if not (any(map(is_sparse, leaves)) or rule is _compress or name in _MAKERS):
        return None
    if op is torch.ops.aten.div.Tensor:
        return _quotient
    unary = sum(isinstance(x, Tensor) for x in leaves) == 1 and is_sparse(leaves[0])
    return rule or (_pointwise if unary and torch.Tag.pointwise in op.tags else None)


def call(op: OpOverload, rule: Rule, primals: Sequence[Any], tangents: Sequence[Any]) -> Tensor:
    result = operators.call(op, primals)
    tangent = rule(op, primals, tangents) if is_differentiable(result) else None
    if tangent is None:
        return result
    dual = _torch.make_dual(result, tangent.to(result.dtype), 0)
    # Unless it is a view by nature, it must not stay one of `result`.
    return dual if is_sparse(result) or op.is_view else dual.clone()
