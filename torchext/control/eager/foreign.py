"""Calls to C code other than torch's, which needs real values and may change anything.

With numbers and strings, such a call is made once for each example, as a loop makes it. That covers
clocks and NumPy's functions. With objects it is made once for all the examples that agree, and any
change to an object from before the branch must be one that can be seen.
"""

import copy
import enum
import sys
import types
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext.control.eager import containers, iteration, per_example, trust
from torchext.control.eager.branches import specialize_deep
from torchext.control.eager.changes import Tail
from torchext.control.eager.merging import attributes_of, state_of
from torchext.control.eager.per_example import (
    SCALARS,
    OptionalItems,
    PerExampleChoice,
    PerExampleScalar,
)
from torchext.control.eager.run import Run, active, new
from torchext.core.containers import Snapshot
from torchext.core.native import C

IMMUTABLE = (*SCALARS, bytes, tuple, frozenset, range, slice, torch.dtype, torch.device, enum.Enum)
_ITERATING = frozenset(["join", "fsum", "prod", "union", "intersection", "difference"])
# Per-example values that no one call can be made with.
_STRUCTURES = (PerExampleChoice, OptionalItems)
# The special methods by which C turns an object into a number or text, or orders it.
_CONVERSIONS = "__index__", "__float__", "__int__", "__format__", "__str__", "__repr__", "__lt__"
_PROTOCOLS = (
    *_CONVERSIONS[:3],
    "__lt__",
    "__eq__",
    "__hash__",
    "__iter__",
    "__getitem__",
    "__array__",
)


class Converted:
    """Wraps a callback, so that it runs converted even when unconverted code calls it."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function
        self.__doc__ = function.__doc__ if type(function) is types.FunctionType else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        return (C.callee(function) if active().level else function)(*args, **kwargs)


def for_each(function: Any, args: Any, kwargs: dict[str, Any], *also: Tensor) -> Any:
    """Calls `function` for each example. The arguments may hold per-example scalars."""
    if not (kwargs or also) and all(map(per_example.is_scalar, args)):
        return per_example.apply(function, *args)
    examples, given = per_example.unbatch((args, kwargs), *also)
    call = lambda i: function(*given[i][0], **given[i][1])  # noqa: E731
    return per_example.apply(call, per_example.indices(examples))


def _with_structure(use: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    containers.check_order((args, kwargs))
    return specialize_deep(use, args, kwargs, kinds=_STRUCTURES)


def pure(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a builtin that has no side effects."""
    if not kwargs and all(type(x) in SCALARS for x in args):
        return C.retried(function, *args)
    if function.__name__ in _ITERATING and args and hasattr(function, "__self__"):
        args = C.callee(list)(args[0]), *args[1:]
    owner = getattr(function, "__self__", None)
    if isinstance(owner, tuple) and not per_example.is_data(owner, torch.dtype):
        function, args = getattr(tuple, function.__name__), (owner, *args)
    if not kwargs and PerExampleScalar in map(type, args) and all(map(per_example.is_scalar, args)):
        return per_example.apply(function, *args)

    def call(args: Any, kwargs: dict[str, Any]) -> Any:
        leaves = per_example.leaves_of((args, kwargs))
        for leaf in (x for x in leaves if type(x) is not PerExampleScalar):
            trust.check_methods(leaf, *_CONVERSIONS, "__eq__", "__iter__")
            if iteration.is_iterator(leaf):
                active().will_advance(leaf)
        if PerExampleScalar not in map(type, leaves):
            return C.retried(function, *args, **kwargs)
        if any(isinstance(x, Tensor) for x in leaves):
            return specialize_deep(call, args, kwargs)
        return for_each(function, args, kwargs)

    return _with_structure(call, args, kwargs)


def as_number(value: Any) -> Any:
    """A per-example tensor of one element as a Python number; anything else as it is."""
    varies = isinstance(value, Tensor) and value.numel() == 1 and C.varies(value)
    return per_example.read(value) if varies else value


def as_integer(value: Any) -> Any:
    is_integral = isinstance(value, Tensor) and not value.is_floating_point()
    return as_number(value) if is_integral else value


def math(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return pure(function, *map(as_number, args), **kwargs)


def output(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`print` or a logger: once for each example if its arguments differ, and otherwise once."""
    if kwargs.get("file") not in (None, sys.stdout, sys.stderr):
        return call(function, *args, **kwargs)

    def write(args: Any, kwargs: dict[str, Any]) -> Any:
        leaves = per_example.leaves_of(args)
        for leaf in leaves:
            trust.check_methods(leaf, "__str__", "__repr__")
        if not per_example.occurs_in((args, kwargs)):
            return function(*args, **kwargs)
        is_due = active().outermost().is_due
        for *given, due in per_example.unbatch((args, kwargs, is_due))[1]:
            if due:
                function(*given[0], **given[1])

    return _with_structure(write, args, kwargs)


# ---- Unknown effects


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls C code that we know nothing about."""
    run = active()
    # An object that a class makes may use its arguments at any later time.
    if isinstance(function, type) or run.has_per_example or run.innermost_branch():
        args = tuple(_adapted(x) for x in args)
        kwargs = {name: _adapted(x) for name, x in kwargs.items()}
    return _with_structure(partial(_call, run, function), args, kwargs)


def _adapted(value: Any) -> Any:
    """What C may call or advance. Other Python objects it gets as they are."""
    if type(value) in (types.FunctionType, types.MethodType, partial):
        return Converted(value) if trust.is_users_callable(value) else value
    is_plain = iteration.is_iterator(value) and not hasattr(type(value), "write")
    return iteration.iterable(value) if is_plain else value


def _call(run: Run, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    owner = getattr(function, "__self__", None)
    leaves = [*per_example.leaves_of((args, kwargs)), *([] if _is_constant(owner) else [owner])]
    differs, side = PerExampleScalar in map(type, leaves), run.innermost_branch()
    objects = [x for x in leaves if not _is_constant(x)]
    # A view would forbid a `bytearray` to grow.
    buffers = {
        id(x): view
        for x in objects
        if type(x) is not bytearray and (view := _buffer_of(x)) is not None
    }
    name = getattr(function, "__name__", type(function).__name__)
    held = _containers_among(args, kwargs)
    has_objects = len(buffers) < len(set(map(id, objects)))
    if differs and has_objects:
        return specialize_deep(partial(_call, run, function), args, kwargs)
    if not differs and (has_objects or held or not side):
        with containers.changing(held):
            return _call_once(run, name, partial(function, *args, **kwargs), objects, buffers)
    older = [view for view in buffers.values() if differs or not _owns(run, view)]
    with _Unchanged(run, name, older):
        if differs and held:
            return _call_on_copies(function, args, kwargs)
        if differs:
            # It has done something, and the next call may depend on that, as a draw does on a seed.
            if (result := for_each(function, args, kwargs)) is None:
                run.level.split(f"{name} sets a state that the examples share", "Use torch for it")
            return result
        return _call_for_each(side.fork.mask, partial(function, *args, **kwargs), bool(buffers))  # type: ignore[union-attr]


def _call_for_each(mask: Tensor, call: Callable[[], Any], is_on_arrays: bool) -> Any:
    first = C.retried(call)
    # One new object serves the examples as one that Python made would.
    if is_on_arrays or not per_example.is_data(first, bytes):
        return first
    examples = C.examples_of([mask])
    return per_example.gathered(examples, [first, *(call() for _ in range(examples.count - 1))])


def _call_on_copies(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a function that may change a list, as `heapq`'s do."""
    if any(_holds_container(x) for x in (*args, *kwargs.values())):
        reason = "C code is given a container inside another, with values that differ"
        active().level.split(reason, "Give it an index in place of the inner one")

    def call(*own: Any, **named: Any) -> tuple[Any, list[Any], bool]:
        own, named = tuple(map(_copied, own)), {key: _copied(x) for key, x in named.items()}
        copies = Snapshot(held := _containers_among(own, named))
        result = function(*own, **named)
        changed = [x for x, _ in copies.changed()]
        if any(type(x) is not list for x in changed):
            active().regroup("C code changes a container that differs", "Change it in Python")
        return result, [x if type(x) is list else None for x in held], bool(changed)

    result, lists, has_changed = for_each(call, args, kwargs)
    for original, after in zip(_containers_among(args, kwargs), lists):
        if has_changed is not False and after is not None:
            containers.will_change(original)
            Tail(original, 0).set(C.callee(list)(after))
    return result


def _holds_container(value: Any) -> bool:
    """At any depth. Its copy for each example would not be the object that others hold."""
    members = per_example.members_of(value) or ()
    return any(isinstance(x, containers.CONTAINERS) or _holds_container(x) for x in members)


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, containers.CONTAINERS) else value


def _containers_among(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, containers.CONTAINERS)]


def _call_once(run: Run, name: str, call: Any, objects: list[Any], buffers: dict[int, Any]) -> Any:
    side, tables = run.innermost_branch(), []
    for each in objects:
        if isinstance(each, Tensor | Converted | iteration.Tracked) or id(each) in buffers:
            continue
        trust.check_methods(each, *_PROTOCOLS)
        if run.has_per_example and per_example.occurs_in(attributes_of(each)):
            hint = "Give it tensors, or compute it with torch operators"
            run.regroup(f"{name} is given an object in which values may differ", hint)
        if side and not run.is_newer(each, side):
            if (table := state_of(each)) is None:
                run.abandon_if_in_branch(f"calls {name}, which may change a {type(each).__name__}")
            tables += [table] if table else []
    before = Snapshot(tables)
    with _Unchanged(run, name, [x for x in buffers.values() if side and not _owns(run, x)]):
        result = _new_if_unshared([call()])
    if before.changed():
        before.restore()
        run.abandon_if_in_branch(f"calls {name}, which changes an object from before it")
    return result


def _new_if_unshared(holder: list[Any]) -> Any:
    return new(holder[0]) if sys.getrefcount(holder[0]) == _UNSHARED else holder[0]


_UNSHARED = sys.getrefcount([object()][0]) + 1


def _is_constant(value: Any) -> bool:
    """Python's own convention: what is hashed by its value never changes."""
    kind = type(value)
    if issubclass(kind, (*IMMUTABLE, PerExampleScalar, type, types.ModuleType, weakref.ref)):
        return True
    if kind in (types.BuiltinFunctionType, types.FunctionType, types.CodeType):
        return not trust.is_users_callable(value)
    compares = trust.on_class(kind, "__eq__")
    is_by_value = compares is not object.__eq__ and kind.__hash__ is not None
    return is_by_value and not trust.is_users_method(compares) and not issubclass(kind, Tensor)


def _buffer_of(value: Any) -> memoryview | None:
    try:
        return memoryview(value)
    except (TypeError, ValueError):
        return None


def _owns(run: Run, view: memoryview) -> bool:
    """Whether only the open branch can see that memory."""
    is_new = run.is_newer(view.obj, run.innermost_branch() or run.sides[0])
    return view.readonly or (is_new and getattr(view.obj, "base", None) is None)


class _Unchanged:
    """Regroups if the arrays change, with their contents put back."""

    def __init__(self, run: Run, name: str, views: list[memoryview]) -> None:
        self._run, self._name = run, name
        self._before = [(view, view.tobytes()) for view in views if not view.readonly]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        changed = [(view, old) for view, old in self._before if view.tobytes() != old]
        for view, old in changed:
            _restore(view, old)
        if changed:
            reason = f"{self._name} changes an array that the examples share"
            self._run.regroup(reason, "Make a new array, or use a tensor")


def _restore(view: memoryview, old: bytes) -> None:
    if view.c_contiguous:
        view.cast("B")[:] = old
    else:
        numpy = sys.modules["numpy"]  # Nothing else makes memory with gaps.
        array = numpy.asarray(view)
        array[...] = numpy.frombuffer(old, array.dtype).reshape(array.shape)
