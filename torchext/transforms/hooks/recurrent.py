"""On a GPU, an RNN packs its weights for cuDNN whenever they change, by pointer and in place."""

import functools

from torch import nn

from torchext._native import C

_torchs = nn.RNNBase.flatten_parameters


def install() -> None:
    nn.RNNBase.flatten_parameters = _flatten_parameters  # type: ignore[method-assign,assignment]


@functools.wraps(_torchs)
def _flatten_parameters(module: nn.RNNBase) -> None:
    # The kernel also takes weights that are apart.
    if C.current_frame() is None:
        _torchs(module)
