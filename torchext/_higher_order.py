"""Higher-order operators, such as `torch.cond`, dispatch in Python and have no fallbacks.

They do go by the thread's included keys, so each must be told about each of ours.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import DispatchKey, _ops
from torch._ops import HigherOrderOperator

Kernel = Callable[..., Any]

_kernels: dict[DispatchKey, Kernel | None] = {}
_lock = threading.Lock()


def register(key: DispatchKey, kernel: Kernel | None = None) -> None:
    """Has each such operator, present or future, call `kernel(op, ...)` at `key`, or pass it by."""
    if key in _kernels:
        return
    with _lock:
        if not _kernels:
            _hook_new_operators()
        for op in list(_ops._higher_order_ops.values()):
            _tell(op, key, kernel)
        _kernels[key] = kernel


def _tell(op: HigherOrderOperator, key: DispatchKey, kernel: Kernel | None) -> None:
    if kernel is None:
        op.fallthrough(key)
    else:
        op.py_kernels[key] = functools.partial(kernel, op)


def _hook_new_operators() -> None:
    initialize = HigherOrderOperator.__init__

    @functools.wraps(initialize)
    def __init__(op: HigherOrderOperator, *args: Any, **kwargs: Any) -> None:
        initialize(op, *args, **kwargs)
        with _lock:
            for key, kernel in _kernels.items():
                _tell(op, key, kernel)

    HigherOrderOperator.__init__ = __init__  # type: ignore[method-assign,assignment]
