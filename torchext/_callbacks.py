"""Fills in what the lower layers need of the higher. The C++ looks its names up in this module."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from torchext import _tensordict, patches  # noqa: F401 (each registers itself)
from torchext._torch import StopRecomputation, patching, versions
from torchext.control.eager.rng import track as track_generator
from torchext.core import call_site, compiler, errors, native
from torchext.core.native import C
from torchext.patches import probes
from torchext.rules import registry
from torchext.rules.recipes import find_recipes
from torchext.transforms import jacobians
from torchext.transforms.autograd.saved_tensors import push_adapted_hooks
from torchext.transforms.autograd.tangents import tangent_from_backward
from torchext.transforms.batching import fusing, loops
from torchext.transforms.batching.loops import conclude as end_loop
from torchext.transforms.reverse import grad, grad_and_value
from torchext.transforms.vmap import vmap

__all__ = [
    "end_loop",
    "find_recipes",
    "push_adapted_hooks",
    "tangent_from_backward",
    "track_generator",
]

_probed = threading.Lock()
fusing.add_overloads(
    vmap, grad, grad_and_value, jacobians.jacrev, jacobians.jacfwd, jacobians.hessian
)


def start() -> None:
    """Before the first transform. Until then, torch is as it would be without us."""
    native.require("transforms")
    patching.install("transform")
    # Every view calls `as_strided`, whose own derivative is faulty only through a level.
    C.watch_when_alone([x for x in registry.differentiable_forms if "as_strided" not in x])
    # The probes are transforms, and so come here themselves.
    if versions.TORCH_IS_NEWER and _probed.acquire(blocking=False):
        probes.warn_of_failures()


def begin_loop(operator: str) -> loops.Event:
    advice = "Give it a rule with torchext.register_vmap"
    loops.announce(event := loops.Event("loop", operator, call_site.find(), advice))
    return event


def abandon_run() -> None:
    raise errors.AbandonRun


def is_signal(kind: type[BaseException]) -> bool:
    return not issubclass(kind, Exception) or issubclass(kind, StopRecomputation)


@compiler.eagerly
def call_eagerly(function: Callable[[], None]) -> None:
    function()


def _load_compiling() -> Any:
    """Imports it at first need. Dynamo executes an import statement while it traces."""
    import torchext.compiling as compiling
    import torchext.patches.tracing  # noqa: F401

    return compiling


compiler.load_compiling = _load_compiling
C.connect_transforms(sys.modules[__name__])
