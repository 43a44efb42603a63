"""The stack of transforms, and a tensor's place in it."""

from typing import NamedTuple

from torch import Tensor

from torchext.core import frames
from torchext.core.native import C


class LevelInfo(NamedTuple):
    """One call of a transform. `level` is unique, and larger for a later call."""

    kind: str
    level: int
    batch_size: int | None
    randomness: str | None


def _info(level: C.Level) -> LevelInfo:
    if isinstance(level, C.VmapLevel):
        return LevelInfo("vmap", level.id, level.batch_size, level.randomness.name)
    return LevelInfo(level.name, level.id, None, None)


def stack() -> list[LevelInfo]:
    """The transforms that are running on this thread, outermost first."""
    return [_info(level) for level in reversed(frames.levels(C.Level))]


def level_of(tensor: Tensor) -> LevelInfo | None:
    """The innermost transform that `tensor` belongs to; None for a plain tensor."""
    level = C.level_of(tensor)
    return None if level is None else _info(level)


def batch_dim(tensor: Tensor) -> int | None:
    """Where `unwrap(tensor, recurse=False)` has the examples of `tensor`'s level, if anywhere."""
    level = C.level_of(tensor)
    return 0 if level is not None and level.peel(tensor)[1] else None


def is_alive(tensor: Tensor) -> bool:
    """False if `tensor` belongs to a transform that has ended."""
    level = C.level_of(tensor)
    return level is None or level.running


def unwrap(tensor: Tensor, *, recurse: bool = True) -> Tensor:
    """The plain tensor inside, with every example, outermost batch first; or just one level in."""
    level = C.level_of(tensor)
    if level is None:
        return tensor
    return C.innermost(tensor) if recurse else level.peel(tensor)[0]
