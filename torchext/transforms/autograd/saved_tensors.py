"""Saved-tensor hooks, and so activation checkpointing, under transforms.

Hooks detach, copy and serialize what they are given, which would strip a wrapper of its levels and
their histories. So they get the plain tensor inside, and the layers are put back afterwards.
Unpacking runs on the stack where the hooks were set, because a checkpoint recomputes from there.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import stateless

from torchext._native import C
from torchext.transforms.modules import call_swapped

_SWAPPING = (stateless._functional_call.__code__, call_swapped.__code__)


def push_adapted_hooks(frame: Any, owner: Any) -> None:
    user_pack, user_unpack = torch._C._autograd._top_saved_tensors_default_hooks(True)
    swaps = _Swaps.around(user_pack)

    def pack(tensor: Tensor) -> tuple[Any, bool, Any]:
        hooked = not _is_below_jvp(tensor, frame)
        store = user_pack if hooked else Tensor.detach
        return C.Layers(tensor), hooked, C.run_in_frame(None, store, (C.innermost(tensor),))

    def unpack(packed: tuple[Any, bool, Any]) -> Tensor:
        layers, hooked, payload = packed
        if hooked:
            with swaps.again():
                payload = C.run_in_frame(owner, user_unpack, (payload,))
        return layers.around(payload)

    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def _is_below_jvp(tensor: Tensor, frame: Any) -> bool:
    """Then its backward comes when the tangents are gone, and a checkpoint could not recompute."""
    level = C.level_of(tensor)
    while frame is not None and (level is None or frame.level.id != level.id):
        if frame.level.kind == "jvp":
            return True
        frame = frame.parent
    return False


class _Swaps:
    """The calls of `functional_call` that a checkpoint was opened in.

    They have put the modules' own parameters back by the time it recomputes, and torch keeps no
    record of them but the Python stack.
    """

    def __init__(self, calls: list[tuple[Any, ...]]) -> None:
        self._calls = calls
        self._last_pass: int | None = None

    @staticmethod
    def around(pack_hook: Any) -> "_Swaps":
        if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
            return _Swaps([])
        if not hasattr(pack_hook, "torchext_swaps"):
            calls, outside = [], False
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                outside |= frame.f_globals.get("__name__") == "torch.utils.checkpoint"
                if outside and frame.f_code in _SWAPPING:
                    given = frame.f_locals
                    tied = given.get("tie_weights", True)
                    calls.append((given["module"], given["parameters_and_buffers"], tied))
                frame = frame.f_back
            pack_hook.torchext_swaps = _Swaps(calls[::-1])
        return pack_hook.torchext_swaps

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        # A checkpoint recomputes once in each backward pass, at its first unpacking.
        this_pass = torch._C._current_graph_task_id()
        first, self._last_pass = this_pass != self._last_pass or this_pass < 0, this_pass
        with contextlib.ExitStack() as stack:
            for module, tensors, tied in self._calls if first else ():
                stack.enter_context(
                    stateless._reparametrize_module(module, dict(tensors), tied, stack_weights=True)
                )
            yield
