"""What the C++ calls in Python. The bindings look these names up in this module."""

import sys
import threading
from collections.abc import Callable

from torch.utils.checkpoint import _StopRecomputationError

from torchext import _call_site, _compat, _compiler, _errors, _native
from torchext._compiler import eagerly
from torchext._native import C
from torchext.rules.recipes import find_recipes
from torchext.transforms.autograd.saved_tensors import push_adapted_hooks
from torchext.transforms.autograd.tangents import tangent_from_backward
from torchext.transforms.batching import loops
from torchext.transforms.batching.batch import Abandon
from torchext.transforms.batching.loops import conclude as end_loop
from torchext.transforms.hooks import (
    batched_grads,
    function_apply,
    functional_call,
    generators,
    higher_order,
    printing,
    probes,
    recurrent,
    sharding,
    subscript,
    torch_derivatives,
)
from torchext.transforms.value import subclasses

__all__ = [
    "abandon_run",
    "begin_loop",
    "call_eagerly",
    "end_loop",
    "find_recipes",
    "is_signal",
    "push_adapted_hooks",
    "start",
    "tangent_from_backward",
]

_HOOKS = (
    _compiler,
    batched_grads,
    function_apply,
    functional_call,
    generators,
    higher_order,
    printing,
    recurrent,
    sharding,
    subclasses,
    subscript,
    torch_derivatives,
)
_probed = threading.Lock()


def start() -> None:
    """Before the first transform. Until then, torch is as it would be without us."""
    _native.require("transforms")
    C.hook_memory_reads()
    C.hook_seeding()
    C.hook_constructors()
    with _errors.naming_the_version():
        for hook in _HOOKS:
            hook.install()
    # The probes are transforms, and so come here themselves.
    if _compat.TORCH_IS_NEWER and _probed.acquire(blocking=False):
        probes.warn_of_failures()


def begin_loop(operator: str) -> loops.Event:
    event = loops.Event(
        "loop", operator, _call_site.find(), "Give it a rule with torchext.register_vmap"
    )
    loops.announce(event)
    return event


def abandon_run() -> None:
    raise Abandon


def is_signal(kind: type[BaseException]) -> bool:
    return not issubclass(kind, Exception) or issubclass(kind, _StopRecomputationError)


@eagerly
def call_eagerly(function: Callable[[], None]) -> None:
    function()


C.connect_transforms(sys.modules[__name__])
