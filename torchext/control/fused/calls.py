"""What converted code may call while it is recorded. Anything else might have an effect."""

import copy
import dataclasses
import functools
import math
import types
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext._torch import modules
from torchext.control.convert.nodes import Unconvertible
from torchext.control.convert.source import Converter
from torchext.control.eager import numbers as eager_numbers
from torchext.control.fused import flow as flow_module
from torchext.control.fused import numbers, py_builtins
from torchext.control.fused.flow import Indexed, flow, new, truth
from torchext.control.fused.numbers import Number, kind_of
from torchext.control.fused.program import Unfusable
from torchext.control.fused.recording import Traced, traced
from torchext.core import trees
from torchext.core.native import C
from torchext.core.transformed import Transformed

BACK_END = types.ModuleType("rt")
_converter = Converter(BACK_END)

# By a function: what to call in its place. `transforms/` adds its own.
OVERLOADS: dict[Any, Callable[..., Any]] = {}
# Python of torch's that only calls operators.
_OPERATOR_MODULES = (
    "torch.functional",
    "torch.nn.functional",
    "torch._tensor",
    "torch._jit_internal",
)
_NOT_OPERATORS = ("backward", "numpy", "apply_", "map_", "data_ptr", "retain_grad", "share_memory_")
# Their results depend on strides. With True, that shows without any write.
_BY_LAYOUT = dict.fromkeys(("reshape", "reshape_as", "flatten", "ravel", "contiguous"), False)
_BY_LAYOUT |= dict.fromkeys(("is_contiguous", "stride", "storage_offset"), True)
# With their numbers of arguments.
_SOLVERS = {torch.linalg.solve: 2, torch.linalg.inv: 1, torch.inverse: 1, Tensor.inverse: 1}
_GRAD_MODES = torch.no_grad, torch.enable_grad, torch.set_grad_enabled
_CONTAINERS = tuple, list, dict, OrderedDict, set, frozenset, str, torch.Size
_COLLECTIONS = (
    *_CONTAINERS,
    range,
    *(
        type(getattr(x(), name)())
        for x in (dict, OrderedDict)
        for name in ("keys", "values", "items")
    ),
)
_READERS = "get keys values items copy numel".split()  # noqa: SIM905
_MUTATORS = "append extend insert pop reverse update setdefault clear".split()  # noqa: SIM905


def callee(function: Any) -> Any:
    kind = type(function)
    if kind in (types.BuiltinFunctionType, types.FunctionType, type) and function in OVERLOADS:
        return OVERLOADS[function]
    if kind is types.FunctionType:
        return _of_python(function)
    if kind is types.MethodType:
        return partial(callee(function.__func__), flow().met(function.__self__))
    if kind in (types.BuiltinFunctionType, types.MethodDescriptorType):
        return _of_c(function)
    if kind is partial:
        args, keywords = map(flow().met, (function.args, function.keywords))
        return partial(callee(flow().met(function.func)), *args, **keywords)
    if isinstance(function, type):
        return partial(_instantiate, function)
    if isinstance(function, Transformed):
        (function := copy.copy(function))._func = callee(flow().met(function._func))
        return partial(opaque, function)
    if isinstance(function, torch.nn.Module) and kind.__call__ is torch.nn.Module.__call__:
        if (target := modules.call_target(function)) != function.forward:
            raise Unfusable(f"its {kind.__name__} has hooks")
        return callee(target)
    if isinstance(function, _torch.OpOverload | _torch.OpOverloadPacket):
        return partial(call_torch, function)
    if type(method := C.on_class(kind, "__call__")) is types.FunctionType:
        return partial(callee(method), function)
    raise Unfusable(f"it calls an object of type {kind.__name__}")


def converted(function: Any) -> Any:
    try:
        return flow().adapted(_converter.converted(function))
    except Unconvertible as reason:
        raise Unfusable(f"{function.__qualname__} cannot be converted: {reason}") from None


def _of_python(function: types.FunctionType) -> Any:
    if function.__globals__.get("__name__") in _OPERATOR_MODULES:
        _check_is_operator(function.__name__)
        return partial(call_torch, function)
    return converted(function)


def _check_is_operator(name: str) -> None:
    if name in _NOT_OPERATORS or "hook" in name or "storage" in name:
        raise Unfusable(f"it calls {name}()")


def _of_c(function: Any) -> Any:
    owner, name = getattr(function, "__self__", None), function.__name__
    if (own := flow().met(owner)) is not owner:
        return _of_c(getattr(own, name))
    if isinstance(owner, Tensor):
        return partial(_of_c(getattr(_torch.TensorBase, name)), owner)
    if getattr(function, "__objclass__", None) is _torch.TensorBase or _torch.is_operator(function):
        _check_is_operator(name)
        return _TENSOR_METHODS.get(name) or partial(call_torch, function)
    if isinstance(owner, dict) and name in ("get", "pop", "setdefault") and _may_call(owner, name):
        return lambda key, *rest: function(as_key(key), *rest)
    if type(owner) is str and name == "format":
        return blank
    if _may_call(owner, name):
        return lambda *args, **kwargs: function(*map(_as_given, args), **kwargs)
    if type(owner) in _CONTAINERS and name in _MUTATORS:
        raise Unfusable(
            f"it changes a {type(owner).__name__} that is older than its loop or branch"
        )
    raise Unfusable(f"it calls {name}()")


def _may_call(owner: Any, name: str) -> bool:
    is_harmless = name in _READERS or (name in _MUTATORS and flow().owns(owner))
    return type(owner) is str or (type(owner) in _CONTAINERS and is_harmless)


def as_key(key: Any) -> Any:
    if Traced in map(type, C.leaves_of(key)):
        raise Unfusable("a tensor is used as a key")
    return key


def blank(*_: Any, **__: Any) -> str:
    """For the text of a value, which only an exception may use."""
    flow().has_blanks = True
    return "..."


def _as_given(value: Any) -> Any:
    """C must not advance an iterator that is another's, nor meet one of ours."""
    return iterable(value) if hasattr(type(value), "__next__") or type(value) is Indexed else value


def _instantiate(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if issubclass(kind, BaseException) or kind in (
        *_GRAD_MODES,
        torch.finfo,
        torch.iinfo,
        torch.device,
    ):
        return kind(*args, **kwargs)
    if issubclass(kind, tuple) and (hasattr(kind, "_fields") or kind is torch.Size):
        return kind(*args, **kwargs)
    if type(kind).__call__ is not type.__call__ or kind.__new__ is not object.__new__:
        raise Unfusable(f"it makes an object of type {kind.__name__}")
    made, start = new(object.__new__(kind)), C.on_class(kind, "__init__")
    is_generated = dataclasses.is_dataclass(kind) and start.__code__.co_filename == "<string>"
    if is_generated and not hasattr(kind, "__post_init__"):
        start(made, *args, **kwargs)
    elif start is not object.__init__ or args or kwargs:
        callee(start)(made, *args, **kwargs)
    return made


def opaque(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls what is not converted, and has no effect."""
    if any(type(x) is Number for x in trees.flatten((args, kwargs))[0]):
        raise Unfusable(f"{function.__name__}() is given a number that differs")
    return function(*args, **kwargs)


# ---- torch


def call_torch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__.strip("_")
    if name in eager_numbers.FROM_DATA and args and not isinstance(args[-1], Tensor):
        return _from_data(function, args, kwargs)
    if name in ("requires_grad", "detach") and function.__name__[-1] == "_":
        if not flow().owns(args[0]):
            raise Unfusable(f"it calls {name}_() on a tensor that is older than its loop or branch")
    elif name in _BY_LAYOUT:
        flow().has_reshaped = True
        flow().has_written |= _BY_LAYOUT[name]
    values = [*args, *kwargs.values()]
    if any(callable(x) and not isinstance(x, type) for x in values):
        raise Unfusable(f"{name}() is given a function")
    if (
        _SOLVERS.get(function) == len(args)
        and not kwargs
        and (result := _solved(*args)) is not None
    ):
        return result
    if Number not in map(type, values):
        return function(*args, **kwargs)
    if name in ("full", "full_like", "new_full") and type(args[-1]) is Number:
        filled = function(*args[:-1], numbers.example_of(args[-1]), **kwargs)
        return filled.clone().copy_(_like(filled, args[-1]))
    if name in ("fill", "masked_fill") and type(args[-1]) is Number:
        return function(*args[:-1], _like(args[0], args[-1]), **kwargs)
    if name == "where" and function is torch.where and any(isinstance(x, Tensor) for x in args[1:]):
        return function(args[0], *numbers.promoted(list(args[1:])))
    if name not in eager_numbers.PROMOTING or "alpha" in kwargs:
        raise Unfusable(f"{name}() is given a number that differs")
    values = numbers.promoted(values)
    return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))


def _like(tensor: Tensor, number: Any) -> Tensor:
    return numbers.as_tensor(number, tensor.dtype, tensor.device)


def _from_data(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def example_of(x: Any) -> Any:
        return _zero(x.dtype) if isinstance(x, Tensor) else numbers.example_of(x)

    leaves, structure = trees.flatten(args[-1])
    if not any(isinstance(x, Number | Tensor) for x in leaves):
        return function(*args, **kwargs)
    if numbers.Real in map(kind_of, leaves) and kwargs.get("dtype") is None:
        raise Unfusable("a number is an int for some examples and a float for others")
    like = function(*args[:-1], trees.unflatten(structure, map(example_of, leaves)), **kwargs)
    return torch.stack([_like(like, x) for x in leaves]).view(like.shape)


@functools.cache
def _zero(dtype: torch.dtype) -> Tensor:
    with _torch.DisableModes():
        return torch.zeros((), dtype=dtype, device="cpu")


def _tolist(tensor: Tensor) -> Any:
    return new([*map(_tolist, tensor.unbind())]) if tensor.dim() else numbers.read(tensor)


_TENSOR_METHODS: dict[str, Any] = {"item": numbers.read, "tolist": _tolist}


def _solved(a: Any, b: Any = None) -> Tensor | None:
    """For a system, or else an inverse, that is in a loop or a branch and has one matrix."""
    if not (flow().open and isinstance(a, Tensor) and a.dim() == 2 and a.is_floating_point()):
        return None
    b = torch.eye(len(a), dtype=a.dtype, device=a.device) if b is None else b
    if a.dtype is not b.dtype or a.shape != b.shape[:1] * 2 or b.dim() > 2 or not b.numel():
        return None
    flow().has_relaid |= b.dim() == 2
    return converted(py_builtins.eliminated)(a, b.reshape(len(a), -1)).view(b.shape)


def _grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """An older tensor may be in the history of an input, which its stand-in lacks."""
    for each in trees.flatten(inputs)[0]:
        if not (each.scope if type(each) is Traced else id(each) in flow().made):
            raise Unfusable("it takes a gradient by a tensor from outside")
    return opaque(torch.autograd.grad, outputs, inputs, *args, **kwargs)


def select(tensor: Tensor, dim: int, index: Any) -> Tensor:
    """`tensor.select(dim, index)`, where the index may differ."""
    if type(index) is not Number:
        return tensor.select(dim, index)
    if index.kind is not int or not tensor.shape[dim]:
        raise Unfusable("a tensor is indexed by what is no integer, or is empty")
    place = numbers.computed(int, f"wrapped({{0}}, {tensor.shape[dim]:d}, bad)", index)
    if C.level_of(tensor) or (tensor.requires_grad and torch.is_grad_enabled()):
        # Autograd needs an operator, whose result is a copy.
        picked = tensor.index_select(
            dim, numbers.as_tensor(place, torch.int64, tensor.device)[None]
        )
        flow().will_join(*(flow().view_of(C.innermost(x)) for x in (picked, tensor)))
        return picked.squeeze(dim)
    view = flow().view_of(tensor)
    (buffer := flow().buffers[view.buffer]).is_picked = True
    shifts = (*view.shifts, (place.place.buffer, view.strides[dim]))
    view = view.without(dim)._replace(shifts=shifts)
    if buffer.loops is None:
        return traced(view, tensor.device)
    # It may be written, so it must share the version that autograd checks.
    result: Any = tensor.select(dim, 0)
    result.place = view
    return result


# ---- Iteration


def sequence(items: Any) -> Any:
    kind = type(items)
    if isinstance(items, Tensor) and items.dim():
        return Indexed(len(items), partial(select, items, 0))
    if kind is range:
        return _range(items.start, items.stop, items.step)
    if kind is Indexed or kind in _COLLECTIONS or isinstance(items, tuple):
        return items
    if hasattr(kind, "__next__") and flow().owns(items):
        # It may be left half way, by only some of the examples.
        del flow().made[id(items)]
        return items.items if kind is Once else items
    if type(method := C.on_class(kind, "__iter__")) is types.FunctionType:
        return sequence(new(callee(method)(items)))
    raise Unfusable(f"it iterates over a {kind.__name__} that is older than its loop or branch")


flow_module.sequence = sequence


def iterable(items: Any) -> Any:
    if type(items := sequence(items)) is not Indexed:
        return items
    return [items.at(i) for i in range(items.length)]


def _range(*bounds: Any) -> Indexed:
    bounds = tuple(numbers.read(x) if isinstance(x, Tensor) else x for x in bounds)
    if Number not in map(type, bounds):
        known = range(*bounds)
        start, step, length = known.start, known.step, len(known)
    else:
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if {kind_of(start), kind_of(stop), type(step)} != {int} or not step:
            raise Unfusable("a range has a step that differs, or a bound that is no int")
        length = _arithmetic(
            "floordiv",
            _arithmetic("add", _arithmetic("sub", stop, start), step - (1 if step > 0 else -1)),
            step,
        )
    return Indexed(length, lambda i: _arithmetic("add", start, _arithmetic("mul", i, step)))


def _arithmetic(name: str, a: Any, b: Any) -> Any:
    return BACK_END.__dict__[name](a, b)


def _loop_range(*bounds: Any) -> Any:
    is_known = not any(isinstance(x, Number | Tensor) for x in bounds)
    return range(*bounds) if is_known else _range(*bounds)


def _zip(*given: Any, strict: bool = False) -> Any:
    each = [*map(sequence, given)]
    lengths = {x.length if type(x) is Indexed and type(x.length) is int else -1 for x in each}
    if not each or -1 in lengths or (strict and len(lengths) > 1):
        return new(zip(*(iterable(x) if type(x) is Indexed else x for x in each), strict=strict))
    return _once(Indexed(min(lengths), lambda i: tuple([x.at(i) for x in each])))


def _enumerate(items: Any, start: int = 0) -> Any:
    if type(items := sequence(items)) is not Indexed:
        return new(enumerate(items, start))
    return _once(Indexed(items.length, lambda i: (_arithmetic("add", i, start), items.at(i))))


def _reversed(items: Any) -> Any:
    if type(items := sequence(items)) is not Indexed:
        return new(reversed(items))
    last = _arithmetic("sub", items.length, 1)
    return _once(Indexed(items.length, lambda i: items.at(_arithmetic("sub", last, i))))


def _once(items: Indexed) -> Any:
    return new(Once(items))


class Once:
    """An iterator over an `Indexed`, which one loop may use up."""

    def __init__(self, items: Indexed) -> None:
        self.items = items

    def __next__(self) -> Any:
        raise Unfusable("an iterator is advanced by hand")


# ---- Builtins


def _of_number(symbolic: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        values = [numbers.read(x) if isinstance(x, Tensor) else x for x in args]
        if not all(kind_of(x) or type(x) is str for x in values):
            raise Unfusable(f"{plain.__name__}() is given what is no number")
        return symbolic(*values) if Number in map(type, values) else plain(*values)

    return call


def _type_of(value: Any) -> type:
    if kind_of(value) is numbers.Real or type(value) in (Indexed, Once):
        raise Unfusable("it asks for a type that the recording does not have")
    return value.kind if type(value) is Number else Tensor if type(value) is Traced else type(value)


def _len(value: Any) -> Any:
    if type(value) is Indexed:
        raise Unfusable("it takes the length of a range that differs")
    method = C.on_class(type(value), "__len__")
    return callee(method)(value) if type(method) is types.FunctionType else len(value)


def _absolute(value: Any) -> Any:
    if type(value) is Number:
        kind = int if value.kind is bool else value.kind
        return numbers.computed(kind, "magnitude({0})", value, cast=numbers.DTYPES[kind])
    return abs(value) if isinstance(value, Tensor) else _of_number(abs, abs)(value)


def converting(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: converted(function)(*args, **kwargs)


OVERLOADS |= {
    **{
        x: converting(getattr(py_builtins, f"{x.__name__}_"))
        for x in (any, all, sum, min, max, divmod)
    },
    **{x: _of_number(partial(numbers.of_math, name), x) for x, name in numbers.MATH.items()},
    **{x: partial(opaque, x) for x in (torch.is_grad_enabled, torch.get_default_dtype, math.prod)},
    **{callable: callable, super: super},
    slice: lambda *bounds: slice(*bounds),
    float: _of_number(lambda x: numbers.computed(float, "{0}", x), float),
    int: _of_number(partial(numbers.whole, "trunc"), int),
    round: lambda x: _of_number(partial(numbers.whole, "rint"), round)(x),
    pow: lambda a, b: _arithmetic("pow", a, b),
    tuple: lambda items=(): tuple(iterable(items)),
    list: lambda items=(): new(list(iterable(items))),
    dict: lambda items=(), /, **more: new(
        dict(items if type(items) is dict else iterable(items), **more)
    ),
    iter: lambda items: new(iter(iterable(items))),
    isinstance: lambda x, kinds: (
        issubclass(_type_of(x), kinds)
        if type(x) in (Number, Indexed, Once)
        else isinstance(x, kinds)
    ),
    torch.autograd.grad: _grad,
    **{bool: truth, abs: _absolute, len: _len, type: _type_of, range: _loop_range},
    **{zip: _zip, enumerate: _enumerate, reversed: _reversed},
}
