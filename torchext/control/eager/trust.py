"""Whose code a function is, and so whether converted code may call it as it is."""

import functools
import types
from types import FunctionType
from typing import Any

from torchext.control.eager import per_example
from torchext.control.eager.run import active
from torchext.core.containers import contents
from torchext.core.native import C

# Python that keeps no state but torch's modes, which a join checks. Some of it takes a function,
# and is converted if it is given one of the user's.
_TORCH = (
    *("torch.functional", "torch.nn.functional", "torch.nn.init", "torch.nn.parameter"),
    *("torch._tensor", "torch._ops", "torch._jit_internal", "torch._library", "torch.autograd"),
    *("torch.amp", "torch.overrides", "torch.compiler", "torch.utils.checkpoint"),
)
# Ours converts the user's functions itself, and the rest only look at them.
_INERT = ("torchext", "typing", "enum", "abc", "inspect", "logging")
_TRUSTED = (*_TORCH, *_INERT)
# Those of our modules that are written to be converted.
_CONVERTED = (
    "torchext.control.eager.py_builtins",
    "torchext.core.swaps",
    "torchext.ensemble.running",
    "torchext.patches.modules",
    "torchext.transforms.functional_call",
    "torchext.transforms.higher_order",
)
# The flag of a class that is all C.
_IMMUTABLE_TYPE = 1 << 8
# What Python's own lookup of a special method finds in a class, or None.
on_class = C.on_class
# By the id of a code object of the user's that has been converted: the result.
USERS_CODES: dict[int, types.CodeType] = {}
_IN_C = {
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinFunctionType),
    *(types.ClassMethodDescriptorType, types.NoneType),
}


@functools.cache
def _is_among(module: str, packages: tuple[str, ...]) -> bool:
    inside = any(module == name or module.startswith(name + ".") for name in packages)
    return inside and module not in _CONVERTED


def module_of(thing: Any) -> str:
    # A function's `__module__` may be that of another, which it wraps.
    name = thing.__globals__.get("__name__") if type(thing) is FunctionType else thing.__module__
    return name if isinstance(name, str) else ""


def is_inert(thing: Any) -> bool:
    return _is_among(module_of(thing), _INERT)


def is_trusted_module(name: str) -> bool:
    return _is_among(name, _TRUSTED)


def is_in_trusted_module(thing: Any) -> bool:
    return _is_among(module_of(thing), _TRUSTED)


def is_trusted(thing: Any) -> bool:
    """Whether a Python function or a class is in a trusted module, and wraps no user's code."""
    cells = thing.__closure__ if type(thing) is FunctionType else None
    if not (is_inside := _is_among(module_of(thing), _TRUSTED)) or not cells:
        return is_inside
    return not any(
        held is not thing and type(held) is not type and is_users_callable(held, look_inside=False)
        for held in map(contents, cells)
    )


def is_users_callable(value: Any, look_inside: bool = True) -> bool:
    """Whether calling it starts with Python that is not trusted. A class does not count."""
    kind = type(value)
    if kind is FunctionType:
        return not (is_trusted if look_inside else is_in_trusted_module)(value)
    if kind in (types.MethodType, staticmethod, classmethod):
        return is_users_callable(value.__func__, look_inside)
    if kind is functools.partial:
        return is_users_callable(value.func, look_inside)
    method = on_class(kind, "__call__")
    return type(method) is FunctionType and not issubclass(kind, type) and not _is_operator(kind)


def _is_operator(kind: type) -> bool:
    return _is_among(kind.__module__, (*_TORCH, "typing"))


def is_users_method(found: Any) -> bool:
    if type(found) is FunctionType:
        return id(found.__code__) in USERS_CODES or not is_trusted(found)
    if type(found) in (staticmethod, classmethod):
        return is_users_callable(found)
    return type(found) not in _IN_C and type(found).__name__ != "instancemethod"


def bound(found: Any, value: Any, kind: type) -> Any:
    """What a class's attribute is for an instance, or for the class if `value` is None."""
    if kind is types.NoneType:
        return functools.partial(found, None)
    if type(found) is FunctionType and value is not None:
        return types.MethodType(found, value)
    getter = on_class(type(found), "__get__")
    if is_users_method(getter):
        return C.callee(getter)(found, value, kind)
    return getter(found, value, kind) if getter else found


def special_method(value: Any, name: str) -> Any:
    """`value`'s method of that name, converted, if it is the user's Python; otherwise None."""
    kind = type(value)
    if type(found := on_class(kind, name)) in _IN_C or kind.__flags__ & _IMMUTABLE_TYPE:
        return None
    if not is_users_method(found):
        return None
    return C.callee(bound(found, value, kind))


def is_generated(function: Any) -> bool:
    """Whether `dataclass` wrote it, which leaves no source."""
    code = getattr(function, "__code__", None)
    return bool(code) and code.co_qualname.startswith("__create_fn__.")  # type: ignore[union-attr]


def check_methods(value: Any, *names: str) -> None:
    """Call it before C is given `value`, of which it may call these special methods."""
    kind = type(value)
    for name in () if kind.__flags__ & _IMMUTABLE_TYPE else names:
        if not is_users_method(found := on_class(kind, name)):
            continue
        if not is_generated(getattr(found, "__wrapped__", found)):
            return active().unconverted(
                f"C code may call {kind.__name__}.{name}", "Call that method yourself"
            )
        # It does no more than pass the call on to the fields.
        fields = [getattr(value, field, None) for field in kind.__dataclass_fields__]
        for leaf in per_example.leaves_of(fields):
            check_methods(per_example.resolved(leaf), name)
