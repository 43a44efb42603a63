"""`is_grads_batched=True` and `vectorize=True` use a vmap that cannot wrap our tensors.

Inside a transform they get ours.
"""

from collections.abc import Callable
from typing import Any

from torch import _vmap_internals
from torch.autograd import functional

from torchext._native import C
from torchext.transforms.vmap import vmap

_torchs_vmap = _vmap_internals._vmap
_torchs_inputs = _vmap_internals._create_batched_inputs


def install() -> None:
    _vmap_internals._vmap = functional._vmap = _vmap
    _vmap_internals._create_batched_inputs = _inputs


def _vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    allow_none_pass_through: bool = False,
) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if C.current_frame() is None:
            return _torchs_vmap(func, in_dims, out_dims, allow_none_pass_through)(*args)
        return vmap(func, in_dims, out_dims)(*args)

    return call


def _inputs(*args: Any, **kwargs: Any) -> Any:
    """Inside a transform, only code that imported `_vmap` before we replaced it comes here."""
    if C.current_frame() is not None:
        raise RuntimeError(
            "torch._vmap_internals cannot run inside a torchext transform. Use torchext.vmap."
        )
    return _torchs_inputs(*args, **kwargs)
