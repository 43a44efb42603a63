"""Builtins that look at their caller's frame."""

import sys
from functools import partial
from typing import Any

from torchext.control.eager import (
    access,
    containers,
    trust,
)
from torchext.control.eager.branches import (
    specialize,
)
from torchext.control.eager.merging import attributes_of
from torchext.control.eager.overloads import iterables
from torchext.control.eager.per_example import (
    PerExampleChoice,
)
from torchext.control.eager.run import active, new
from torchext.core.native import C


def variables(function: Any, /, *args: Any) -> Any:
    """`locals()`, `vars()` and `dir()`, without the variables of converted code."""
    if args:
        return specialize(partial(_of_object, function), *args)
    own = {key: x for key, x in sys._getframe(1).f_locals.items() if not key.startswith(".")}
    if PerExampleChoice in map(type, own.values()):
        containers.partial_dicts.add(id(own))
    return containers.settled(new(own), lambda: new(sorted(own))) if function is dir else own


def _of_object(function: Any, value: Any) -> Any:
    if function is vars and attributes_of(value) is not None:
        return access.attribute(value, "__dict__")
    if (own := trust.special_method(value, "__dir__")) is not None and function is dir:
        return iterables.sorted_of(own())
    return containers.settled(attributes_of(value) or {}, partial(C.retried, function, value))


def reads_stack(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = active()
    run.hit_unconvertible = True
    reason = f"{function.__name__} reads the stack, where converted code has other frames"
    run.regroup(reason, "Pass the callee what it looks for")


def evaluates(
    function: Any, source: Any, /, globals: Any = None, locals: Any = None, **more: Any
) -> Any:
    """`eval` and `exec`."""
    active().unconverted(f"{function.__name__} runs code that cannot be converted")
    if globals is None:
        caller = sys._getframe(1)
        globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
    return function(source, globals, locals, **more)
