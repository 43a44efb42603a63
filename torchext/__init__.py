"""Function transforms, autocast and an autograd fallback on PyTorch's dispatcher."""

from torch.func import stack_module_state

from torchext import _callbacks, amp, debug  # noqa: F401 (importing `_callbacks` connects them)
from torchext.amp.region import autocast
from torchext.autograd_fallback import (
    autograd_fallback_mode,
    get_autograd_fallback_mode,
    set_autograd_fallback_mode,
)
from torchext.debug.explain import explain
from torchext.ensemble.module import Ensemble
from torchext.lazy import lazy, realize_all
from torchext.rules.registry import register_vmap
from torchext.transforms.batching.loops import loop_fallback
from torchext.transforms.clipping import clipped_grad
from torchext.transforms.control import cond, while_loop
from torchext.transforms.forward import jvp
from torchext.transforms.functionalize import functionalize
from torchext.transforms.jacobians import hessian, jacfwd, jacrev
from torchext.transforms.modules import functional_call
from torchext.transforms.reverse import grad, grad_and_value, vjp
from torchext.transforms.vmap import vmap

__all__ = [
    "Ensemble",
    "amp",
    "autocast",
    "autograd_fallback_mode",
    "clipped_grad",
    "cond",
    "debug",
    "explain",
    "functional_call",
    "functionalize",
    "get_autograd_fallback_mode",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "lazy",
    "loop_fallback",
    "realize_all",
    "register_vmap",
    "set_autograd_fallback_mode",
    "stack_module_state",
    "vjp",
    "vmap",
    "while_loop",
]
