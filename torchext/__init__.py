"""Function transforms, autocast and an autograd fallback on PyTorch's dispatcher."""

from torchext.build.versions import naming_the_version

with naming_the_version():
    from torch.func import replace_all_batch_norm_modules_, stack_module_state

    from torchext import _callbacks, amp, debug  # noqa: F401 (`_callbacks` connects itself)
    from torchext._torch.versions import rearrange
    from torchext.amp.region import autocast
    from torchext.autograd_fallback import (
        autograd_fallback_mode,
        get_autograd_fallback_mode,
        set_autograd_fallback_mode,
    )
    from torchext.debug.explain import explain
    from torchext.debug.levels import unwrap as debug_unwrap
    from torchext.ensemble.module import Ensemble
    from torchext.gradients.clipping import clipped_grad
    from torchext.gradients.example_grads import ExampleGrads, example_grads
    from torchext.gradients.per_example import per_example
    from torchext.lazy import lazy, realize_all
    from torchext.rules.registry import register_vmap
    from torchext.transforms.batching.loops import loop_fallback
    from torchext.transforms.control_flow import cond, while_loop
    from torchext.transforms.forward import jvp
    from torchext.transforms.functional_call import functional_call
    from torchext.transforms.functionalize import functionalize
    from torchext.transforms.jacobians import hessian, jacfwd, jacrev
    from torchext.transforms.linearize import linearize
    from torchext.transforms.reverse import grad, grad_and_value, vjp
    from torchext.transforms.vmap import vmap

__all__ = [
    "Ensemble",
    "ExampleGrads",
    "amp",
    "autocast",
    "autograd_fallback_mode",
    "clipped_grad",
    "cond",
    "debug",
    "debug_unwrap",
    "example_grads",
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
    "linearize",
    "loop_fallback",
    "per_example",
    "realize_all",
    "rearrange",
    "register_vmap",
    "replace_all_batch_norm_modules_",
    "set_autograd_fallback_mode",
    "stack_module_state",
    "vjp",
    "vmap",
    "while_loop",
]
