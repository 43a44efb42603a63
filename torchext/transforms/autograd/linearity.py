"""Whether the backward of an `autograd.Function` is linear, told from the operators that it runs.

A Function whose inputs all examples share runs once. A backward pass after the `vmap` has only the
sum of the examples' gradients for it, which gives the loop's result only if its backward is linear.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from torchext import _torch
from torchext.core import trees
from torchext.core.native import C


class _Kind(enum.IntEnum):
    """How a tensor depends on the incoming gradient."""

    ZERO = enum.auto()
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    # Linear plus a constant, which may be zero.
    AFFINE = enum.auto()
    NONLINEAR = enum.auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BLANK = _names("zero zeros zeros_like new_zeros empty empty_like new_empty empty_strided")
_SHAPE_ONLY = _names("fill full_like ones_like new_full new_ones rand_like randn_like")
_SUMS = _names("""add sub rsub cat stack where masked_fill masked_scatter index_add index_copy
    index_put scatter scatter_add slice_scatter select_scatter complex lerp""")
_PRODUCTS = _names("mul mm bmm mv dot vdot linalg_cross")
_LINEAR_POINTWISE = _names("neg clone conj_physical _conj_physical positive deg2rad rad2deg ldexp")
# Pointwise operators, and those that also return indices, are nonlinear without an entry.
_NONLINEAR = _names("""amax amin aminmax max min median nanmedian norm linalg_vector_norm renorm
    std var std_mean var_mean prod cumprod logsumexp _softmax _log_softmax native_layer_norm
    native_group_norm native_batch_norm hardtanh bernoulli _foreach_norm""")
_TAKES_A_GRADIENT = _names("grad grad_out grad_output")


def _memory(tensor: Tensor) -> Any:
    plain = C.innermost(tensor)
    strided = plain.layout is torch.strided
    return StorageWeakRef(plain.untyped_storage()) if strided else id(plain)


class _Watcher(_torch.EagerDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, grads: Sequence[Tensor]) -> None:
        super().__init__()
        self._kinds = {_memory(grad): _Kind.LINEAR for grad in grads}
        # Whether Python has got a value that depends on the gradient, and may have acted on it.
        self.read = False
        # Whether it fills `.grad`, as a reentrant checkpoint does, and so must not run again.
        self.accumulates = False

    def kind_of(self, value: Any) -> _Kind:
        if isinstance(value, Tensor):
            return self._kinds.get(_memory(value), _Kind.CONSTANT)
        return _Kind.CONSTANT if value else _Kind.ZERO

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.accumulates |= isinstance(_torch.current_node(), _torch.AccumulateGrad)
        if not isinstance(op, _torch.OpOverload) or op.is_view:
            return result
        named = dict(zip((argument.name for argument in _torch.schema_of(op).arguments), args))
        named |= {name: x for name, x in (kwargs or {}).items() if name != "out"}
        outputs = trees.tensors_in(result)
        kind = self._kind_of_call(op, named, outputs)
        self.read |= kind >= _Kind.LINEAR and isinstance(result, int | float | complex)
        for output in outputs:
            # A write may be to a part of the memory, and leave the rest as it was.
            is_partial = _torch.schema_of(op).is_mutable and _torch.is_view(output)
            old = self.kind_of(output) if is_partial else kind
            self._kinds[_memory(output)] = _sum([old, kind])
        return result

    def _kind_of_call(self, op: Any, named: dict[str, Any], outputs: list[Tensor]) -> _Kind:
        name = op.overloadpacket.__name__.removesuffix("_")
        if name in _BLANK:
            return _Kind.ZERO
        if name == "copy":
            return self.kind_of(named["src"])
        if name in _SHAPE_ONLY or name == "scalar_tensor":
            return self.kind_of(named.get("value", named.get("fill_value", named.get("s", 1))))
        tensors = trees.tensors_in(list(named.values()))
        varying = [kind for kind in map(self.kind_of, tensors) if kind >= _Kind.LINEAR]
        if not varying:
            return _Kind.CONSTANT
        if _Kind.NONLINEAR in varying or name in _NONLINEAR or not all(map(_is_inexact, outputs)):
            return _Kind.NONLINEAR
        if name in _SUMS:
            terms = [x for x in tensors if _is_inexact(x)]
            numbers = [
                x for key in ("other", "value") if isinstance(x := named.get(key), float | int)
            ]
            return _sum([self.kind_of(term) for term in (*terms, *numbers)])
        if name in ("addcmul", "addcdiv"):
            left, right = self.kind_of(named["tensor1"]), self.kind_of(named["tensor2"])
            bent = right >= _Kind.LINEAR and (name == "addcdiv" or left >= _Kind.LINEAR)
            term = _Kind.NONLINEAR if bent else max(left, right)
            return _sum([self.kind_of(named["self"]), term])
        if name in _PRODUCTS:
            linear = len(varying) == 1
        elif name == "div":
            linear = self.kind_of(named["other"]) < _Kind.LINEAR and not named.get("rounding_mode")
        elif torch.Tag.pointwise in op.tags and name not in _LINEAR_POINTWISE:
            gradients = [named[key] for key in _TAKES_A_GRADIENT & named.keys()]
            linear = len(varying) == 1 and any(self.kind_of(x) in varying for x in gradients)
        else:
            linear = True
        return max(varying) if linear else _Kind.NONLINEAR


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _sum(kinds: list[_Kind]) -> _Kind:
    highest = max(kinds)
    return _Kind.AFFINE if highest is _Kind.LINEAR and _Kind.CONSTANT in kinds else highest


def run_if_linear(
    name: str, backward: Callable[[Sequence[Any]], list[Any]], grads: Sequence[Any]
) -> list[Any]:
    """Returns `backward(grads)`, or raises if that is not linear."""
    with _Watcher(trees.tensors_in(grads)) as watcher:
        results = backward(grads)
    kinds = {watcher.kind_of(result) for result in results}
    # The mode saw nothing of what Python or NumPy computed, so test it by a second call.
    in_doubt = not watcher.accumulates and (watcher.read or kinds & {_Kind.CONSTANT, _Kind.AFFINE})
    if _Kind.NONLINEAR in kinds or (in_doubt and not _scales(backward, grads, results)):
        raise RuntimeError(
            f"vmap: {name} was applied to tensors that all examples share, so a backward pass "
            "outside the vmap has only their summed gradient for it, and its backward is not "
            "linear. Apply it before the vmap to give it that sum. To give it each example's "
            "gradient, map its input (expand it first), or take the gradient inside the vmap."
        )
    return results


def _scales(
    backward: Callable[[Sequence[Any]], list[Any]], grads: Sequence[Any], results: list[Any]
) -> bool:
    # A power of two changes no rounding.
    factor = -64
    # First, since a backward may return the same buffer each time.
    expected = trees.map_tensors(lambda result: result * factor, results)
    results[:] = trees.map_tensors(torch.clone, results)
    found = backward(trees.map_tensors(lambda grad: grad * factor, grads))
    for got, want in zip(found, expected):
        if got is not None and want is not None:
            got, want = C.innermost(got).to_dense(), C.innermost(want).to_dense()
            tiny = torch.finfo(want.dtype).tiny * -factor
            close = torch.isclose(got, want, rtol=1e-3, atol=tiny)
            if not (close | ~got.isfinite() | ~want.isfinite()).all():
                return False
    return True
