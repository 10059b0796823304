"""The `tree` group: which of the drafter's candidates become draft nodes."""

from .auto import Auto
from .base import TreeSpec
from .beam import Beam
from .choices import CompiledChoices, compile_choices
from .dynamic import Dynamic
from .fixed import Chain, Choices
from .lookahead import LookaheadTree

__all__ = [
    "Auto",
    "Beam",
    "Chain",
    "Choices",
    "CompiledChoices",
    "Dynamic",
    "LookaheadTree",
    "TreeSpec",
    "compile_choices",
]
