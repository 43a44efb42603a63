"""What converted code may call as it is, since it changes nothing that a join would miss."""

import functools
from types import FunctionType
from typing import Any

# Python that keeps no state but torch's modes, which a join checks.
_TRUSTED = """
    torch.functional torch.nn.functional torch.nn.init torch.nn.parameter torch._tensor torch._ops
    torch._jit_internal torch._library torch.autograd torch.amp torch.overrides torch.compiler
    torch.utils.checkpoint torchext typing enum abc inspect logging
""".split()  # noqa: SIM905
# Exceptions among those, which call the user's code, or branch on values.
_CONVERTED = (
    "torch.autograd.functional",
    "torchext.control.eager.py_builtins",
    "torchext.core.swaps",
    "torchext.ensemble.running",
    "torchext.patches.modules",
    "torchext.transforms.functional_call",
)

_OPERATORS = ("torch", "torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")
# The rest of torch's C that a branch may call: queries, and the switch of grad mode.
_QUERIES = ("is_", "_is_", "get_", "_get_", "_has_", "_are_", "_log_api", "_set_grad_enabled")

# `torch.optim` switches the compiler off and on around each step, and asks for the device.
OPTIMIZER_INTERNALS = ("set_eval_frame", "_accelerator_getAccelerator")

# These change a tensor's autograd state or its storage, for all the examples that share it.
TENSOR_MUTATORS = frozenset(
    """requires_grad_ detach_ retain_grad register_hook register_post_accumulate_grad_hook
    share_memory_ apply_""".split()  # noqa: SIM905
)
CONTAINER_READERS = frozenset(
    """get keys values items index count copy union intersection difference issubset issuperset
    isdisjoint __getitem__ __len__ __contains__ __iter__""".split()  # noqa: SIM905
)


@functools.cache
def _is_trusted_module(module: str) -> bool:
    inside = any(module == name or module.startswith(name + ".") for name in _TRUSTED)
    return inside and module not in _CONVERTED


def is_trusted(thing: Any) -> bool:
    """Whether a Python function or a class is defined in a trusted module."""
    # A function's `__module__` may be that of another, which it wraps.
    module = thing.__globals__.get("__name__") if type(thing) is FunctionType else thing.__module__
    return _is_trusted_module(module or "")


def is_users_python(function: Any) -> bool:
    return type(function) is FunctionType and not is_trusted(function)


def is_trusted_builtin(module: str, name: str) -> bool:
    if module == "torch._C":
        return name.startswith(_QUERIES)
    return module in _OPERATORS or module.startswith("torchext")
