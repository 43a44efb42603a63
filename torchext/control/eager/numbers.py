"""Python's operators and torch's functions, for values that differ between the examples."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchext.control.eager import per_example, trust
from torchext.control.eager.branches import specialize, specialize_choice, specialize_deep
from torchext.control.eager.per_example import (
    SCALARS,
    TENSORS,
    OptionalItems,
    PerExampleChoice,
    PerExampleScalar,
    PerExampleValue,
)
from torchext.core.native import C

Args = tuple[Any, ...]

ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split()  # noqa: SIM905
# Each with its reflection.
COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
BINARY, _UNARY = [*ARITHMETIC, *COMPARISONS], ["neg", "pos", "invert", "abs"]
OPERATORS = {name: getattr(operator, f"__{name}__") for name in [*BINARY, *_UNARY]}

# torch converts a number to the dtype that it computes in, unless that is narrower than these.
_FULL_WIDTH = (torch.int64, torch.float32, torch.float64, torch.complex64, torch.complex128)

# Functions that take a tensor wherever they take a number, and promote the two alike.
PROMOTING = frozenset(
    """add radd iadd sub rsub isub subtract mul rmul imul multiply div rdiv idiv divide truediv
    rtruediv itruediv true_divide floordiv rfloordiv ifloordiv floor_divide mod rmod imod remainder
    fmod pow rpow ipow eq ne lt le gt ge clamp clip clamp_min clamp_max lerp""".split()  # noqa: SIM905
)
# Of those, the ones that compute in float32 when their tensor is narrower, and round once.
_WIDENING = frozenset("add iadd sub isub mul imul div truediv itruediv".split())  # noqa: SIM905
# The keyword by which each of these functions scales its second tensor.
_SCALES = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value", "addr": "alpha"}
_FILLED = ("full", "full_like", "new_full")
FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor", "scalar_tensor")
_SCALARS = frozenset(SCALARS)
_PLAIN = _SCALARS | {*TENSORS, torch.dtype, torch.device, torch.Size, range}


def scale_of(function_name: str) -> str:
    return _SCALES.get(function_name.strip("_"), "")


def _representative(number: Any) -> Any:
    """A constant that torch would treat as it treats `number`; None if there is no such one."""
    if type(number) is not PerExampleScalar:
        return number if isinstance(number, bool | int | float) else None
    kinds = {number.kind} if number.table is None else set(map(type, number.table))
    return max(kinds, key=[bool, int, float].index)() if kinds <= {bool, int, float} else None  # type: ignore[misc, arg-type]


def as_tensor(number: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(number, Tensor):
        return number.detach().reshape(()).to(device, dtype)
    if type(number) is not PerExampleScalar:
        return torch.scalar_tensor(number, dtype=dtype, device=device)
    if number.table is not None:
        return as_tensor(per_example.apply(float, number), dtype, device)
    return number.tensor.to(device, dtype)


def _promote_with(tensor: Tensor, numbers: list[Any], widens: bool) -> list[Tensor] | None:
    """Tensors that combine with `tensor` as the numbers would; None if there are none."""
    converted = []
    for number in numbers:
        mixed = type(number) is PerExampleScalar and number.table is not None
        example = _representative(number)
        if example is None or (mixed and not tensor.is_floating_point()):
            return None
        dtype = torch.result_type(tensor, example)
        if widens and dtype in (torch.float16, torch.bfloat16) and tensor.dim():
            dtype = torch.float32  # With no dimensions, it leaves the result's dtype alone.
        if dtype not in _FULL_WIDTH:
            return None
        converted.append(as_tensor(number, dtype, tensor.device))
    return converted


def _promoting(function: Any, args: Args, kwargs: dict[str, Any], widens: bool = False) -> Any:
    given, kinds = dict(enumerate(args)) | kwargs, (PerExampleValue, bool, int, float)
    numbers = {key: x for key, x in given.items() if isinstance(x, kinds)}
    tensor = next((x for x in given.values() if isinstance(x, Tensor)), None)
    if tensor is None or "alpha" in numbers:
        return NotImplemented
    if (converted := _promote_with(tensor, list(numbers.values()), widens)) is None:
        return NotImplemented
    given.update(zip(numbers, converted))
    return function(*map(given.get, range(len(args))), **{key: given[key] for key in kwargs})


def _from_data(function: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    def elements(data: Any) -> list[Any]:
        is_nested = isinstance(data, list | tuple)
        return [x for part in data for x in elements(part)] if is_nested else [data]

    def example_of(data: Any) -> Any:
        if isinstance(data, list | tuple):
            return list(map(example_of, data))
        is_number = type(data) in TENSORS and data.numel() == 1
        return torch.zeros((), dtype=data.dtype) if is_number else _representative(data)

    numbers = elements(args[-1]) if args else []
    like = example_of(args[-1]) if numbers else None
    if any(x is None for x in elements(like)):
        return NotImplemented
    template = function(*args[:-1], like, **kwargs)
    is_mixed = any(type(x) is PerExampleScalar and x.table for x in numbers)
    if is_mixed and not template.is_floating_point():
        return NotImplemented
    values = [as_tensor(x, template.dtype, template.device) for x in numbers]
    return torch.stack(values).view(template.shape).detach().requires_grad_(template.requires_grad)


def _call_batched(function: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """Makes one call, with tensors for the per-example numbers; NotImplemented if it cannot."""
    name = getattr(function, "__name__", "").strip("_")
    if name in FROM_DATA and not per_example.occurs_in((args[:-1], kwargs)):
        return _from_data(function, args, kwargs)
    if type(scale := kwargs.get(scale_of(name))) is PerExampleScalar and len(args) > 1:
        rest = {key: x for key, x in kwargs.items() if x is not scale}
        if not (args[0].is_floating_point() and isinstance(args[1], Tensor)):
            return NotImplemented
        is_alike = args[0].dtype is args[1].dtype
        other = args[1] if is_alike else args[1].to(torch.result_type(args[0], args[1]))
        scaled = operate(operator.mul, other, scale)
        return call(function, (args[0], scaled, *args[2:]), rest)
    if name in PROMOTING:
        return _promoting(function, args, kwargs, name in _WIDENING and not kwargs)
    if name == "where" and len(args) == 3 and function is torch.where:
        return _promoting(lambda a, b: function(args[0], a, b), args[1:], kwargs)
    last = args[-1] if args else None
    is_number = type(last) is PerExampleScalar and last.kind
    if not is_number or per_example.occurs_in((args[:-1], kwargs)):
        return NotImplemented
    if name in ("fill", "masked_fill") and args[0].is_floating_point():
        return function(*args[:-1], as_tensor(last, args[0].dtype, args[0].device), **kwargs)
    if name in _FILLED and not kwargs.get("requires_grad"):
        filled = function(*args[:-1], _representative(last), **kwargs)
        return filled.fill_(as_tensor(last, filled.dtype, filled.device))
    return NotImplemented


def call(function: Any, args: Args, kwargs: dict[str, Any], is_repeatable: bool = True) -> Any:
    """Calls one of torch's functions on arguments that may hold per-example values."""
    if _PLAIN.issuperset(map(type, args)) and _SCALARS.issuperset(map(type, kwargs.values())):
        return C.retried(function, *args, **kwargs) if is_repeatable else function(*args, **kwargs)
    name = getattr(function, "__name__", "")
    scale: Any = kwargs.get(key := scale_of(name))
    # torch would read it with `item()`, and so split the batch.
    if type(scale) in TENSORS and not (scale.dim() or scale.requires_grad):
        kwargs = kwargs | {key: per_example.read(scale)}
    given = [*args, *kwargs.values()]
    leaves = given if _PLAIN.issuperset(map(type, given)) else per_example.leaves_of(given)
    kinds = set(map(type, leaves))
    again = lambda args, kwargs: call(function, args, kwargs, is_repeatable)  # noqa: E731
    if PerExampleChoice in kinds or OptionalItems in kinds:
        return specialize_deep(again, args, kwargs, kinds=(PerExampleChoice, OptionalItems))
    has_tensors = name in FROM_DATA and leaves is not given and not kinds.isdisjoint(TENSORS)
    if PerExampleScalar in kinds or (has_tensors and isinstance(args[-1], list | tuple)):
        if (result := _call_batched(function, args, kwargs)) is not NotImplemented:
            return result
        if PerExampleScalar in kinds:
            return specialize_deep(again, args, kwargs)
    others = [x for x in leaves if type(x) not in _PLAIN] if kinds - _PLAIN else ()
    if name != "__torch_function__" and any(map(is_overridden, others)):
        with _Overrides():
            return function(*args, **kwargs)
    for each in others if is_repeatable else ():
        trust.check_methods(each, "__index__", "__float__", "__getitem__", "__array__")
    return C.retried(function, *args, **kwargs) if is_repeatable else function(*args, **kwargs)


def is_overridden(value: Any) -> bool:
    """Whether torch would call a `__torch_function__` of the user's for it."""
    found = trust.on_class(type(value), "__torch_function__")
    return found is not None and trust.is_users_method(found)


class _Overrides(TorchFunctionMode):
    """Calls each `__torch_function__` as torch would, but converted."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = per_example.leaves_of((args, kwargs)) if types else []
        for first in (x for kind in types for x in [y for y in leaves if type(y) is kind][:1]):
            method = C.callee(
                trust.bound(trust.on_class(type(first), "__torch_function__"), first, type(first))
            )
            if (result := method(func, types, args, kwargs)) is not NotImplemented:
                return result
        return func(*args, **kwargs)


def _with_floats(function: Any, a: Any, b: Any) -> Any:
    """The usual case of `_promoting`: a number, and a tensor whose dtype it takes."""
    tensor, number = (a, b) if type(a) in TENSORS else (b, a)
    is_usual = type(tensor) in TENSORS and type(number) is PerExampleScalar and number.table is None
    if not (is_usual and tensor.dtype in _FULL_WIDTH[1:3] and function.__name__ in PROMOTING):
        return NotImplemented
    converted = number.tensor
    if converted.dtype is not tensor.dtype or converted.device != tensor.device:
        converted = converted.to(tensor.device, tensor.dtype)
    return function(a, converted) if tensor is a else function(converted, b)


def operate(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies one of Python's operators."""
    if len(operands) == 2 and (result := _with_floats(function, *operands)) is not NotImplemented:
        return result
    if all(map(per_example.is_scalar, operands)):
        return per_example.apply(function, *operands)
    if any(isinstance(x, Tensor) for x in operands):
        return call(function, operands, {})
    if PerExampleChoice in map(type, operands):
        return specialize_choice(function, *operands)
    return specialize(function, *operands)


def _install_operators() -> None:
    methods: dict[str, Any] = {
        "torch_function": classmethod(
            lambda _, function, __, args=(), kwargs=None: call(function, args, kwargs or {})
        ),
        "getattr": _attribute,
        "getitem": lambda self, key: specialize(operator.getitem, self, key),
        "call": lambda self, *args, **kwargs: specialize(lambda f: f(*args, **kwargs), self),
    }
    for name, function in OPERATORS.items():
        methods[name] = lambda self, *other, f=function: operate(f, self, *other)
    for name in ARITHMETIC:
        methods[f"r{name}"] = lambda self, other, f=OPERATORS[name]: operate(f, other, self)
    # Python requires a concrete result from these.
    for function in (bool, int, float, complex, str, repr, format, hash, len, iter, operator.index):
        methods[function.__name__] = lambda self, *spec, f=function: f(self.concretize(), *spec)
    for name, method in methods.items():
        # torch takes anything that can be subscripted for a sequence.
        owner = PerExampleChoice if name in ("getitem", "len", "iter", "call") else PerExampleValue
        setattr(owner, f"__{name}__", method)


def _attribute(value: PerExampleValue, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(value.concretize(), name)


_install_operators()
