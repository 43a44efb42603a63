"""What the C++ calls in Python. The bindings look these names up in this module."""

import sys
import threading

from torchext import _call_site, _compat, _native
from torchext._native import C
from torchext.rules.recipes import find_recipes
from torchext.transforms.autograd.saved_tensors import push_adapted_hooks
from torchext.transforms.autograd.tangents import tangent_from_backward
from torchext.transforms.batching import loops
from torchext.transforms.batching.batch import Abandon
from torchext.transforms.batching.loops import conclude as end_loop
from torchext.transforms.hooks import function_hook, probes

__all__ = [
    "abandon_run",
    "begin_loop",
    "end_loop",
    "find_recipes",
    "push_adapted_hooks",
    "running_subscript",
    "start",
    "tangent_from_backward",
]

_probed = threading.Lock()


def start() -> None:
    """Before the first transform. Until then, torch is as it would be without us."""
    _native.require("transforms")
    function_hook.install()
    # The probes are transforms, and so come here themselves.
    if _compat.TORCH_IS_NEWER and _probed.acquire(blocking=False):
        probes.warn_of_failures()


def begin_loop(operator: str) -> loops.Event:
    event = loops.Event("loop", operator, _call_site.find())
    loops.announce(event)
    return event


def abandon_run() -> None:
    raise Abandon


def running_subscript() -> tuple[bool, int, int] | None:
    frame = sys._getframe().f_back
    if frame is None or (store := _compat.subscript_is_store(frame)) is None:
        return None
    return store, id(frame), frame.f_lasti


C.connect_transforms(sys.modules[__name__])
