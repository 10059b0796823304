"""The `drafter` group: proposers of the target's next tokens.

These exports are the `_target_` paths in stored configs. A new drafter needs none: its YAML file names its module.
"""

from .auto import Auto
from .base import Drafter
from .external import External
from .host import HostDrafter
from .learned import Learned
from .lookahead import Lookahead
from .merged import Merged
from .model import DraftModel
from .ngram_mod import NgramMod
from .none import NoDrafter
from .protocols import SupportsCostModel, SupportsGraphCapture, SupportsPersistence
from .recall import Recall
from .suffix import Suffix
from .supplied import Supplied

__all__ = [
    "Auto",
    "DraftModel",
    "Drafter",
    "External",
    "HostDrafter",
    "Learned",
    "Lookahead",
    "Merged",
    "NgramMod",
    "NoDrafter",
    "Recall",
    "Suffix",
    "Supplied",
    "SupportsCostModel",
    "SupportsGraphCapture",
    "SupportsPersistence",
]
