"""Printing a wrapper shows every example, and so reads no single one."""

from typing import Any

from torch import Tensor, _tensor_str

from torchext._native import C

_torchs = _tensor_str._str


def install() -> None:
    _tensor_str._str = _text  # type: ignore[assignment]


def _text(tensor: Tensor, **options: Any) -> str:
    if C.level_of(tensor) is None:
        if C.current_frame() is None:
            return _torchs(tensor, **options)
        return C.run_in_frame(None, lambda: _torchs(tensor, **options), ())
    text = C.run_in_frame(None, lambda: _torchs(C.innermost(tensor).detach(), **options), ())
    # The history is the wrapper's, as the function sees it.
    if tensor.grad_fn is not None:
        return f"{text[:-1]}, grad_fn=<{tensor.grad_fn.name().rpartition('::')[2]}>)"
    return f"{text[:-1]}, requires_grad=True)" if tensor.requires_grad else text
