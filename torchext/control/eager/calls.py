"""What converted code calls in place of a function. See Note [Rejoining]."""

import collections
import copy
import enum
import inspect
import logging
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torchext import _torch
from torchext._torch import modules
from torchext.control.convert import source
from torchext.control.eager import logs, numbers, per_example, trust
from torchext.control.eager.branches import specialize
from torchext.control.eager.per_example import SCALARS, TENSORS, PerExampleChoice, PerExampleValue
from torchext.control.eager.run import Run, abandon_if_in_branch, new, thread
from torchext.core.native import C
from torchext.core.transformed import Transformed

# The cell of `rt` in every converted function. `runtime.py` fills it.
RUNTIME = types.CellType()
# Replacements for functions, and for methods of tensors. `overloads.py` fills both.
OVERLOADS: dict[Any, Callable[..., Any]] = {}
TENSOR_OVERLOADS: dict[str, Callable[..., Any]] = {}

CONTAINERS = (list, dict, set, collections.deque)
_IMMUTABLE = (*SCALARS, bytes, tuple, frozenset, range, slice, torch.dtype, torch.device, enum.Enum)
_LEAVES = frozenset((*TENSORS, *SCALARS, torch.dtype, torch.Size))


class Converted:
    """Wraps a callback, so that it runs converted even when unconverted code calls it."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return callee(self.__wrapped__)(*args, **kwargs)


def callee(function: Any) -> Any:
    """What to call in place of `function`: its converted form, an overload or a guarded call."""
    run, kind = thread.run, type(function)
    if run is None:
        return function
    if kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
        return _builtin(run, function)
    if kind is FunctionType:
        return OVERLOADS.get(function) or _python(run, function)
    if kind is MethodType:
        return _method(function)
    if kind is Converted:
        return callee(function.__wrapped__)
    if kind is partial:
        return partial(callee(function.func), *function.args, **function.keywords)
    if kind is types.MethodDescriptorType or kind is types.WrapperDescriptorType:
        return partial(_unbound, function)
    if kind is PerExampleChoice:
        return lambda *args, **kwargs: specialize(lambda f: callee(f)(*args, **kwargs), function)
    if isinstance(function, Transformed):
        copied = copy.copy(function)
        copied._func = Converted(function._func)
        return copied
    if type(method := kind.__call__) is FunctionType:
        return _method(MethodType(method, function))
    if isinstance(function, type):
        return OVERLOADS.get(function) or partial(_instantiate, function)
    return partial(unknown, function) if callable(function) else function


def special_method(value: Any, name: str) -> Any:
    """`value`'s method of that name, converted, if it is the user's Python; otherwise None."""
    method = getattr(type(value), name, None)
    return MethodType(callee(method), value) if trust.is_users_python(method) else None


# ---- Python


def _python(run: Run, function: FunctionType) -> Any:
    if trust.is_trusted(function) and function is not inspect.stack:
        return partial(trusted, function)
    if (converted := source.converted(function, RUNTIME)) is not None:
        if converted.__code__.co_flags & inspect.CO_GENERATOR:
            return lambda *args, **kwargs: new(converted(*args, **kwargs))
        return converted
    if function.__code__.co_qualname == "__create_fn__.<locals>.__init__":
        return partial(_fill_dataclass, function)
    name = function.__qualname__
    # These only make text for a person to read, and `torch.manual_seed` calls the first.
    is_display = function in (traceback.format_stack, traceback.print_stack)
    if not (is_display or source.FRAME_GETTERS.isdisjoint(function.__code__.co_names)):
        run.hit_unconvertible = True
        reason = f"{name} reads the stack, where converted code has other frames"
        run.regroup(reason, "Pass it what it looks for")
    # Unconverted code would mistake a per-example value in an object for a plain one.
    if run.has_per_example:
        run.hit_unconvertible = True
        run.regroup(f"{name} is called, which cannot be converted", "Define it in a file")
    run.abandon_if_in_branch(f"calls {name}, which cannot be converted")
    return function


def _method(method: MethodType) -> Any:
    owner = method.__self__
    if isinstance(owner, logging.Logger):
        return partial(output, method)
    if isinstance(owner, torch.autograd.function.FunctionCtx):
        abandon_if_in_branch(f"calls ctx.{method.__name__}")
    if method.__func__ is not nn.Module.__call__ or not isinstance(owner, nn.Module):
        return MethodType(callee(method.__func__), owner)
    return callee(modules.call_target(owner))


def _instantiate(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if issubclass(cls, BaseException):
        return cls(*per_example.of_first(args), **per_example.of_first(kwargs))
    if cls is types.SimpleNamespace or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        return new(cls(*args, **kwargs))
    if trust.is_trusted(cls) or cls.__module__ in ("torch", "torch._C"):
        logs.check_unread(thread.run, args)
        return new(numbers.call(cls, args, kwargs))
    if cls.__new__ is object.__new__:
        made = new(object.__new__(cls))
    elif type(cls.__new__) is FunctionType:
        made = callee(cls.__new__)(cls, *args, **kwargs)
    elif issubclass(cls, CONTAINERS):
        made = new(cls.__new__(cls))
    else:
        return new(unknown(cls, *args, **kwargs))
    if not isinstance(made, cls):
        return made
    init = type(made).__init__
    if init is not object.__init__ or cls.__new__ is object.__new__:
        callee(init)(made, *args, **kwargs)
    return made


def _fill_dataclass(init: FunctionType, made: Any, /, *args: Any, **kwargs: Any) -> None:
    """A dataclass's `__init__` has no source, so run it on a blank object and replay that."""
    finishing = []

    class Blank:
        def __post_init__(self, *given: Any) -> None:
            finishing.append(given)

    init(blank := Blank(), *args, **kwargs)
    given, fields = set(map(id, (*args, *kwargs.values()))), made.__dataclass_fields__
    assign = set_attribute if made.__dataclass_params__.frozen else callee(setattr)
    for name, value in vars(blank).items():
        is_new = fields[name].default_factory in CONTAINERS and id(value) not in given
        assign(made, name, new(value) if is_new else value)
    for arguments in finishing:
        callee(made.__post_init__)(*arguments)


def trusted(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls, unconverted, a function that `trust.py` lists."""
    run, name = thread.run, getattr(function, "__name__", "")
    if name in trust.TENSOR_MUTATORS and args and isinstance(args[0], Tensor):
        will_change_tensor(args[0], f"calls {name} on")
    if name.endswith("_hook") and len(args) == 2 and isinstance(args[0], Tensor):
        return function(args[0], Converted(args[1]))
    # torch would read a tensor `alpha` or `value` with `item()`, and so split the batch.
    if isinstance(scale := kwargs.get(key := numbers.scale_of(name)), Tensor):
        kwargs[key] = scale if scale.requires_grad or scale.dim() else as_number(scale)
    if name in ("vjp", "jvp") and function.__module__.startswith("torchext.transforms") and args:
        return function(Converted(args[0]), *args[1:], **kwargs)
    if run is None or not run.has_per_example:
        return function(*args, **kwargs)
    if not kwargs and _LEAVES.issuperset(map(type, args)):
        return function(*args)
    logs.check_unread(run, (*args, *kwargs.values()))
    return numbers.call(function, args, kwargs)


# ---- C


def _builtin(run: Run, function: Any) -> Any:
    owner, name = function.__self__, function.__name__
    # Evaluating the arguments may yet make the first per-example value. Most of torch's
    # functions then reach its `__torch_function__`, but not these.
    is_direct = not (run.has_per_example or name in numbers.FROM_DATA or numbers.scale_of(name))
    if isinstance(owner, Tensor):
        if name in TENSOR_OVERLOADS:
            return partial(TENSOR_OVERLOADS[name], owner)
        if is_direct and name not in trust.TENSOR_MUTATORS:
            return function
        return partial(trusted, getattr(_torch.TensorBase, name), owner)
    module = getattr(function, "__module__", None) or ""
    if name in trust.OPTIMIZER_INTERNALS:
        return function
    if owner is None or type(owner) is types.ModuleType or module.startswith("torchext"):
        if overload := OVERLOADS.get(function):
            return overload
        if trust.is_trusted_builtin(module, name):
            return function if is_direct else partial(trusted, function)
        if module in ("math", "cmath"):
            return lambda *args, **kwargs: pure(function, *map(as_number, args), **kwargs)
    elif name == "apply" and isinstance(owner, torch.autograd.function.FunctionMeta):
        return partial(trusted, function)
    elif name == "__new__":
        return lambda *args, **kwargs: new(function(*args, **kwargs))
    elif getattr(function, "__objclass__", None) is object:
        return partial(set_attribute, owner) if name == "__setattr__" else function
    elif isinstance(owner, CONTAINERS):
        return partial(_container_method, run, function)
    elif isinstance(owner, _IMMUTABLE):
        return partial(pure, function)
    elif isinstance(owner, Iterator):
        run.will_advance(owner)
        return function
    return partial(unknown, function)


def _unbound(method: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    return specialize(lambda x: callee(method.__get__(x))(*args, **kwargs), owner)


def unknown(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls code with unknown effects: on concrete values, and never inside a branch."""
    is_bound = type(function) is types.BuiltinFunctionType  # pybind11 mangles the full name.
    name = getattr(function, "__name__" if is_bound else "__qualname__", type(function).__name__)
    abandon_if_in_branch(f"calls {name}, which may change something")
    if not (run := thread.run):
        return function(*args, **kwargs)
    given = (*args, *kwargs.values())
    logs.check_unread(run, given)
    for value in given:
        if isinstance(value, Iterator):
            run.will_advance(value)
        elif isinstance(value, CONTAINERS):
            run.will_change(value, value)
        is_object = not isinstance(value, PerExampleValue)
        if run.has_per_example and is_object and _may_hold_per_example(value):
            hint = "Give it tensors, or compute it with torch operators"
            run.hit_unconvertible = True
            run.regroup(f"{name} is given an object in which values may differ", hint)
    args, kwargs = per_example.concretize((args, kwargs))
    # What it returns may keep an iterator, and advance it later.
    keeps = isinstance(function, type) and issubclass(function, Iterator)
    return function(*(map(iterable, args) if keeps else args), **kwargs)


def _may_hold_per_example(value: Any) -> bool:
    inside = getattr(value, "__dict__", None) if not isinstance(value, type | Tensor) else None
    is_callback = type(value) in (FunctionType, MethodType)
    return is_callback or per_example.occurs_in((value, inside))


def _has_users_methods(value: Any) -> bool:
    """Whether `value` has a user's special method, which a builtin would call unconverted."""
    if isinstance(value, (*TENSORS, *SCALARS, PerExampleValue)):
        return False
    if isinstance(value, (tuple, *CONTAINERS)):
        return any(map(_has_users_methods, value))
    names = "__lt__", "__gt__", "__format__", "__str__", "__float__", "__index__"
    return any(trust.is_users_python(getattr(type(value), name, None)) for name in names)


def pure(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a builtin that has no side effects, and needs concrete values."""
    run = thread.run
    assert run
    args = tuple(list(iterable(x)) if isinstance(x, Iterator) else x for x in args)
    logs.check_unread(run, args)
    if run.innermost_branch() and not kwargs.get("key") and any(map(_has_users_methods, args)):
        abandon_if_in_branch(f"calls {function.__name__} on an object with methods of its own")
    if kwargs.get("key"):
        kwargs["key"] = Converted(kwargs["key"])
    if not (run.has_per_example and per_example.occurs_in((args, kwargs))):
        result = function(*args, **kwargs)
    elif "key" in kwargs or not per_example.is_data((args, kwargs), type):
        return specialize(lambda a, k: pure(function, *a, **k), args, kwargs, deep=True)
    elif not kwargs and all(map(per_example.is_scalar, args)):
        result = per_example.apply(function, *args)
    else:
        examples, given = per_example.unbatch((args, kwargs))
        indices = per_example.indices(examples)
        result = per_example.apply(lambda i: function(*given[i][0], **given[i][1]), indices)
    return new(result) if type(result) is list and all(result is not x for x in args) else result


def as_number(value: Any) -> Any:
    """A per-example tensor of one element as a `PerExampleScalar`; anything else as it is."""
    varies = type(value) in TENSORS and value.numel() == 1 and C.varies(value)
    return per_example.read(value) if varies else value


def as_integer(value: Any) -> Any:
    is_integral = isinstance(value, Tensor) and not value.is_floating_point()
    return as_number(value) if is_integral else value


def output(function: Any, *args: Any, **kwargs: Any) -> None:
    """`print` or a logger: once for each example if its arguments differ, and otherwise once."""
    if kwargs.get("file") not in (None, sys.stdout, sys.stderr):
        return unknown(function, *args, **kwargs)
    found = list(per_example.per_example_in(args))
    if PerExampleChoice in map(type, found):
        return specialize(lambda given: output(function, *given, **kwargs), args, deep=True)
    for given in per_example.unbatch(args)[1] if found else [args]:
        function(*given, **kwargs)


# ---- Changes


def _container_method(run: Run, method: Any, *args: Any, **kwargs: Any) -> Any:
    owner, name = method.__self__, method.__name__
    is_append = name == "append" and type(owner) is list and len(args) == 1
    if is_append and logs.try_to_log(run, owner, *args):
        return None
    logs.check_unread(run, owner, deep=False)
    if args and (isinstance(owner, dict | set) or name in ("index", "count", "remove")):
        run.check_keys(args[0])
        if name == "get" and isinstance(args[0], PerExampleValue):
            return specialize(lambda key: method(key, *args[1:]), args[0])
    may_insert = name == "__getitem__" and hasattr(owner, "__missing__")
    if may_insert or name not in trust.CONTAINER_READERS:
        run.will_change(owner, owner)
    if name in ("__init__", "extend", "extendleft", "update"):
        args = tuple(map(items_or_mapping, args))
    if kwargs.get("key"):
        kwargs["key"] = Converted(kwargs["key"])
    result = method(*args, **kwargs)
    return new(result) if name == "copy" else result


def will_change_tensor(tensor: Tensor, how: str) -> None:
    if C.is_wider(tensor):
        abandon_if_in_branch(f"{how} a tensor from before it")


def will_set_attribute(owner: Any) -> None:
    if (run := thread.run) is None:
        return
    kind = type(owner)
    if isinstance(owner, Tensor):
        will_change_tensor(owner, "sets an attribute of")
    elif type(held := getattr(owner, "__dict__", None)) is dict and not per_example.has_slots(kind):
        tables = modules.TABLES if isinstance(owner, nn.Module) else ()
        for container in (held, *(held[name] for name in tables if name in held)):
            run.will_change(container, owner)
    elif not run.is_newer(owner, run.sides[-1]):
        run.abandon_if_in_branch(f"sets an attribute of a {kind.__name__}")
        if run.has_per_example and not run.is_newer(owner, run.sides[0]):
            reason = f"an attribute of a {kind.__name__} from outside is set"
            run.regroup(reason, "Return the value")


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """`object.__setattr__`, with the change recorded."""
    will_set_attribute(owner)
    object.__setattr__(owner, name, value)


# ---- Iteration


class _TrackedIterator:
    """Wraps an iterator, and reports each `next` to the run."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> "_TrackedIterator":
        return self

    def __next__(self) -> Any:
        if (advance := special_method(self._iterator, "__next__")) is not None:
            return advance()
        if run := thread.run:
            run.will_advance(self._iterator)
        return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return callee(getattr(self._iterator, name))


def iterable(value: Any) -> Any:
    """What to iterate over in place of `value`."""
    kind, run = type(value), thread.run
    if run is None or kind is tuple or kind is range or kind is _TrackedIterator:
        return value
    if kind is PerExampleChoice:
        return iter(specialize(lambda x: tuple(iterable(x)), value))
    logs.check_unread(run, value, deep=False)
    if (start := special_method(value, "__iter__")) is not None:
        value = start()
    elif not hasattr(kind, "__iter__") and special_method(value, "__getitem__"):
        run.abandon_if_in_branch(f"iterates over a {kind.__name__}")
    return _TrackedIterator(value) if isinstance(value, Iterator) else value


def items_or_mapping(value: Any) -> Any:
    return value if hasattr(type(value), "keys") else iterable(value)
