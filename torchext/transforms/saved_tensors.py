"""Saved-tensor hooks, and so activation checkpointing, under transforms.

Hooks detach, copy and serialize what they are given, which would strip a wrapper of its levels and
their histories. So they get the plain tensor inside, and the layers are put back afterwards.
Unpacking runs on the stack where the hooks were set, because a checkpoint recomputes from there.
"""

from typing import Any

import torch
from torch import Tensor

from torchext._native import C


def push_adapted_hooks(frame: Any, owner: Any) -> None:
    user_pack, user_unpack = torch._C._autograd._top_saved_tensors_default_hooks(True)

    def pack(tensor: Tensor) -> tuple[Any, bool, Any]:
        hooked = not _is_below_jvp(tensor, frame)
        store = user_pack if hooked else Tensor.detach
        return C.Layers(tensor), hooked, C.run_in_frame(None, store, (C.innermost(tensor),))

    def unpack(packed: tuple[Any, bool, Any]) -> Tensor:
        layers, hooked, payload = packed
        return layers.around(C.run_in_frame(owner, user_unpack, (payload,)) if hooked else payload)

    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def _is_below_jvp(tensor: Tensor, frame: Any) -> bool:
    """Then its backward comes when the tangents are gone, and a checkpoint could not recompute."""
    level = C.level_of(tensor)
    while frame is not None and (level is None or frame.level.id != level.id):
        if frame.level.kind == "jvp":
            return True
        frame = frame.parent
    return False
