"""The `logits` group: an ordered chain of processors, with settings for each request."""

from ..core.logits_settings import LogitsSettings

__all__ = ["LogitsSettings"]
