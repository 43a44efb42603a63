"""Collectives inside `vmap`. Every process must make the same ones, whatever its examples do."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

from torchext.control.eager.run import thread
from torchext.core import frames
from torchext.core.native import C

_ADVICE = "Choose with torch.where, or call the module outside vmap."


class _Thread(threading.local):
    in_groups = False


_thread = _Thread()
_communicated: weakref.WeakSet[C.Level] = weakref.WeakSet()


@contextlib.contextmanager
def in_groups() -> Iterator[None]:
    """While the function runs once for each group of examples."""
    before, _thread.in_groups = _thread.in_groups, True
    try:
        yield
    finally:
        _thread.in_groups = before


def must_keep_in_step() -> bool:
    """True in a transform, and for an example that runs alone while other ranks may not."""
    return _thread.in_groups or C.current_frame() is not None


def note_collective() -> None:
    if _thread.in_groups or (thread.run and thread.run.innermost_branch()):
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
