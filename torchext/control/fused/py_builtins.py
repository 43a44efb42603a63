"""Builtins and other functions that may branch or loop, in Python. They run converted."""

from collections.abc import Callable
from typing import Any

import torch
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


def eliminated(a: Tensor, b: Tensor) -> Tensor:
    """Solves for the columns of `b` by Gauss-Jordan elimination, with partial pivoting."""
    rows, places = torch.cat([a, b], 1), torch.arange(len(a), device=a.device)[:, None]
    for k in range(len(a)):
        best = torch.where(places[:, 0] < k, -1, rows[:, k].abs()).argmax()
        if rows[best, k] == 0:
            raise torch.linalg.LinAlgError("the matrix is singular")
        pivot = rows[best] / rows[best, k]
        rows = torch.where(places == best, rows[k], rows)
        rows = torch.where(places == k, pivot, rows - rows[:, k, None] * pivot)
    return rows[:, len(a) :].clone()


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
