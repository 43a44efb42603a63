"""Saved-tensor hooks, and so activation checkpointing, under transforms.

Hooks detach, copy and serialize what they are given, which would strip a wrapper of its levels and
their histories. So they get the plain tensor inside, and the layers are put back afterwards.
Unpacking runs on the stack where the hooks were set, because a checkpoint recomputes from there.
"""

from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.utils import checkpoint

from torchext import _torch
from torchext.core import frames, rerun
from torchext.core.compiler import eagerly
from torchext.core.native import C

_run_in_frame = eagerly(C.run_in_frame)


def push_adapted_hooks(frame: C.Frame, owner: C.Frame | None) -> None:
    user_pack, user_unpack = _torch.top_saved_tensors_hooks(True)
    recomputation = _Recomputation.of(user_pack)

    def pack(tensor: Tensor) -> tuple[Any, bool, Any]:
        hooked = not _is_below_jvp(tensor, frame)
        store = user_pack if hooked else Tensor.detach
        return C.Layers(tensor), hooked, C.run_in_frame(None, store, (C.innermost(tensor),))

    def unpack(packed: tuple[Any, bool, Any]) -> Tensor:
        layers, hooked, payload = packed
        if hooked:
            run_in_frame = rerun.bind(_run_in_frame, recomputation.state())
            payload = run_in_frame(owner, user_unpack, (payload,))
        return layers.around(payload)

    _torch.push_saved_tensors_hooks(pack, unpack)


def _is_below_jvp(tensor: Tensor, frame: C.Frame | None) -> bool:
    """Whether it is saved below a `jvp`, whose tangents a checkpoint could not recompute."""
    level = C.level_of(tensor)
    above = takewhile(lambda each: each.level is not level, frames.outward_from(frame))
    return any(isinstance(each.level, C.JvpLevel) for each in above)


class _Recomputation:
    """What a checkpoint needs besides its frame: the `functional_call`s that it was opened in."""

    def __init__(self, parameters: rerun.State) -> None:
        self._parameters = parameters
        self._last_pass: int | None = None

    @staticmethod
    def of(pack_hook: Any) -> "_Recomputation":
        """The state cached on a checkpoint's pack hook. For any other hook, an empty one."""
        if getattr(pack_hook, "__module__", None) != checkpoint.__name__:
            return _Recomputation(None)
        # On the hook, since what it holds may lead back there through a graph.
        if not hasattr(pack_hook, "torchext_recomputation"):
            parameters = rerun.parameters(outside_checkpoint=True)
            pack_hook.torchext_recomputation = _Recomputation(parameters)
        return pack_hook.torchext_recomputation

    def state(self) -> rerun.State:
        # A checkpoint recomputes once in each backward pass, at its first unpacking.
        this_pass = _torch.current_graph_task_id()
        first, self._last_pass = this_pass != self._last_pass or this_pass < 0, this_pass
        return self._parameters if first else None
