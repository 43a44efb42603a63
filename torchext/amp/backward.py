"""Carrying a region's policy to the Python code that runs in its backward pass.

Checkpoints and `custom_bwd` switch autocast on again during backward, after the region has ended.
They restore only torch's switches, so torch's table would do the casting. Two hooks, installed at
the first region, put the policy back for them. Neither touches what is made outside a region.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from torchext import _higher_order
from torchext._compiler import never_compiled
from torchext._native import C
from torchext.amp import cache, guards

# The methods of a node that the engine may call for its backward.
_ENTRIES = [name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name)]

_lock = threading.Lock()
_installed = False


def install_hooks() -> None:
    global _installed
    with _lock:
        if not _installed:
            # Every `autograd.Function`: torch's reentrant checkpoint, and those of other libraries.
            C.notify_of_instances_in_regions(BackwardCFunction, _tie_node)
            _hook_non_reentrant_checkpoints()
            _higher_order.register(C.AUTOCAST_KEY)
            guards.install()
            cache.hook_replays()
            _installed = True


def _hook_non_reentrant_checkpoints() -> None:
    initialize = checkpoint._CheckpointFrame.__init__

    @functools.wraps(initialize)
    def __init__(frame: Any, *args: Any, **kwargs: Any) -> None:
        initialize(frame, *args, **kwargs)
        if (region := C.current_region()) is not None:
            frame.recompute_fn = functools.partial(_under_policies, region, frame.recompute_fn)

    checkpoint._CheckpointFrame.__init__ = __init__  # type: ignore[method-assign,assignment]


@never_compiled
def _tie_node(node: BackwardCFunction) -> None:
    region = C.current_region()
    for name in _ENTRIES:
        # Weakly, or the node would be in a cycle, and hold its saved tensors until a collection.
        method = weakref.WeakMethod(getattr(node, name))
        setattr(node, name, functools.partial(_run_node, region, method))


def _run_node(region: Any, method: Callable[[], Any], *grads: Any) -> Any:
    return _under_policies(region, method(), *grads)


def _under_policies(forward: Any, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The switches stay as they are, so nothing is cast unless `func` turns them on."""
    outer = _adopt_policies(forward)
    try:
        return func(*args, **kwargs)
    finally:
        _exchange_region(outer)


@never_compiled
def _adopt_policies(forward: Any) -> Any:
    region = C.copy_region()
    region.adopt_policies(forward)
    return C.exchange_region(region)


@never_compiled
def _exchange_region(region: Any) -> None:
    C.exchange_region(region)
