"""Python's operators and torch's functions, for values that differ between the examples."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext.control.eager import per_example
from torchext.control.eager.branches import specialize, specialize_choice
from torchext.control.eager.per_example import PerExampleChoice, PerExampleScalar, PerExampleValue

Args = tuple[Any, ...]

ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split()  # noqa: SIM905
# Each with its reflection.
COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
BINARY, _UNARY = [*ARITHMETIC, *COMPARISONS], ["neg", "pos", "invert", "abs"]
OPERATORS = {name: getattr(operator, f"__{name}__") for name in [*BINARY, *_UNARY]}

# torch converts a number to the dtype that it computes in, unless that is narrower than these.
_FULL_WIDTH = (torch.int64, torch.float32, torch.float64, torch.complex64, torch.complex128)

# Functions that take a tensor wherever they take a number, and promote the two alike.
_PROMOTING = frozenset(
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


def scale_of(function_name: str) -> str:
    return _SCALES.get(function_name.strip("_"), "")


def _representative(number: Any) -> Any:
    """A constant that torch would treat as it treats `number`; None if there is no such one."""
    if type(number) is not PerExampleScalar:
        return number if isinstance(number, bool | int | float) else None
    kinds = {number.kind} if number.table is None else set(map(type, number.table))
    return max(kinds, key=[bool, int, float].index)() if kinds <= {bool, int, float} else None  # type: ignore[misc, arg-type]


def as_tensor(number: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if type(number) is not PerExampleScalar:
        return torch.scalar_tensor(number, dtype=dtype, device=device)
    direct = number if number.table is None else per_example.apply(float, number)
    return direct.tensor.to(device, dtype)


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

    numbers = elements(args[-1]) if args else []
    if not numbers or any(_representative(x) is None or getattr(x, "table", None) for x in numbers):
        return NotImplemented
    template = function(*args[:-1], per_example.substituted(args[-1], _representative), **kwargs)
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
        scaled = args[1].to(torch.result_type(args[0], args[1])) * scale  # type: ignore[operator]
        return call(function, (args[0], scaled, *args[2:]), rest)
    if name in _PROMOTING:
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


def call(function: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """Calls one of torch's functions on arguments that may hold per-example values."""
    found = list(per_example.per_example_in((args, kwargs)))
    if not found:
        return function(*args, **kwargs)
    if (choice := next((x for x in found if type(x) is PerExampleChoice), None)) is not None:

        def with_option(value: Any) -> Any:
            given = per_example.substituted((args, kwargs), lambda x: value if x is choice else x)
            return call(function, *given)

        return specialize(with_option, choice)
    result = _call_batched(function, args, kwargs)
    if result is NotImplemented:
        return specialize(lambda a, k: function(*a, **k), args, kwargs, deep=True)
    return result


def operate(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies one of Python's operators."""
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
