"""The cache of low-precision weights, which all threads share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchext._native import C


class CacheInfo(NamedTuple):
    """Hits and misses since the last `clear_cache()`, and the bytes that the cache keeps alive."""

    hits: int
    misses: int
    bytes: int


def cache_info() -> CacheInfo:
    return CacheInfo(*C.cache_info())


def clear_cache() -> None:
    """Drops every cached cast, and resets the counts.

    Needed only after a write through a raw pointer that is older than the cast.
    """
    C.clear_cache()


def hook_replays() -> None:
    """A replayed graph writes through the pointers that it took when it was captured."""
    # The bases, so that a `graph.replay` that was bound earlier comes here too.
    for name in ("_CUDAGraph", "_XPUGraph", "_acceleratorGraph"):
        graph: Any = getattr(torch._C, name, None)
        if hasattr(graph, "replay"):
            graph.replay = _dropping_casts(graph.replay)


def _dropping_casts(replay: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(replay)
    def hooked(graph: Any) -> None:
        try:
            replay(graph)
        finally:
            C.invalidate_casts()

    return hooked
