"""`is_grads_batched=True` and `vectorize=True` use a vmap that cannot wrap our tensors.

Inside a transform they get ours.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import _vmap_internals

from torchext._native import C
from torchext.transforms.vmap import vmap

_legacy: Any = _vmap_internals._vmap
_torchs_vmap = FunctionType(_legacy.__code__, _legacy.__globals__, None, _legacy.__defaults__)
_torchs_inputs = _vmap_internals._create_batched_inputs


def install() -> None:
    # The function itself is changed, since libraries import it by name.
    _legacy.__code__, _legacy.__defaults__ = _delegate.__code__, None
    _legacy.__kwdefaults__ = {"to": _vmap}
    _vmap_internals._create_batched_inputs = _inputs


def _delegate(*args: Any, to: Any, **kwargs: Any) -> Any:
    return to(*args, **kwargs)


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
    """Inside a transform, only a function that was mapped before `install` comes here."""
    if C.current_frame() is not None:
        raise RuntimeError(
            "torch._vmap_internals cannot run inside a torchext transform. Use torchext.vmap."
        )
    return _torchs_inputs(*args, **kwargs)
