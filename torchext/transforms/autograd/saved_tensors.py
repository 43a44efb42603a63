"""Saved-tensor hooks, and so activation checkpointing, under transforms.

Hooks detach, copy and serialize what they are given, which would strip a wrapper of its levels and
their histories. So they get the plain tensor inside, and the layers are put back afterwards.
Unpacking runs on the stack where the hooks were set, because a checkpoint recomputes from there.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from torchext._compiler import eagerly
from torchext._native import C
from torchext.transforms.value import swaps

_run_in_frame = eagerly(C.run_in_frame)


def push_adapted_hooks(frame: C.Frame, owner: C.Frame | None) -> None:
    user_pack, user_unpack = torch._C._autograd._top_saved_tensors_default_hooks(True)
    recomputation = _Recomputation.of(user_pack)

    def pack(tensor: Tensor) -> tuple[Any, bool, Any]:
        hooked = not _is_below_jvp(tensor, frame)
        store = user_pack if hooked else Tensor.detach
        return C.Layers(tensor), hooked, C.run_in_frame(None, store, (C.innermost(tensor),))

    def unpack(packed: tuple[Any, bool, Any]) -> Tensor:
        layers, hooked, payload = packed
        if hooked:
            with swaps.again(recomputation.swaps_needed()):
                payload = _run_in_frame(owner, user_unpack, (payload,))
        return layers.around(payload)

    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def _is_below_jvp(tensor: Tensor, frame: C.Frame | None) -> bool:
    """Then its backward comes when the tangents are gone, and a checkpoint could not recompute."""
    level = C.level_of(tensor)
    while frame is not None and frame.level is not level:
        if isinstance(frame.level, C.JvpLevel):
            return True
        frame = frame.parent
    return False


class _Recomputation:
    """What a checkpoint needs besides its frame: the `functional_call`s that it was opened in."""

    def __init__(self, opened_in: list[swaps.Swap]) -> None:
        self._opened_in = opened_in
        self._last_pass: int | None = None

    @staticmethod
    def of(pack_hook: Any) -> "_Recomputation":
        """For the hook that is in force."""
        if getattr(pack_hook, "__module__", None) != checkpoint.__name__:
            return _Recomputation([])
        if not hasattr(pack_hook, "torchext_recomputation"):
            count = C.saved_tensor_hook_count()
            outside = [swap for swap in swaps.running() if swap.hook_count < count]
            pack_hook.torchext_recomputation = _Recomputation(outside)
        return pack_hook.torchext_recomputation

    def swaps_needed(self) -> list[swaps.Swap]:
        # A checkpoint recomputes once in each backward pass, at its first unpacking.
        this_pass = torch._C._current_graph_task_id()
        first, self._last_pass = this_pass != self._last_pass or this_pass < 0, this_pass
        return self._opened_in if first else []
