"""What goes with `torchext.autocast`: policies, the cast cache, and finding overflow."""

from torchext.amp.cache import CacheInfo, cache_info, clear_cache
from torchext.amp.modules import keep_float32, mixed_precision
from torchext.amp.policy import Policy
from torchext.amp.region import bind, detect_overflow

__all__ = [
    "CacheInfo",
    "Policy",
    "bind",
    "cache_info",
    "clear_cache",
    "detect_overflow",
    "keep_float32",
    "mixed_precision",
]
