"""Python's numbers, where they differ between the examples or between a loop's iterations.

Where Python would raise or use a wider integer, the kernel stops, and the batch runs unfused.
"""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchext.control.fused import operators
from torchext.control.fused.program import NUMBERS, Compute, Unfusable, View
from torchext.control.fused.recording import thread, traced
from torchext.core.native import C


class Real:
    """The kind of a number that is an int for some examples, and a float for others."""


DTYPES = NUMBERS | {Real: torch.float64}


class Number:
    __slots__ = ("kind", "place")

    def __init__(self, kind: type, place: View | None = None) -> None:
        self.kind, self.place = kind, place or thread.recording.new(DTYPES[kind])

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unfusable("a number that differs is used as a size, a key or text")

    __bool__ = __eq__ = __index__ = __float__ = __repr__ = __hash__ = _refuse


def kind_of(value: Any) -> Any:
    """None for what is no number."""
    return value.kind if type(value) is Number else type(value) if type(value) in DTYPES else None


def view_of(value: Any) -> View:
    return value.place if type(value) is Number else thread.recording.view_of(value)


def computed(kind: type, text: str, *inputs: Any, cast: Any = None) -> Number:
    result, given = Number(kind), (text, *map(view_of, inputs))
    thread.recording.add(Compute(operators.formula, (result.place,), given, (("cast", cast),)))
    return result


def read(tensor: Tensor) -> Any:
    """`tensor.item()`"""
    plain = C.innermost(tensor)
    if thread.recording.is_constant(plain) or tensor.numel() != 1:
        return tensor.item()
    if plain.numel() != 1:
        raise Unfusable("a value is read inside another vmap")
    kind = float if tensor.is_floating_point() else bool if tensor.dtype is torch.bool else int
    return computed(kind, "{0}", _only(plain))


def _only(tensor: Tensor) -> Number:
    return Number(Real, view_of(tensor)._replace(shape=(), strides=()))


def as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().reshape(()).to(device, dtype)
    if type(value) is not Number:
        return torch.scalar_tensor(value, dtype=dtype, device=device)
    if dtype is not torch.bool and not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        text = "unless({0} < {1} || {0} > {2}, {0}, bad)"
        value = computed(int, text, whole("trunc", value), limits.min, limits.max)
    recording = thread.recording
    recording.add(Compute(operators.copy, (view := recording.new(dtype),), (value.place,)))
    return traced(view, device)


def as_real(place: View, value: View) -> str:
    return operators.formula(place, "unless(fabs({0}) > 9e15, {0}, bad)", value)


def example_of(value: Any) -> Any:
    """A constant that torch treats as it treats `value`."""
    return (0.0 if value.kind is Real else value.kind()) if type(value) is Number else value


def promoted(values: list[Any]) -> list[Any]:
    """With tensors for the numbers, which combine with the first tensor as those would."""
    tensor = next(x for x in values if isinstance(x, Tensor))
    if not tensor.is_floating_point() and Real in map(kind_of, values):
        raise Unfusable("a number is an int for some examples and a float for others")
    return [
        as_tensor(x, torch.result_type(tensor, example_of(x)), tensor.device) if kind_of(x) else x
        for x in values
    ]


_SIGNS = {"add": "+", "sub": "-", "mul": "*", "and_": "&", "or_": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OF_FLOATS = {
    **{name: f"{{0}} {_SIGNS[name]} {{1}}" for name in ("add", "sub", "mul")},
    "truediv": "{0} / divisor({1}, bad)",
    "floordiv": "real_floored({0}, divisor({1}, bad))",
    "mod": "real_modulo({0}, divisor({1}, bad))",
    "pow": "finite_only(pow({0}, {1}), bad)",
}
_OF_INTS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    **{
        name: f"exact({{0}} {_SIGNS[name]} {{1}}, double({{0}}) {_SIGNS[name]} {{1}}, bad)"
        for name in ("add", "sub", "mul")
    },
    "floordiv": "floored(exact({0}, {0}, bad), {1}, bad)",
    "mod": "modulo({0}, {1}, bad)",
    "pow": "exact(power({0}, {1}, bad), pow(double({0}), double({1})), bad)",
    "lshift": "exact({0} * power(2, {1}, bad), {0} * exp2(double({1})), bad)",
    "rshift": "{0} >> unless({1} < 0 || {1} > 63, {1}, bad)",
}


def binary(name: str, a: Any, b: Any) -> Number:
    kinds = {kind_of(a), kind_of(b)}
    are_whole = kinds <= {bool, int}
    if name in _COMPARISONS:
        text = f"{{0}} {_COMPARISONS[name]} {{1}}"
        if int in kinds and not are_whole:
            text = f"unless({{0}} == {{1}} && fabs({{0}}) > 9e15, {text}, bad)"
        return computed(bool, text, a, b, cast=torch.int64 if are_whole else torch.float64)
    if are_whole and name != "truediv":
        kind = bool if kinds == {bool} and name in ("and_", "or_", "xor") else int
        return computed(kind, _OF_INTS[name], a, b, cast=torch.int64)
    if float in kinds or name == "truediv":
        return computed(float, _OF_FLOATS[name], a, b, cast=torch.float64)
    # An int among them is exact only so far.
    text = f"unless(fabs({_OF_FLOATS[name]}) > 9e15, {_OF_FLOATS[name]}, bad)"
    return computed(Real, text, a, b, cast=torch.float64)


def unary(name: str, x: Number) -> Number:
    if name == "neg" and x.kind is float:
        return computed(float, "-{0}", x)
    return binary(*{"neg": ("sub", 0, x), "pos": ("mul", x, 1), "invert": ("sub", -1, x)}[name])


def whole(rounding: str, x: Number) -> Number:
    if x.kind in (bool, int):
        return computed(int, "{0}", x)
    return computed(int, f"Int(unless(!(fabs({{0}}) < 9e18), {rounding}({{0}}), bad))", x)


def of_math(name: str, *args: Any) -> Number:
    """The function of that name in `math`."""
    if name in ("floor", "ceil", "trunc"):
        return whole(name, *args)
    tests = {
        "isnan": "{0} != {0}",
        "isinf": "fabs({0}) == INFINITY",
        "isfinite": "fabs({0}) < INFINITY",
    }
    if name in tests:
        return computed(bool, tests[name], *args, cast=torch.float64)
    if len(args) != 1 + (name in _OF_TWO):
        raise Unfusable(f"math.{name} is given {len(args)} numbers")
    places = ", ".join(f"{{{i}}}" for i in range(len(args)))
    return computed(float, f"finite_only({name}({places}), bad)", *args, cast=torch.float64)


_OF_TWO = "atan2", "hypot", "copysign", "pow", "fmod"
_OF_ONE = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf fabs"
_EXACT = "floor ceil trunc isnan isinf isfinite"
MATH = {getattr(math, name): name for name in (*_OF_TWO, *_OF_ONE.split(), *_EXACT.split())}
