"""The stages that a config selects, validated against each other before any weights load."""

from dataclasses import dataclass
from typing import Any

from ..cache import CachePolicy
from ..core.errors import UserError
from ..core.modes import Mode
from ..drafter import Drafter
from ..logits import LogitsSettings
from ..model.info import ModelInfo
from ..tree import TreeSpec
from ..verifier import Verifier


@dataclass(frozen=True)
class Stages:
    """They hold state, so engines cannot share them."""

    drafter: Drafter
    tree: TreeSpec
    verifier: Verifier
    logits: LogitsSettings
    cache: CachePolicy

    def __post_init__(self) -> None:
        self._validate_combination()

    def validate_target(self, target: ModelInfo) -> None:
        """A head's limits are known only once it has been found for the target."""
        target.generation_config.resolve_settings(self.logits)
        self.drafter.validate_target(target)
        self._validate_combination()

    def _validate_combination(self) -> None:
        self.tree.fit_to_drafter(self.drafter)
        if self.tree.is_branching and not self.verifier.takes_trees:
            raise UserError(
                f"verifier={self.verifier.name} takes chains only, and tree={self.tree.name} can branch; "
                f"use {self.tree.chain_override}, or verifier=traversal"
            )
        self.tree.samples_children = (
            self.verifier.uses_draft_probs and self.drafter.can_sample and self.tree.has_fixed_shape
        )

    @property
    def mode(self) -> Mode:
        """A draft that comes from outside the target is External as a chain, and Explicit as a tree."""
        if not self.tree.max_nodes:
            return Mode.NONE
        if self.drafter.mode == Mode.DRAFT_TOKENS_EXTERNAL and self.tree.is_branching:
            return Mode.EXPLICIT_DRAFT_TOKENS
        return self.drafter.mode

    def describe_settings(self) -> dict[str, Any]:
        return {
            "mode": self.drafter.name if self.tree.max_nodes else "none",
            "speculative_decoding_mode": self.mode.describe(),
            "drafter": self.drafter.describe_settings(),
            "tree": self.tree.describe_settings(),
            "verifier": self.verifier.name,
            "cache": self.cache.describe_settings(),
            "lossy": self.verifier.lossy,
            "children": "sampled" if self.tree.samples_children else "ranked",
        }
