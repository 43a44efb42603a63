"""Per-example gradients of a shared weight, kept as the products that they are.

For a linear map such a gradient is `left.T @ right`, a sum over the few rows that one example
has. Its norm and any weighted sum over the batch follow from the factors, at the cost of a plain
gradient. `Deferred` is the physical value of such a gradient. It follows views, casts and sums, and
builds itself when any other operator wants it.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchext.transforms.value import trees

aten = torch.ops.aten

# Elements of scratch space that computing norms may take at a time.
_SCRATCH = 1 << 19


class Term(NamedTuple):
    """`left.mT @ right` for each example. A factor is B,K,N; or B,K of ids, for one-hot rows."""

    left: Tensor
    right: Tensor


def _is_ids(factor: Tensor) -> bool:
    return factor.dim() == 2


def _merged(terms: Sequence[Term]) -> list[Term]:
    """Terms of one kind are one term with more rows."""
    kinds: dict[Any, list[Term]] = {}
    for term in terms:
        kinds.setdefault((term.left.dtype, term.right.dtype), []).append(term)
    return [
        same[0] if len(same) == 1 else Term(*(torch.cat(side, 1) for side in zip(*same)))
        for same in kinds.values()
    ]


def _as(term: Term, dtype: torch.dtype) -> Term:
    return Term(*(x if _is_ids(x) else x.to(dtype) for x in term))


def _sum_of_products(terms: Sequence[Term], rows: int, columns: int) -> Tensor:
    dense = [term for term in terms if not any(map(_is_ids, term))]
    total = None
    for left, right in dense:
        product = left.mT * right if left.shape[1] == 1 else left.mT @ right
        total = product if total is None else total.add_(product)
    for left, right in (term for term in terms if any(map(_is_ids, term))):
        ids, values = (left, right) if _is_ids(left) else (right, left)
        total = values.new_zeros(len(values), rows, columns) if total is None else total
        target = total if _is_ids(left) else total.mT
        target.scatter_add_(1, ids[..., None].expand_as(values), values)
    assert total is not None
    return total


def _overlaps(one: Tensor, other: Tensor) -> Tensor:
    """The inner product of each row of one factor with each row of another."""
    if _is_ids(one):
        return one[:, :, None] == other[:, None, :] if _is_ids(other) else _overlaps(other, one).mT
    if _is_ids(other):
        return one.gather(2, other[:, None, :].expand(-1, one.shape[1], -1))
    return one @ other.mT


@dataclass
class _Memory:
    """What a `Deferred` shares with its views, so that a write through one is seen by all."""

    # B,rows,columns, once any of them has been built.
    matrices: Tensor | None = None


class Deferred(Tensor):
    """A batch of `rows` by `columns` matrices, each a sum of terms, viewed in any shape."""

    # So that a backward pass that deferred nothing need not look for any.
    alive: ClassVar[weakref.WeakValueDictionary[int, "Deferred"]] = weakref.WeakValueDictionary()
    terms: list[Term]
    matrix: tuple[int, int]
    memory: _Memory
    # Whether our matrices are the transposes of the memory's.
    flipped: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, terms: list[Term], matrix: tuple[int, int], shape: Sequence[int], dtype: Any
    ) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=terms[0].left.device)
        self.terms, self.matrix, self.memory, self.flipped = terms, matrix, _Memory(), False
        cls.alive[id(self)] = self
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.build())

    @property
    def is_built(self) -> bool:
        return self.memory.matrices is not None

    def build(self) -> Tensor:
        memory = self.memory
        if memory.matrices is None:
            with torch._C._DisableAutocast():
                terms = [_as(term, self.dtype) for term in _merged(self.terms)]
                built = _sum_of_products(terms, *self.matrix).contiguous()
            memory.matrices = built.mT if self.flipped else built
        self.terms = []
        return (memory.matrices.mT if self.flipped else memory.matrices).reshape(self.shape)

    def squared_norms(self, dtype: torch.dtype) -> Tensor | None:
        """For each example: from the factors' rows or by building it, whichever is cheaper.

        None if the rows cancel so nearly that rounding would decide. Then it must be built.
        """
        self.terms = _merged(self.terms)
        rows, columns = self.matrix
        length = sum(term.left.shape[1] for term in self.terms)
        width = sum(
            max(0 if _is_ids(t[side]) else self.matrix[side] for t in self.terms) for side in (0, 1)
        )
        from_factors = length * max(width, length) <= rows * columns
        step = max(1, _SCRATCH // max(length * length if from_factors else rows * columns, 1))
        parts = []
        for start in range(0, len(self), step):
            terms = [_as(Term(*(x[start : start + step] for x in t)), dtype) for t in self.terms]
            if from_factors:
                products = [
                    _overlaps(a.left, b.left) * _overlaps(a.right, b.right)
                    for a in terms
                    for b in terms
                ]
                flat = torch.cat([product.flatten(1) for product in products], 1)
                parts.append(flat.sum(1))
                if (
                    length > 1
                    and (parts[-1] < flat.abs().sum(1) * 1e4 * torch.finfo(dtype).eps).any()
                ):
                    return None
            else:
                built = _sum_of_products(terms, rows, columns)
                parts.append(torch.linalg.vector_norm(built, dim=(1, 2)).square())
        return torch.cat(parts)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Over the batch, which is then just more rows of one product."""
        terms = []
        for term in self.terms:
            factors = list(_as(term, weights.dtype))
            side = min((0, 1), key=lambda i: (_is_ids(factors[i]), self.matrix[i]))
            factors[side] = factors[side] * weights[:, None, None]
            terms.append(Term(*(x.flatten(0, 1)[None] for x in factors)))
        return _sum_of_products(terms, *self.matrix).contiguous().view(self.shape[1:])

    def _view(self, shape: Sequence[int], flip: bool) -> "Deferred":
        terms = [Term(right, left) for left, right in self.terms] if flip else self.terms
        view = Deferred(terms, self.matrix[::-1] if flip else self.matrix, shape, self.dtype)
        view.memory, view.flipped = self.memory, self.flipped != flip
        return view

    def _reshaped(self, shape: Sequence[int]) -> "Deferred | None":
        keeps_batch = len(shape) > 0 and shape[0] == len(self) and -1 not in shape
        return self._view(shape, flip=False) if keeps_batch else None

    def _permuted(self, order: Sequence[int]) -> "Deferred | None":
        order = [dim % self.dim() for dim in order]
        shape = [self.shape[dim] for dim in order]
        moved = [dim for dim in order[1:] if self.shape[dim] != 1]
        if order[0] == 0 and moved == sorted(moved):
            return self._reshaped(shape)
        if order[0] == 0 and [self.shape[dim] for dim in reversed(moved)] == list(self.matrix):
            return self._view(shape, flip=True)
        return None

    def _follow(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Deferred | None":
        if op is aten.add.Tensor:
            other = args[1]
            alike = isinstance(other, Deferred) and not other.is_built and not kwargs
            if alike and (other.matrix, other.shape, other.dtype) == (
                self.matrix,
                self.shape,
                self.dtype,
            ):
                return Deferred(self.terms + other.terms, self.matrix, self.shape, self.dtype)
        elif op is aten.transpose.int:
            order = list(range(self.dim()))
            order[args[1]], order[args[2]] = order[args[2]], order[args[1]]
            return self._permuted(order)
        elif op is aten.permute.default:
            return self._permuted(args[1])
        elif op in _RESHAPES:
            return self._reshaped(
                op(torch.empty(self.shape, device="meta"), *args[1:], **kwargs).shape
            )
        elif op is aten._to_copy.default:
            dtype = kwargs.get("dtype") or self.dtype
            if dtype.is_floating_point and kwargs.get("device") in (None, self.device):
                return Deferred(self.terms, self.matrix, self.shape, dtype)
        return None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(args[0], Deferred) and not args[0].is_built:
            result = args[0]._follow(op, args, kwargs)
            if result is not None:
                return result
        args, kwargs = trees.map_tensors(
            lambda x: x.build() if isinstance(x, Deferred) else x, (args, kwargs)
        )
        # Our strides are those of a contiguous tensor, and a transpose that is built has others.
        return (aten.reshape if op in _VIEWS else op)(*args, **kwargs)


_VIEWS = {aten.view.default, aten._unsafe_view.default}
_RESHAPES = {
    *_VIEWS,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.alias.default,
}
