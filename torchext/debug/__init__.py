"""Looking inside transforms. For debugging: a function should not act on what these return."""

from torchext.debug.conversion import source
from torchext.debug.levels import LevelInfo, batch_dim, is_alive, level_of, stack, unwrap

__all__ = ["LevelInfo", "batch_dim", "is_alive", "level_of", "source", "stack", "unwrap"]
