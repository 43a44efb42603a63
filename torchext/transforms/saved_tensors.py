"""Saved-tensor hooks, and so activation checkpointing, under transforms.

Hooks detach, copy and serialize what they are given, which would strip a wrapper of its levels and
their histories. So they get the plain tensor inside, and the layers are put back afterwards.
Unpacking runs on the stack of the forward pass, because a checkpoint recomputes there.
"""

from typing import Any

import torch
from torch import Tensor

from torchext._native import C


def push_adapted_hooks(frame: Any) -> None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    user_pack, user_unpack = hooks

    def pack(tensor: Tensor) -> tuple[Any, Any]:
        return C.Layers(tensor), C.run_in_frame(None, user_pack, (C.innermost(tensor),))

    def unpack(packed: tuple[Any, Any]) -> Tensor:
        layers, payload = packed
        return layers.around(C.run_in_frame(frame, user_unpack, (payload,)))

    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)
