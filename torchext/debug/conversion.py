"""`source`: what `vmap` runs in place of a function whose examples take different paths."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torchext.control.convert.nodes import Unconvertible
from torchext.control.convert.source import converted_source
from torchext.control.eager import trust
from torchext.core.scopes import check_callable
from torchext.core.transformed import innermost_function
from torchext.ensemble.module import Ensemble


def source(func: Callable[..., Any]) -> str:
    """The converted source of `func`, or a comment that says why there is none.

    For a transformed or decorated function, a method, a `partial` or a module, it is that of the
    function inside. Callees are converted as they are called, and so are not shown.
    """
    check_callable("source", func, "source(f), and not source(f(x))")
    function = innermost_function(func._stacked if isinstance(func, Ensemble) else func)
    function = innermost_function(inspect.unwrap(function))
    if not isinstance(function, type) and type(type(function).__call__) is FunctionType:
        function = type(function).__call__
    name = getattr(function, "__qualname__", type(function).__name__)
    if type(function) is not FunctionType:
        return f"# {name} is not converted, as it is no Python function."
    if trust.is_trusted(function):
        return f"# {name} is not converted, as it is known to be safe in a branch."
    try:
        return converted_source(function)
    except Unconvertible as reason:
        return f"# {name} is not converted, as {reason}."
