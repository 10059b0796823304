"""`drafter=none`: autoregressive decoding."""

from collections.abc import Hashable

from ..core.modes import Mode
from .base import Drafter
from .protocols import SupportsGraphCapture


class NoDrafter(Drafter, SupportsGraphCapture):
    name, mode, max_ranks = "none", Mode.NONE, 0
    can_run_ahead = True
    takes_supplied_drafts = True  # it ignores them, so that it can be the baseline for the same prompts
    isolates_tenants = True

    def prepare(self, levels: int | None) -> Hashable | None:
        return ()
