"""Collectives inside `vmap`. Every process must make the same ones, whatever its examples do."""

import weakref
from contextvars import ContextVar

from torchext.control.eager.run import thread
from torchext.core import frames
from torchext.core.native import C

_ADVICE = "Choose with torch.where, or call the module outside vmap."

# Whether the function is running once for each group of examples.
in_groups = ContextVar("in_groups", default=False)
_communicated: weakref.WeakSet[C.Level] = weakref.WeakSet()


def must_keep_in_step() -> bool:
    """True in a transform, and for an example that runs alone while other ranks may not."""
    return in_groups.get() or C.current_frame() is not None


def note_collective() -> None:
    for level in frames.levels(C.VmapLevel):
        if level.follows_first:
            # The other processes' examples may have agreed, and then they gather only once.
            level.split("it calls a module under fully_shard", _ADVICE)
    if in_groups.get() or (thread.run and thread.run.innermost_branch()):
        frames.refuse(
            "vmap: a module under fully_shard is called where the examples have taken different "
            f"paths, so the other processes may not gather its parameters. {_ADVICE}"
        )
    _communicated.update(frames.levels(C.VmapLevel))


def check_rerun(level: C.VmapLevel, problem: str) -> None:
    if level in _communicated:
        raise RuntimeError(
            f"vmap: {problem}. But the function has called a module under fully_shard, and the "
            f"other processes may not gather its parameters again. {_ADVICE}"
        ) from None
