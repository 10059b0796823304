"""The `verifier` group: selects the accepted path and the correction or bonus token after it."""

from .base import Verifier
from .host import HostVerifier, Walk
from .match import Match
from .rules import Block, Rejection, Traversal, Typical
from .scripted import Scripted

__all__ = ["Block", "HostVerifier", "Match", "Rejection", "Scripted", "Traversal", "Typical", "Verifier", "Walk"]
