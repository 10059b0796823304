"""Weight formats. A new format is a `LinearMethod` subclass, a row of `LINEAR_METHODS` and a `WeightFormat` value."""

from .base import LinearMethod
from .int8 import Int8LinearMethod
from .native import NativeLinearMethod

__all__ = ["LINEAR_METHODS", "UNQUANTIZED", "LinearMethod"]

UNQUANTIZED = NativeLinearMethod()  # also for the matrices that no format quantizes, such as embeddings

# By the value of `runtime.weights` or `drafter.weights`.
LINEAR_METHODS: dict[str, LinearMethod] = {method.name: method for method in (UNQUANTIZED, Int8LinearMethod())}
