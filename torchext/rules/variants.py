"""Decompositions that follow from an operator's schema and name, with no list to keep."""

from functools import partial
from typing import Any

import torch
from torch import DispatchKey, Tensor

from torchext._torch import OpOverload, base_name_of, schema_of
from torchext.core import operators, trees
from torchext.core.native import C
from torchext.rules.registry import Function
from torchext.rules.support import EXPLICIT, IMPLICIT, argument_names, aten, composite_kernel


def derive(op: OpOverload) -> Function | None:
    name = base_name_of(op)
    has = op.has_kernel_for_dispatch_key
    if has(IMPLICIT):
        # A composite that also has a backend kernel gets here without being decomposed.
        native = has(DispatchKey.CPU) or has(DispatchKey.CUDA)
        if native and not schema_of(op).is_mutable and torch.Tag.pointwise not in op.tags:
            return composite_kernel(op, IMPLICIT)
        if not native:
            return None
    if any(argument.is_out for argument in schema_of(op).arguments):
        functional = _functional_overload(op, name)
        return functional and _out_variant(op, functional)
    if name.startswith("_foreach_") and has(EXPLICIT):
        return composite_kernel(op, EXPLICIT)
    if name.endswith("_") and torch.Tag.inplace_view not in op.tags:
        functional = _functional_overload(op, name[:-1])
        if not functional or [str(x.type) for x in schema_of(functional).returns] != ["Tensor"]:
            return None  # It has none, or writes to a list, or to more than `self`.
        direct = torch.Tag.pointwise in functional.tags or torch.Tag.pointwise in op.tags
        random = torch.Tag.nondeterministic_seeded in op.tags
        return None if direct or random else partial(_in_place_variant, functional)
    if torch.Tag.view_copy in op.tags:
        functional = _functional_overload(op, name.removesuffix("_copy"))
        return functional and partial(_copy_variant, functional)
    return None


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in schema_of(op).arguments if not a.is_out]


def _functional_overload(op: OpOverload, name: str) -> OpOverload | None:
    """The overload of `name` that takes the same inputs and writes to no result."""
    if not hasattr(aten, name):
        return None
    for other in operators.overloads_of("vmap", getattr(aten, name)):
        returns = schema_of(other).returns
        returns_argument = any(r.alias_info and r.alias_info.is_write for r in returns)
        if returns and not returns_argument and _inputs(other) == _inputs(op):
            return other
    return None


def _out_variant(op: OpOverload, functional: OpOverload) -> Function:
    names = argument_names(functional)
    count, dtype = len(names), names.index("dtype") if "dtype" in names else -1

    def run(*arguments: Any) -> Any:
        inputs, outs = list(arguments[:count]), trees.flatten(arguments[count:])[0]
        is_unset = dtype >= 0 and inputs[dtype] is None and isinstance(inputs[0], Tensor)
        if is_unset and inputs[0].dtype.is_complex == outs[0].dtype.is_complex:
            inputs[dtype] = outs[0].dtype  # A reduction accumulates in the dtype of its `out`.
        for out, result in zip(outs, trees.flatten(operators.call(functional, inputs))[0]):
            _write(op, out if out.shape == result.shape else out.resize_(result.shape), result)
        return arguments[count] if len(schema_of(op).returns) == 1 else arguments[count:]

    return run


def _in_place_variant(functional: OpOverload, self: Tensor, *arguments: Any) -> Tensor:
    # The backward may need the old value, which the write is about to destroy.
    source = self.clone() if C.derivatives_of([self, *trees.tensors_in(arguments)])[0] else self
    result = operators.call(functional, (source, *arguments))
    if result.shape != self.shape:
        raise RuntimeError(
            f"{schema_of(functional).name}_: a tensor of shape {list(self.shape)} cannot hold "
            f"a result of shape {list(result.shape)}"
        )
    return _write(functional, self, result)


def _copy_variant(view: OpOverload, *arguments: Any) -> Any:
    views = operators.call(view, arguments)
    return trees.map_tensors(lambda x: x.clone(memory_format=torch.contiguous_format), views)


def _write(op: OpOverload, target: Tensor, result: Tensor) -> Tensor:
    if not torch.can_cast(result.dtype, target.dtype):
        problem = f"a result of {result.dtype} cannot be written to {target.dtype}"
        raise RuntimeError(f"{schema_of(op).name}: {problem}")
    return target.copy_(result)
