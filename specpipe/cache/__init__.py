"""The `cache` config group: the KV cache and recurrent state of committed tokens."""

from .base import Cache, CachePlan, CachePolicy, TreeLimits
from .contiguous import Contiguous, Window
from .paged import Paged
from .prefix_cache import Prefix

__all__ = ["Cache", "CachePlan", "CachePolicy", "Contiguous", "Paged", "Prefix", "TreeLimits", "Window"]
