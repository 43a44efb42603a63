"""Has `torch.func.functional_call` record and check its swaps, as ours does."""

import functools
from typing import Any

import torch
from torch.nn.utils import stateless

from torchext._native import C
from torchext.transforms.value import replaced, swaps

_torchs = stateless._functional_call


def install() -> None:
    stateless._functional_call = _recording


@functools.wraps(_torchs)
def _recording(module: Any, parameters_and_buffers: Any, *args: Any, **options: Any) -> Any:
    if torch.compiler.is_compiling():
        return _torchs(module, parameters_and_buffers, *args, **options)
    outer = swaps.begin(module, parameters_and_buffers, options.get("tie_weights", True))
    try:
        if C.current_frame() is None:
            return _torchs(module, parameters_and_buffers, *args, **options)
        with replaced.refusing(module, parameters_and_buffers):
            return _torchs(module, parameters_and_buffers, *args, **options)
    finally:
        swaps.end(outer)
