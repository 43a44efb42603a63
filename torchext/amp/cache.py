"""The cache of low-precision weights, which all threads share."""

from typing import NamedTuple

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

    Needed only after a write that torch cannot see, through a raw pointer or DLPack, to a weight
    that an open region has already used.
    """
    C.clear_cache()
