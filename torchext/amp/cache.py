"""The cache of low-precision weights, which all threads share."""

from typing import NamedTuple

from torchext.core.native import C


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
