"""What converted code calls in place of a function. See Note [Rejoining]."""

import collections
import copy
import dataclasses
import enum
import functools
import logging
import operator
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch import Tensor, nn

from torchext._native import C
from torchext.transforms.rejoining import library, logs, numbers, source, varying
from torchext.transforms.rejoining.branches import Steps, flag, with_values
from torchext.transforms.rejoining.merging import TENSORS
from torchext.transforms.rejoining.run import Run, doubt, new, thread
from torchext.transforms.rejoining.varying import SCALARS, Differing, Either, Varying
from torchext.transforms.value.base import Transformed

# Every converted function's way to `runtime.py`, which fills it.
RUNTIME = CellType()

# Their Python reads no value of a tensor but by operators, and keeps no state but torch's modes.
_TRUSTED = (
    *(
        "torch.functional",
        "torch.nn.functional",
        "torch._tensor",
        "torch._ops",
        "torch._jit_internal",
    ),
    *(
        "torch._library",
        "torch.autograd",
        "torch.amp",
        "torch.overrides",
        "torch.compiler",
        "torch._torch_docs",
    ),
    *("torch.nn.parameter", "torch.nn.init", "torchext", "typing", "enum", "abc", "inspect"),
)
_TORCH_OPERATORS = (
    "torch",
    "torch._C._nn",
    "torch._C._linalg",
    "torch._C._fft",
    "torch._C._special",
)
# What else of torch's C a branch may call: questions, and switches that the join checks.
_TORCH_QUESTIONS = (
    "is_",
    "_is_",
    "get_",
    "_get_",
    "_has_",
    "_are_",
    "_set_grad_enabled",
    "_log_api",
)
# These change what a tensor is, for all the examples that have it.
_CHANGE_A_TENSOR = frozenset(
    (
        "requires_grad_",
        "detach_",
        "retain_grad",
        "register_hook",
        "share_memory_",
        "apply_",
        "register_post_accumulate_grad_hook",
    )
)
CONTAINERS = (list, dict, set, collections.deque)
_READ_A_CONTAINER = frozenset(
    """get keys values items index count copy union intersection difference issubset issuperset isdisjoint
    __getitem__ __len__ __contains__ __iter__""".split()  # noqa: SIM905
)
_IMMUTABLE = (*SCALARS, bytes, tuple, frozenset, range, slice, torch.dtype, torch.device, enum.Enum)


def is_trusted(thing: Any) -> bool:
    module = getattr(thing, "__module__", None) or ""
    if type(thing) is FunctionType:
        module = thing.__globals__.get("__name__") or ""  # Not that of a function which it wraps.
    return module.startswith(_TRUSTED) and module not in _CONVERTED and _is_inside(module)


_CONVERTED = (library.__name__, "torchext.transforms.modules", "torch.autograd.functional")


@functools.cache
def _is_inside(module: str) -> bool:
    return any(module == name or module.startswith(name + ".") for name in _TRUSTED)


class Converted:
    """A function for unconverted code to call back, which then goes on converted."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return callee(self.__wrapped__)(*args, **kwargs)


def callee(function: Any) -> Any:
    run, kind = thread.run, type(function)
    if run is None:
        return function
    if kind is BuiltinFunctionType or kind is MethodWrapperType:
        return _builtin(run, function)
    if kind is MethodType:
        if function.__func__ is nn.Module.__call__:
            return _module(function.__self__)
        if isinstance(function.__self__, logging.Logger):
            return partial(_output, function)
        return MethodType(callee(function.__func__), function.__self__)
    if kind is FunctionType:
        return _python(run, function)
    if kind is Converted:
        return callee(function.__wrapped__)
    if kind is partial:
        return partial(callee(function.func), *function.args, **function.keywords)
    if kind is MethodDescriptorType or kind is WrapperDescriptorType:
        return lambda owner, *args, **kwargs: with_values(
            lambda x: callee(function.__get__(x))(*args, **kwargs), owner
        )
    if kind is Either:
        return lambda *args, **kwargs: with_values(lambda f: callee(f)(*args, **kwargs), function)
    if isinstance(function, Transformed):
        twin = copy.copy(function)
        twin._func = Converted(function._func)
        return partial(_trusted, twin)
    if type(method := getattr(kind, "__call__", None)) is FunctionType:  # noqa: B004
        return callee(MethodType(method, function))
    if isinstance(function, type):
        return _SPECIAL.get(function) or partial(_instance, function)
    return partial(_unknown, function) if callable(function) else function


def _module(module: nn.Module) -> Any:
    hooks = nn.modules.module
    plain = not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._has_any_global_hook()
    )
    return callee(module.forward if plain else module._call_impl)


def _python(run: Run, function: FunctionType) -> Any:
    if is_trusted(function):
        return partial(_trusted, function)
    if function is dataclasses.replace or function is copy.copy:
        return partial(_copied, function)
    if (twin := source.converted(function, RUNTIME)) is not None:
        return partial(_iterator_from, twin) if twin.__code__.co_flags & _GENERATOR else twin
    # It could not tell a number or None that it finds in an object from a value that differs.
    if run.has_varying:
        run.regroup(
            f"{function.__qualname__} is called, whose source cannot be found",
            "Define it in a file",
        )
    run.doubt(f"calls {function.__qualname__}, whose source cannot be found")
    return function


_GENERATOR = 0x20


def _trusted(function: Any, *args: Any, **kwargs: Any) -> Any:
    if (
        getattr(function, "__name__", "") in _CHANGE_A_TENSOR
        and args
        and isinstance(args[0], Tensor)
        and C.is_wider(args[0])
    ):
        doubt(f"calls {function.__name__} on a tensor from before it")
    if (
        args
        and (
            type(args[0]) in (FunctionType, MethodType)
            or isinstance(args[0], nn.Module | Transformed)
        )
        and _takes_a_function(function)
    ):
        args = Converted(args[0]), *args[1:]
    run = thread.run
    if run is None or not run.has_varying or _takes_differing(function):
        return function(*args, **kwargs)
    logs.check_unread(run, (*args, *kwargs.values()))
    return numbers.call(function, args, kwargs)


def _takes_a_function(function: Any) -> bool:
    return getattr(function, "__module__", "") in (
        "torchext.transforms.reverse",
        "torchext.transforms.forward",
    ) and function.__name__ in ("vjp", "jvp")


def _takes_differing(function: Any) -> bool:
    """Our own functions hand their other arguments on to converted code."""
    return (
        isinstance(function, Transformed)
        or getattr(function, "__module__", "") == "torchext.transforms.control"
    )


def _builtin(run: Run, function: Any) -> Any:
    owner, name = function.__self__, function.__name__
    if isinstance(owner, Tensor):
        if name in _OF_TENSORS:
            return partial(_OF_TENSORS[name], function)
        if name in _CHANGE_A_TENSOR and C.is_wider(owner):
            run.doubt(f"calls {name} on a tensor from before it")
        return partial(_method, owner, name) if _needs_a_look(run, name) else function
    module = getattr(function, "__module__", None) or ""
    if owner is None or type(owner) is ModuleType or module.startswith("torchext"):
        if special := _SPECIAL.get(function):
            return special
        if (
            module in _TORCH_OPERATORS
            or module.startswith("torchext")
            or (module == "torch._C" and name.startswith(_TORCH_QUESTIONS))
        ):
            return partial(_trusted, function) if _needs_a_look(run, name) else function
        if module in ("math", "cmath"):
            return partial(_of_numbers, function)
    if isinstance(owner, CONTAINERS):
        return partial(_of_container, function)
    if isinstance(owner, _IMMUTABLE) or (
        name in ("__init__", "__new__", "__init_subclass__")
        and (
            owner is object
            or owner is tuple
            or (type(function) is MethodWrapperType and function.__objclass__ is object)
        )
    ):
        return partial(_pure, function)
    if type(function) is MethodWrapperType and name == "__setattr__":
        return partial(store_attribute_plainly, owner)
    if type(owner) is GeneratorType:
        use_iterator(owner)
        return function
    return partial(_unknown, function)


def _needs_a_look(run: Run, name: str) -> bool:
    """The first value that differs may yet be among the arguments. Most functions would tell it."""
    return run.has_varying or name in numbers.FROM_DATA


def _method(owner: Tensor, name: str, *args: Any, **kwargs: Any) -> Any:
    return _trusted(getattr(torch._C.TensorBase, name), owner, *args, **kwargs)


def store_attribute_plainly(owner: Any, name: str, value: Any) -> None:
    """`object.__setattr__`"""
    will_set_attribute(owner)
    object.__setattr__(owner, name, value)


def will_set_attribute(owner: Any) -> None:
    run = thread.run
    if run is None:
        return
    if isinstance(owner, Tensor):
        if C.is_wider(owner):
            run.doubt("sets an attribute of a tensor from before it")
    elif isinstance(owner, nn.Module):
        for table in (
            vars(owner),
            *(vars(owner).get(x) for x in ("_parameters", "_buffers", "_modules")),
        ):
            if table is not None:
                run.will_change(table, owner)
    elif type(getattr(owner, "__dict__", None)) is dict and not any(
        getattr(c, "__slots__", 0) for c in type(owner).__mro__
    ):
        run.will_change(owner.__dict__, owner)
    elif not run.is_newer(owner, run.sides[-1]):
        run.doubt(f"sets an attribute of a {type(owner).__name__}")
        if run.has_varying and not run.is_newer(owner, run.sides[0]):
            run.regroup(
                f"an attribute of a {type(owner).__name__} from outside is set",
                "Return the value instead",
            )


def _unknown(function: Any, *args: Any, **kwargs: Any) -> Any:
    """C code that may do anything. It gets real values, and all the examples or none."""
    doubt(
        f"calls {getattr(function, '__qualname__', type(function).__name__)}, which may change something"
    )
    if run := thread.run:
        logs.check_unread(run, (*args, *kwargs.values()))
        if run.has_varying:
            args, kwargs = varying.only((args, kwargs))
    return function(*args, **kwargs)


def use_iterator(iterator: Any) -> None:
    if (run := thread.run) and (side := run.region()) and not run.is_newer(iterator, side):
        run.doubt("advances an iterator from before it")


def special_method(value: Any, name: str) -> Any:
    """`value`'s method of that name, converted, if it is the user's Python; otherwise None."""
    method = getattr(type(value), name, None)
    if type(method) is not FunctionType or isinstance(value, Differing) or is_trusted(method):
        return None
    return MethodType(callee(method), value)


def iterable(value: Any) -> Any:
    """What to iterate over in place of `value`."""
    kind, run = type(value), thread.run
    if run is None or kind is tuple or kind is range:
        return value
    if kind is Either:
        return with_values(lambda x: tuple(iterable(x)), value).__iter__()
    if kind is Steps:
        return range(*varying.only((value.start, value.stop, value.step)))
    logs.check_unread(run, value)
    if (start := special_method(value, "__iter__")) is not None:
        value = start()
    if isinstance(value, Iterator):
        if (advance := special_method(value, "__next__")) is not None:
            return _calling(advance)
        use_iterator(value)
    elif not hasattr(kind, "__iter__") and special_method(value, "__getitem__"):
        run.doubt(f"iterates over a {kind.__name__}")
    return value


def _calling(advance: Callable[[], Any]) -> Iterator[Any]:
    while True:
        try:
            item = advance()
        except StopIteration:
            return
        yield item


def _iterator_from(function: Any, *args: Any, **kwargs: Any) -> Any:
    run = thread.run
    assert run
    private = all(id(x) == run.private_iterator for x in args if isinstance(x, Iterator))
    made = new(function(*args, **kwargs))
    run.private_iterator = id(made) if private else 0
    return made


def _over_items(function: Any, *args: Any, **kwargs: Any) -> Any:
    """For a builtin that only moves items about, and so takes any that differ as they are."""
    args = tuple(
        Converted(x)
        if function in (map, filter) and i == 0 and x
        else x
        if isinstance(x, SCALARS)
        else iterable(x)
        for i, x in enumerate(args)
    )
    made = _iterator_from(function, *args, **kwargs)
    return args[0] if args and made is args[0] else made


def _pure(function: Any, *args: Any, **kwargs: Any) -> Any:
    """For a builtin that changes nothing, and needs real values."""
    run = thread.run
    assert run
    args = tuple(list(iterable(x)) if isinstance(x, Iterator) else x for x in args)
    logs.check_unread(run, args)
    if "key" in kwargs:
        kwargs["key"] = kwargs["key"] and Converted(kwargs["key"])
    found = list(varying.differing_in((args, kwargs))) if run.has_varying else []
    if not found:
        return _noted(function(*args, **kwargs), args)
    if any(type(x) is Either for x in found) or "key" in kwargs or _holds_tensor((args, kwargs)):
        return with_values(lambda a, k: _pure(function, *a, **k), args, kwargs, deep=True)
    if not kwargs and all(isinstance(x, (Varying, type, *SCALARS)) for x in args):
        return varying.each(function, *args)
    examples, calls = varying.for_each((args, kwargs))
    return _noted(varying.gathered(examples, [function(*a, **k) for a, k in calls]), args)


def _noted(result: Any, args: tuple[Any, ...]) -> Any:
    return new(result) if type(result) is list and all(result is not x for x in args) else result


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(map(_holds_tensor, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor)


def number_in(value: Any) -> Any:
    """For an argument that Python would read as a number."""
    return (
        varying.read(value)
        if type(value) in TENSORS and value.numel() == 1 and C.varies(value)
        else value
    )


def _of_numbers(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _pure(function, *map(number_in, args), **kwargs)


def _by_method(function: Any, name: str, reads: bool = False) -> Callable[..., Any]:
    """For a builtin that calls a special method of its first argument."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not args or len(args) > 1 or kwargs:
            return _pure(function, *args, **kwargs)
        (value,) = args
        if type(value) is Either:
            return with_values(call, value)
        if (method := special_method(value, name)) is not None:
            return method()
        value = number_in(value) if reads else value
        if type(value) is Varying:
            return value if function is value.kind else varying.each(function, value)
        if function is len and (run := thread.run):
            logs.check_unread(run, value if isinstance(value, list) else None)
            return len(value)
        return _pure(function, value)

    return call


def _of_first(function: Any) -> Callable[..., Any]:
    """For a builtin that asks what its first argument is, and not what is in it."""

    def call(value: Any, *rest: Any) -> Any:
        if type(value) is Varying and value.kind:
            return function(value.kind(), *rest)
        if type(value) is Varying:
            return with_values(lambda i: function(value.table[i], *rest), _first_of_its_type(value))
        return with_values(call, value, *rest) if type(value) is Either else function(value, *rest)

    return call


def _first_of_its_type(value: Varying) -> Any:
    assert value.table is not None
    places = {type(x): i for i, x in enumerate(value.table)}
    return varying.each(lambda x: places[type(x)], value)


def _of_container(method: Any, *args: Any, **kwargs: Any) -> Any:
    run, owner, name = thread.run, method.__self__, method.__name__
    assert run
    if (
        name == "append"
        and type(owner) is list
        and len(args) == 1
        and logs.try_to_log(run, owner, *args)
    ):
        return None
    logs.check_unread(run, owner if isinstance(owner, list) else None)
    if name not in _READ_A_CONTAINER or isinstance(owner, collections.defaultdict):
        run.will_change(owner, owner)
    if name in ("extend", "update", "extendleft"):
        args = tuple(map(iterable, args))
    if kwargs.get("key"):
        kwargs["key"] = Converted(kwargs["key"])
    result = method(*args, **kwargs)
    return new(result) if name == "copy" else result


def _copied(function: Any, original: Any, **changes: Any) -> Any:
    if type(original) is Either:
        return with_values(partial(_copied, function, **changes), original)
    if hasattr(original, "__post_init__" if changes else "__copy__"):
        doubt(f"copies a {type(original).__name__}")
    made = function(original, **changes)
    return made if made is original else new(made)


def _instance(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if issubclass(cls, BaseException):
        return cls(*varying.first(args), **kwargs)
    if cls is SimpleNamespace or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        return new(cls(*args, **kwargs))
    if is_trusted(cls) or cls.__module__ in ("torch", "torch._C"):
        return new(numbers.call(cls, args, kwargs))
    if type(cls.__new__) is not FunctionType and cls.__new__ is not object.__new__:
        return new(_unknown(cls, *args, **kwargs))
    made = (
        new(object.__new__(cls))
        if cls.__new__ is object.__new__
        else callee(cls.__new__)(cls, *args, **kwargs)
    )
    if not isinstance(made, cls):
        return made
    init = type(made).__init__
    if (
        dataclasses.is_dataclass(cls)
        and type(init) is FunctionType
        and not source.converted(init, RUNTIME)
    ):
        # It was written by `dataclass`, and only assigns.
        if hasattr(cls, "__post_init__"):
            return new(_unknown(cls, *args, **kwargs))
        init(made, *args, **kwargs)
    elif init is object.__init__:
        init(made, *args, **kwargs)
    else:
        callee(init)(made, *args, **kwargs)
    return made


def _output(function: Any, *args: Any, **kwargs: Any) -> None:
    """`print` or a logger: once for each example if what it is given differs, and otherwise once."""
    found = list(varying.differing_in(args))
    if any(type(x) is Either for x in found):
        return with_values(lambda a: _output(function, *a, **kwargs), args, deep=True)
    for given in varying.for_each(args)[1] if found else [args]:
        function(*given, **kwargs)


def _extreme(function: Any, beats: Any, *args: Any, **kwargs: Any) -> Any:
    items = list(args) if len(args) > 1 else [x for given in args for x in iterable(given)]
    key = kwargs.get("key")
    if not items or set(kwargs) - {"key", "default"}:
        return function(*([items] if len(args) == 1 else args), **kwargs)
    if key is None and all(isinstance(x, (Varying, *SCALARS)) for x in items):
        return _pure(function, *items) if len(items) > 1 else items[0]
    keys = items if key is None else [callee(key)(x) for x in items]
    return callee(library.extreme)(items, keys, beats)


def _range(*args: Any) -> Any:
    bounds = [
        number_in(x) if isinstance(x, Tensor) and not x.is_floating_point() else x for x in args
    ]
    return range(*varying.only(bounds))


def steps(function: Any, *args: Any) -> Any:
    """For `range(...)` as the iterable of a `for`, where its bounds may differ."""
    if function is not range or not 1 <= len(args) <= 3:
        return callee(function)(*args)
    bounds = [
        number_in(x) if isinstance(x, Tensor) and not x.is_floating_point() else x for x in args
    ]
    start, stop, step = [0, *bounds, 1] if len(args) == 1 else [*bounds, 1][:3]
    if (
        type(step) is int
        and step
        and Varying in map(type, bounds)
        and all(type(x) is int or (type(x) is Varying and x.kind is int) for x in bounds)
    ):
        return Steps(start, stop, step)
    return range(*varying.only(bounds))


def _next(iterator: Any, *default: Any) -> Any:
    return next(iterable(iterator) if isinstance(iterator, Iterator) else iterator, *default)


def _tolist(method: Any) -> Any:
    tensor = method.__self__
    if not C.varies(tensor) or tensor.numel() > _MOST_LISTED:
        return method()
    return new([_tolist(row.tolist) for row in tensor]) if tensor.dim() else varying.read(tensor)


def _all_match(
    compare: Callable[..., Tensor], function: Any, a: Any, b: Any, *rest: Any, **options: Any
) -> Any:
    comparable = (
        type(a) in TENSORS and type(b) in TENSORS and (a.shape, a.dtype) == (b.shape, b.dtype)
    )
    return (
        flag(compare(a, b, *rest, **options).all())
        if comparable
        else _trusted(function, a, b, *rest, **options)
    )


# Each element becomes a `Varying` of its own.
_MOST_LISTED = 256

_OF_TENSORS: dict[str, Callable[..., Any]] = {
    "item": lambda method: varying.read(method.__self__),
    "tolist": _tolist,
    "is_nonzero": lambda method: flag(method.__self__),
    "equal": lambda method, *args: callee(torch.equal)(method.__self__, *args),
    "allclose": lambda method, *args, **options: callee(torch.allclose)(
        method.__self__, *args, **options
    ),
}

_SPECIAL: dict[Any, Callable[..., Any]] = {
    **{f: _by_method(f, f"__{f.__name__}__", reads=True) for f in (int, float, complex)},
    **{f: _by_method(f, f"__{f.__name__}__") for f in (len, abs, str, repr, hash, round)},
    **{f: _of_first(f) for f in (isinstance, callable, type, id)},
    **{
        f: partial(_over_items, f)
        for f in (list, tuple, dict, set, frozenset, zip, enumerate, reversed, iter, map, filter)
    },
    **{
        f: partial(_over_items, f)
        for f in (collections.deque, collections.OrderedDict, collections.defaultdict)
    },
    **{f: partial(_pure, f) for f in (sorted, divmod, pow, format, ord, chr, issubclass)},
    **{f: partial(_output, f) for f in (print, warnings.warn)},
    **{f: lambda *args, f=f: f(*args) for f in (slice, super, object)},
    bool: lambda value=False: flag(value),
    range: _range,
    next: _next,
    sum: lambda items, start=0: sum(iterable(items), start),
    min: partial(_extreme, min, operator.lt),
    max: partial(_extreme, max, operator.gt),
    any: lambda items: callee(library.any_of)(items),
    all: lambda items: callee(library.all_of)(items),
    torch.equal: partial(_all_match, torch.eq, torch.equal),
    torch.allclose: partial(_all_match, torch.isclose, torch.allclose),
    partial: lambda *args, **kwargs: partial(*args, **kwargs),
}


def add_special(function: Any, replacement: Callable[..., Any]) -> None:
    _SPECIAL[function] = replacement
