"""What converted code calls in place of a function. See Note [Rejoining]."""

import abc
import contextvars
import copy
import copyreg
import inspect
import logging
import types
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torchext import _torch
from torchext._torch import modules
from torchext.control.convert import source
from torchext.control.convert.nodes import Unconvertible
from torchext.control.eager import (
    access,
    containers,
    foreign,
    iteration,
    numbers,
    per_example,
    py_builtins,
    rng,
    trust,
)
from torchext.control.eager.branches import not_, specialize
from torchext.control.eager.foreign import Converted
from torchext.control.eager.merging import attributes_of
from torchext.control.eager.per_example import KINDS, TENSORS
from torchext.control.eager.run import active, new
from torchext.core.native import C
from torchext.core.transformed import Transformed

# What converted code has as `rt`. `runtime.py` fills it.
BACK_END = types.ModuleType("rt")
converter = source.Converter(BACK_END)

# For `C.callee`, which asks here only about the rest: what to call for these functions and classes,
KNOWN: dict[Any, Callable[..., Any]] = {}
# and the converted code for these ids of code objects.
CONVERTED_CODES = trust.USERS_CODES
# The functions that it has made from those, until the outermost run ends.
RECENT: dict[FunctionType, FunctionType] = {}
# Replacements for methods of tensors. `overloads/` fills it, and adds to `KNOWN`.
TENSOR_OVERLOADS: dict[str, Callable[..., Any]] = {}

# These change a tensor's autograd state or its storage, for all the examples that share it.
TENSOR_MUTATORS = frozenset(
    """requires_grad_ detach_ retain_grad register_hook register_post_accumulate_grad_hook
    share_memory_ apply_""".split()  # noqa: SIM905
)
# Trusted Python that only calls operators, so that a call of it can be repeated.
_OPERATORS = ("torch.functional", "torch.nn.functional", "torch._tensor", "torch._jit_internal")
# Our transforms that call their function at once.
_RECORDING = ("vjp", "jvp", "linearize")
_MAY_BE_KNOWN = (FunctionType, types.BuiltinFunctionType, type)
_GUARDED = type(C.guarded(None, None))
_C_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
_UNBOUND_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)


def callee(function: Any) -> Any:
    """What to call in place of `function`: its converted form, an overload or a guarded call."""
    kind = type(function)
    if kind in _MAY_BE_KNOWN and (known := KNOWN.get(function)):
        return known
    if kind in _C_METHODS:
        return _builtin(function)
    if kind is type or kind is abc.ABCMeta:
        return MethodType(_instantiate, function)
    if kind is FunctionType:
        return _python(function)
    if kind is MethodType:
        return _method(function.__func__, function.__self__)
    if kind in _UNBOUND_C_METHODS:
        return partial(_unbound, function)
    if kind is _GUARDED:
        return function
    if kind is types.GenericAlias:
        return C.callee(function.__origin__)
    if kind in (Converted, staticmethod):
        return C.callee(function.__wrapped__)
    if kind is partial:
        return partial(C.callee(function.func), *function.args, **function.keywords)
    if kind in KINDS:
        return lambda *args, **kwargs: specialize(lambda f: C.callee(f)(*args, **kwargs), function)
    if issubclass(kind, Transformed):
        copied = copy.copy(function)
        copied._func = Converted(function._func)
        return copied
    if type(method := trust.on_class(kind, "__call__")) is FunctionType:
        return _method(method, function)
    if trust.is_users_method(method):
        return C.callee(trust.bound(method, function, kind))
    if issubclass(kind, type):
        return partial(_instantiate, function)
    return partial(foreign.call, function) if callable(function) else function


# ---- Python


def _python(function: FunctionType) -> Any:
    if converter.has_made(function.__code__):
        return function
    if not trust.is_trusted(function) or source.is_inner(function.__code__):
        converted, code = _converted(function), function.__code__
        # A trusted module's code is converted only for what some of its closures hold.
        is_always = not trust.is_in_trusted_module(function) and id(code) not in CONVERTED_CODES
        if is_always and type(converted) is FunctionType and converted.__code__ is not code:
            CONVERTED_CODES[id(code)] = converted.__code__
            source.when_freed(code, CONVERTED_CODES.pop, id(code), None)
        return converted
    if _is_special(function.__name__):
        guarded: Any = partial(call_trusted, function)
    elif trust.is_inert(function):
        guarded = partial(_call_inert, function)
    else:
        guarded = C.guarded(
            function, call_torch if trust.module_of(function) in _OPERATORS else call_trusted
        )
    if function.__closure__ is None and "<locals>" not in function.__code__.co_qualname:
        KNOWN[function] = guarded
    return guarded


def _converted(function: FunctionType) -> Any:
    try:
        converted = converter.converted(function)
    except Unconvertible as reason:
        return _without_source(function, str(reason))
    if converted.__code__.co_flags & inspect.CO_GENERATOR:
        return partial(_started, converted)
    return converted


def _started(generator_function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return new(generator_function(*args, **kwargs))


def _without_source(function: FunctionType, reason: str) -> Any:
    if trust.module_of(function).startswith("namedtuple_"):
        return function
    if trust.is_generated(function):
        if function.__name__ == "__init__":
            return partial(_fill_dataclass, function)
        if function.__name__ == "__eq__":
            return Converted(py_builtins.dataclass_eq)
        return partial(_on_fields, function)
    what = f"{function.__qualname__} is called, which cannot be converted, as {reason}"
    active().unconverted(what, "Define it in a file, or call it before the examples part")
    return function


def _on_fields(method: FunctionType, /, *args: Any) -> Any:
    for each in args:
        trust.check_methods(each, method.__name__)
    return method(*args)


def _fill_dataclass(init: FunctionType, made: Any, /, *args: Any, **kwargs: Any) -> None:
    """A dataclass's `__init__` has no source, so run it on a blank object and replay that."""
    finishing = []

    class Blank:
        def __post_init__(self, *given: Any) -> None:
            finishing.append(given)

    # It has each field's default factory in its closure or its globals.
    fields = type(made).__dataclass_fields__
    factories = [x.default_factory for x in fields.values() if callable(x.default_factory)]
    swapped = {id(x): Converted(x) for x in factories}
    held = (swapped.get(id(x.cell_contents), x.cell_contents) for x in init.__closure__ or ())
    closure = tuple(map(types.CellType, held)) if swapped else init.__closure__
    own = FunctionType(init.__code__, init.__globals__, init.__name__, init.__defaults__, closure)
    own.__kwdefaults__, own.__qualname__ = init.__kwdefaults__, init.__qualname__
    own(blank := Blank(), *args, **kwargs)
    assign = access.set_plainly if type(made).__dataclass_params__.frozen else access.set_attribute
    for name, value in vars(blank).items():
        assign(made, name, value)
    for arguments in finishing:
        C.callee(made.__post_init__)(*arguments)


def _method(function: Any, owner: Any) -> Any:
    kind = type(owner)
    if function is nn.Module.__call__ and issubclass(kind, nn.Module):
        return C.callee(modules.call_target(owner))
    if (
        type(function) is FunctionType
        and function.__name__ == "__call__"
        and trust.is_inert(function)
    ):
        # An object that stands for a function or a generic class of the user's.
        held = attributes_of(owner) or {}
        if "__origin__" in held or any(map(trust.is_users_callable, held.values())):
            return MethodType(_converted(function), owner)
    return MethodType(C.callee(function), owner)


def _is_special(name: str) -> bool:
    return name in TENSOR_MUTATORS or name in numbers.FROM_DATA or name == "backward"


def call_trusted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls, unconverted, a function that `trust.py` lists, or one of torch's C."""
    name, first = getattr(function, "__name__", ""), args[0] if args else None
    if name in TENSOR_MUTATORS and isinstance(first, Tensor):
        if not (name == "requires_grad_" and _changes_nothing(*args, **kwargs)):
            access.will_change_tensor(first, f"calls {name} on")
        if name.endswith("_hook") and len(args) == 2:
            return function(first, Converted(args[1]))
    elif isinstance(first, torch.autograd.function.FunctionCtx):
        access.will_change_attributes(first)
    is_repeatable = type(function) is not FunctionType or trust.module_of(function) in _OPERATORS
    return _call(function, args, kwargs, is_repeatable and name not in ("apply", "backward"))


def _call_inert(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], logging.Logger):
        return foreign.output(function, *args, **kwargs)
    if args and function.__qualname__ in _RECORDING and function.__module__.startswith("torchext"):
        return function(Converted(args[0]), *args[1:], **kwargs)
    # It only passes a list on, which is no reading of it.
    reads = C.record_reads(None)
    leaves = per_example.leaves_of((args, kwargs))
    C.record_reads(reads)
    for leaf in leaves:
        if type(leaf) in KINDS or numbers.is_overridden(leaf):
            return numbers.call(function, args, kwargs, False)
    return function(*args, **kwargs)


def call_torch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of torch's operators."""
    if isinstance(owner := getattr(function, "__self__", None), Tensor):
        function, args = getattr(_torch.TensorBase, function.__name__), (owner, *args)
    return _call(function, args, kwargs, True)


def _call(function: Any, args: Any, kwargs: dict[str, Any], is_repeatable: bool) -> Any:
    if type(function) is FunctionType and function.__name__ != "apply":
        given = (x for x in (*args, *kwargs.values()) if type(x) not in TENSORS)
        if any(map(_is_callback, given)):
            return _converted(function)(*args, **kwargs)
    return numbers.call(function, args, kwargs, is_repeatable)


def _is_callback(value: Any) -> bool:
    """Whether calling it runs the user's Python, or may change a container."""
    is_method = type(value) in _C_METHODS and isinstance(value.__self__, containers.CONTAINERS)
    return is_method or trust.is_users_callable(value)


def _changes_nothing(tensor: Tensor, requires_grad: Any = True) -> bool:
    return access.attribute(tensor, "requires_grad") is requires_grad


# ---- Classes


def _instantiate(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    create, init = cls.__new__, trust.on_class(cls, "__init__")
    if issubclass(cls, BaseException):
        args, kwargs = per_example.of_first((args, kwargs))
    elif trust.is_in_trusted_module(cls) or cls.__module__ in ("torch", "torch._C"):
        return new(numbers.call(cls, args, kwargs, False))
    if create is object.__new__ and init is not object.__init__:
        made = _new_object(create(cls))
    elif type(create) is FunctionType:
        made = C.callee(create)(cls, *args, **kwargs)
    elif issubclass(cls, (*containers.CONTAINERS, BaseException, types.SimpleNamespace)):
        made = _new_object(create(cls, *args, **kwargs))
    elif trust.is_users_method(init):
        made = _new_object(C.callee(create)(cls, *args, **kwargs))
    else:
        return foreign.call(cls, *args, **kwargs)
    if type(made) in KINDS:
        return specialize(lambda x: _initialized(cls, x, args, kwargs), made)
    return _initialized(cls, made, args, kwargs)


def _initialized(cls: type, made: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    kind = type(made)
    if not type.__subclasscheck__(cls, kind):
        return made
    if (init := trust.on_class(kind, "__init__")) is not object.__init__:
        method = (
            MethodType(init, made) if type(init) is FunctionType else trust.bound(init, made, kind)
        )
        is_plain = type(init) in _UNBOUND_C_METHODS and not isinstance(made, containers.CONTAINERS)
        if (result := (method if is_plain else C.callee(method))(*args, **kwargs)) is not None:
            raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
    return made


# ---- C


def _builtin(function: Any) -> Any:
    owner, name = function.__self__, function.__name__
    kind = type(owner)
    if name == "__getattribute__":
        return partial(access.own_attribute, owner)
    if kind in containers.KINDS_IN_C and name not in _OF_OBJECTS:
        return MethodType(containers.call_method, function)
    if kind is str or kind is torch.Size:
        return C.guarded(function, foreign.pure)
    if issubclass(kind, Tensor) and hasattr(_torch.TensorBase, name) and name != "__setattr__":
        if name in TENSOR_OVERLOADS and (kind in TENSORS or not numbers.is_overridden(owner)):
            return partial(TENSOR_OVERLOADS[name], owner)
        return partial(call_trusted, getattr(_torch.TensorBase, name), owner)
    module = getattr(function, "__module__", None) or ""
    if module.startswith("torchext"):
        return partial(call_trusted, function)
    if owner is None or kind is types.ModuleType or module.partition(".")[0] == "torch":
        if module.partition(".")[0] == "torch":
            is_special = _is_special(name)
            known = (
                partial(call_trusted, function) if is_special else C.guarded(function, call_torch)
            )
        else:
            known = partial(foreign.math if module in ("math", "cmath") else foreign.call, function)
        return KNOWN.setdefault(function, known) if kind is types.ModuleType or module else known
    has_its_own = (issubclass(kind, containers.CONTAINERS) and name == "__ne__") or (
        issubclass(kind, foreign.IMMUTABLE) and not name.endswith("attr__")
    )
    if name in _OF_OBJECTS and not has_its_own:
        return partial(_OF_OBJECTS[name], function, owner)
    if issubclass(kind, type):
        if name == "__call__":
            return partial(_instantiate, owner)
        if name == "apply" and issubclass(kind, torch.autograd.function.FunctionMeta):
            return partial(call_trusted, function)
        if name == "__new__":
            return partial(_create, function)
    elif issubclass(kind, containers.CONTAINERS):
        return partial(containers.call_method, function)
    elif issubclass(kind, foreign.IMMUTABLE):
        return partial(foreign.pure, function)
    elif (name in ("__init__", "__hash__", "__repr__") and function.__objclass__ is object) or (
        issubclass(kind, BaseException) and name in ("__init__", "with_traceback")
    ):
        return function
    elif kind is contextvars.ContextVar:
        return function  # A join checks those.
    elif kind is torch.Generator:
        return partial(rng.call_method, function)
    elif iteration.is_iterator(owner) and not hasattr(kind, "write"):
        active().will_advance(owner)
        return partial(iteration.whole_step, function)
    return partial(foreign.call, function)


def _unbound(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args:
        return method(**kwargs)
    bind = lambda owner: C.callee(method.__get__(owner, type(owner)))(*args[1:], **kwargs)  # noqa: E731
    return method(*args, **kwargs) if args[0] is None else specialize(bind, args[0])


def _new_object(made: Any) -> Any:
    if (table := attributes_of(made)) is not None:
        new(table)
    return new(made)


def _create(create: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The `__new__` of a class that is written in C."""
    base = create.__self__
    if base is tuple and len(args) == 2:
        return new(create(args[0], iteration.iterable(args[1])))
    if issubclass(base, (*containers.CONTAINERS, BaseException)) or base is object:
        return _new_object(create(*args, **kwargs))
    return foreign.call(create, *args, **kwargs)


def _not_equal(method: Any, owner: Any, other: Any) -> Any:
    if method.__objclass__ is not object:
        return foreign.pure(method, other)
    is_equal = C.callee(type(owner).__eq__)(owner, other)
    return specialize(lambda x: x if x is NotImplemented else not_(x), is_equal, kinds=_CHOICES)


def _equal(method: Any, owner: Any, other: Any) -> Any:
    if isinstance(owner, containers.CONTAINERS):
        return containers.call_method(method, other)
    if owner is not other and type(owner) is type(other):
        active().check_identity(owner, other)
    return specialize(method, other)


def _reduce(method: Any, owner: Any, protocol: int) -> Any:
    """`object.__reduce_ex__`, on which `copy` relies."""
    if (own := trust.special_method(owner, "__reduce__")) is not None:
        return own()
    get_state = trust.special_method(owner, "__getstate__")
    if get_state and type(owner).__new__ is object.__new__ and protocol >= 2:
        return copyreg.__newobj__, (type(owner),), get_state(), None, None  # type: ignore[attr-defined]
    trust.check_methods(owner, "__getstate__", "__getnewargs__", "__getnewargs_ex__")
    for holder in (owner, attributes_of(owner)):
        if containers.is_uneven(holder):
            return containers.settled(holder, partial(_reduce, method, owner, protocol))
    active().reads.update(attributes_of(owner) or (), [id(owner)])
    parts = method(protocol)
    for items in parts[3:5] if type(parts) is tuple else ():
        new(items)
    return parts


_CHOICES = (per_example.PerExampleChoice,)
# The C methods that every object has, and that may call the user's Python.
_OF_OBJECTS: dict[str, Callable[..., Any]] = {
    "__setattr__": lambda method, owner, name, x: access.set_plainly(owner, name, x, method),
    "__delattr__": lambda method, owner, name: access.delete_plainly(owner, name, method),
    "__eq__": _equal,
    "__ne__": _not_equal,
    "__reduce_ex__": _reduce,
}
