"""Builtins that may branch or loop, and `cond` and `while_loop`. They run converted."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def any_(items: Any) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_(items: Any) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def sum_(items: Any, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def min_(*given: Any) -> Any:
    best, *rest = given if len(given) > 1 else given[0]
    for item in rest:
        best = item if item < best else best
    return best


def max_(*given: Any) -> Any:
    best, *rest = given if len(given) > 1 else given[0]
    for item in rest:
        best = item if item > best else best
    return best


def divmod_(a: Any, b: Any) -> Any:
    return a // b, a % b


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()
) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Any
) -> Any:
    state = tuple(carried_inputs)
    while cond_fn(*state):
        state = tuple(body_fn(*state))
    final = [x.clone() if isinstance(x, Tensor) else x for x in state]
    return final if isinstance(carried_inputs, list) else tuple(final)
