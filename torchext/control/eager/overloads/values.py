"""Builtins that ask about one value: its conversions, its length, its type and its identity."""

import abc
import operator
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext.control.eager import (
    containers,
    foreign,
    numbers,
    per_example,
    trust,
)
from torchext.control.eager.branches import (
    specialize,
    specialize_choice,
    to_bool,
)
from torchext.control.eager.containers import CONTAINERS
from torchext.control.eager.foreign import pure
from torchext.control.eager.per_example import (
    KINDS,
    SCALARS,
    TENSORS,
    PerExampleChoice,
    PerExampleScalar,
)
from torchext.control.eager.run import active, new
from torchext.core.native import C

_PLAIN_METACLASSES = (type, abc.ABCMeta, type(Tensor))
_MAY_DIFFER = KINDS | {Tensor}
_PARAMETER = torch.nn.Parameter()
# The special methods that a builtin tries in turn, where they are not just the one of its name.
_METHODS = {
    int: ("__int__", "__index__", "__trunc__"),
    float: ("__float__", "__index__"),
    complex: ("__complex__", "__float__", "__index__"),
    str: ("__str__", "__repr__"),
    ascii: ("__repr__",),
}


class _Answered:
    """Has Python check and convert what a special method has returned."""

    def __init__(self, answer: Any) -> None:
        self._answer = answer

    def _give(self) -> Any:
        return self._answer

    __int__ = __index__ = __float__ = __complex__ = __len__ = __hash__ = _give
    __str__ = __repr__ = __abs__ = __round__ = _give


def _checked(function: Any, method: str, answer: Any) -> Any:
    """What a builtin gives if the special method of that name has given `answer`."""

    def check(value: Any) -> Any:
        if type(value) is PerExampleScalar:
            return per_example.apply(check, value)
        return function(value if method == "__index__" else _Answered(value))

    return specialize_choice(check, foreign.as_number(answer) if function is len else answer)


def via_method(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Overloads a builtin that calls a special method, as `len` does."""
    if not args or kwargs or (len(args) > 1 and function is not round):
        return pure(function, *args, **kwargs)
    value, kind = args[0], type(args[0])
    if kind in SCALARS or (function is operator.index and issubclass(kind, int)):
        return pure(function, *args) if len(args) > 1 else function(value)
    if kind is PerExampleScalar:
        return value if function is value.kind else pure(function, *args)
    if kind is PerExampleChoice:
        return specialize_choice(partial(via_method, function), *args)
    for name in _METHODS.get(function) or [f"__{function.__name__}__"]:
        if (method := trust.special_method(value, name)) is not None:
            answer = method(*args[1:])
            return answer if function in (abs, round) else _checked(function, name, answer)
        if trust.on_class(kind, name) not in (None, object.__str__):
            break
    if issubclass(kind, Tensor) and function not in (str, repr, ascii, hash):
        is_index = function is operator.index and not value.is_floating_point()
        is_number = (is_index or function in (int, float, complex)) and value.numel() == 1
        if is_number and C.varies(value):
            return via_method(function, per_example.read(value))
        return numbers.call(function, args, {})
    if function is len:
        return containers.length(value) if issubclass(kind, CONTAINERS) else len(value)
    return hash(containers.as_key(value)) if function is hash else pure(function, *args)


def length(value: Any, /) -> Any:
    kind = type(value)
    if kind is tuple or kind is torch.Size or kind is str or kind in TENSORS:
        return len(value)
    return containers.length(value) if kind in CONTAINERS else via_method(len, value)


def type_query(function: Any, value: Any, /, *rest: Any) -> Any:
    """Overloads a builtin that depends on its first argument's type, and not on its value."""
    kind = type(value)
    if kind is PerExampleScalar:
        if value.kind:
            return type_query(function, value.kind(), *rest)
        samples = {type(x): x for x in value.values()}
        answers = {key: type_query(function, x, *rest) for key, x in samples.items()}
        return per_example.apply(lambda x: answers[type(x)], value)
    if kind is PerExampleChoice:
        if value.is_partial or PerExampleScalar in map(type, value.options):
            return specialize(lambda x: type_query(function, x, *rest), value, kinds=[kind])
        return per_example.selected(
            value.which, [type_query(function, x, *rest) for x in value.options]
        )
    # A merged tensor may stand for a parameter, which matters only if the answer differs.
    is_merged = kind is Tensor and active().merge_info(value)
    if is_merged and function(value, *rest) != function(_PARAMETER, *rest):
        active().check_attribute(value, "__class__")
    if rest and type(rest[0]) is not type:
        return is_among(function, value, *rest)
    return function(value, *rest)


def is_instance(value: Any, kinds: Any, /) -> Any:
    # Whatever a merged tensor stands for is a tensor.
    is_plain = type(value) not in KINDS if kinds is Tensor else _has_one_type(value)
    if is_plain and type(kinds) in _PLAIN_METACLASSES:
        return isinstance(value, kinds)
    return type_query(isinstance, value, kinds)


def _has_one_type(value: Any) -> bool:
    return (
        id(value) not in active().objects.merges
        if type(value) is Tensor
        else type(value) not in KINDS
    )


def is_among(function: Any, value: Any, kinds: Any) -> Any:
    """`isinstance` or `issubclass`, for which a metaclass may have a method."""
    if type(kinds) is tuple and any(type(x) not in _PLAIN_METACLASSES for x in kinds):
        return any(per_example.resolved(is_among(function, value, kind)) for kind in kinds)
    if type(kinds) is tuple or type(kinds) in _PLAIN_METACLASSES:
        return function(value, kinds)
    name = "__instancecheck__" if function is isinstance else "__subclasscheck__"
    own = (function is not isinstance or type(value) is not kinds) and trust.special_method(
        kinds, name
    )
    return to_bool(own(value)) if own else specialize(partial(function, value), kinds)


def type_of(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        is_sure = (kind := type(*args)) not in _MAY_DIFFER or _has_one_type(*args)
        return kind if is_sure else type_query(type, *args)
    active().unconverted("a class is made")
    if len(args) == 3 and type(args[2]) is dict:
        # Python would take it from this frame.
        args = *args[:2], {"__module__": sys._getframe(1).f_globals.get("__name__")} | args[2]
    return type(*args, **kwargs)


def id_of(value: Any, /) -> Any:
    if type(value) in KINDS:
        return specialize(id_of, value)
    active().check_identity(value)
    return id(value)


def holds(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Overloads what only keeps its arguments."""
    return new(function(*args, **kwargs))


def refers(function: Any, /, *args: Any) -> Any:
    return specialize(function, *args)
