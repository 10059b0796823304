"""Optional drafter capabilities. A caller tests for one with `isinstance`; a drafter need not inherit from it."""

from abc import abstractmethod
from collections.abc import Hashable
from pathlib import Path
from typing import Protocol, runtime_checkable

from .base import Drafter


@runtime_checkable
class SupportsGraphCapture(Protocol):
    """Without it, rounds run eagerly. A replayed round calls neither `expand` nor `commit`."""

    @abstractmethod
    def prepare(self, levels: int | None) -> Hashable | None:
        """Stage the host inputs of the next round, which expands `levels` levels (None if not yet known).

        Return a key of all host state that the launches of `expand` and `commit` depend on, or None to run eagerly.
        """


@runtime_checkable
class SupportsPersistence(Protocol):
    """The drafter's learned state can be written to a file."""

    @abstractmethod
    def save_state(self, path: Path | None) -> None:
        """Write the state to `path`, or to `drafter.save_memory` if `path` is None and that key is set."""

    @abstractmethod
    def resume_state(self) -> None:
        """Load what the run being resumed wrote to `drafter.save_memory`, so that the next save includes it."""


@runtime_checkable
class SupportsCostModel(Protocol):
    """Lets `tree=auto` weigh drafting time against expected tokens. A subclass inherits the defaults below."""

    @abstractmethod
    def get_level_cost(self, depth: int) -> float:
        """Return the time to expand the nodes at `depth`, relative to a target pass with the same row count."""

    def count_pending_tokens(self) -> int:
        """Return the number of committed tokens that the next `expand` must process first."""
        return 0

    def disable_costly_source(self) -> bool:
        """Use only zero-cost sources for the rest of the round. Return False if there are none."""
        return False

    def set_token_rate(self, token_rate: float) -> None:
        """Receive the batch's throughput, in tokens per baseline step, before each round."""
        return


class _ConstantCost(SupportsCostModel):
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    def get_level_cost(self, depth: int) -> float:
        return self._drafter.relative_cost


def get_drafter_cost(drafter: Drafter) -> SupportsCostModel:
    """Return `drafter` if it has a cost model, and otherwise one in which every level costs `relative_cost`."""
    return drafter if isinstance(drafter, SupportsCostModel) else _ConstantCost(drafter)
