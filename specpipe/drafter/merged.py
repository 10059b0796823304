"""`drafter=merged`: the candidates of several drafters in one tree."""

import pathlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specpipe_kernels.tensors import NO_TOKEN, Path, Ranked, Tree

from ..cache import CachePlan
from ..core.draft import TargetOutput
from ..core.errors import UserError
from ..core.modes import Mode
from ..core.runtime import MemoryBudget
from ..core.trace import record_sources
from ..model.batch import Batch
from ..model.decoder import DecoderOutput
from ..model.info import ModelInfo
from .base import Drafter, Scope
from .protocols import SupportsCostModel, SupportsGraphCapture, SupportsPersistence, get_drafter_cost


class Merged(Drafter, SupportsCostModel, SupportsGraphCapture, SupportsPersistence):
    """A token's probability is its maximum over the sources. `memory=request` applies to every source."""

    name = "merged"

    def __init__(self, sources: dict[str, Drafter], memory: Scope = "run") -> None:
        super().__init__(memory)
        if not sources:
            raise UserError("drafter.sources is empty; add one with +drafter@drafter.sources.NAME=recall")
        for name, source in sources.items():
            if source.mode == Mode.LOOKAHEAD_DECODING:
                raise UserError(f"drafter.sources.{name} builds its own tree and cannot be merged; use mode=lookahead")
        self._set_sources(sources)

    def _set_sources(self, sources: dict[str, Drafter]) -> None:
        self.sources, drafters = sources, list(sources.values())
        for source in drafters:
            source.memory = "request" if self.memory == "request" else source.memory
        self.max_ranks = min(sum(source.max_ranks for source in drafters), Drafter.max_ranks)
        self.prompt_logit_rows = max(source.prompt_logit_rows for source in drafters)
        self.needs_host = any(source.needs_host for source in drafters)
        self.uses_device = any(source.uses_device for source in drafters)
        self.takes_supplied_drafts = any(source.takes_supplied_drafts and source.max_ranks for source in drafters)
        self._source_costs = [get_drafter_cost(source) for source in drafters]
        self._capturable_sources = [source for source in drafters if isinstance(source, SupportsGraphCapture)]
        self._persistent_sources = [source for source in drafters if isinstance(source, SupportsPersistence)]
        self._update_head_requirements()

    def _update_head_requirements(self) -> None:
        """A head sets `max_depth` and `hidden_layers` only once it has been opened for the target."""
        sources = self.sources.values()
        depths = [source.max_depth or 0 for source in sources]
        self.max_depth = max(depths) if all(depths) else None
        self.hidden_layers = tuple(sorted({layer for source in sources for layer in source.hidden_layers}))

    def get_level_cost(self, depth: int) -> float:
        return sum(cost.get_level_cost(depth) for cost in self._source_costs)

    def count_pending_tokens(self) -> int:
        return max(cost.count_pending_tokens() for cost in self._source_costs)

    def validate_target(self, target: ModelInfo) -> None:
        for source in self.sources.values():
            source.validate_target(target)
        self._update_head_requirements()

    def validate_tenant_isolation(self) -> None:
        for source in self.sources.values():
            source.validate_tenant_isolation()

    def configure_for_batch(self, plan: CachePlan, budget: MemoryBudget) -> None:
        for source in self.sources.values():
            source.configure_for_batch(plan, budget)
        self._update_head_requirements()

    def attach(self, batch: Batch, node_count: int) -> None:
        self.batch = batch
        for source in self.sources.values():
            source.attach(batch, node_count)

    def forget(self) -> None:
        for source in self.sources.values():
            source.forget()

    def start(self, slot: int) -> None:
        for source in self.sources.values():
            source.start(slot)

    def get_cached_length(self, slot: int) -> int:
        return min(source.get_cached_length(slot) for source in self.sources.values())

    def _select_hidden_layers(self, source: Drafter, hidden: Tensor) -> Tensor:
        if not self.hidden_layers:
            return hidden
        return hidden[[self.hidden_layers.index(layer) for layer in source.hidden_layers]]

    def prompt(self, slot: int, positions: range, output: DecoderOutput) -> None:
        for source in self.sources.values():
            source.prompt(slot, positions, output._replace(hidden=self._select_hidden_layers(source, output.hidden)))

    def prepare(self, levels: int | None) -> None:
        """The sources stage their inputs, and the round runs eagerly."""
        for source in self._capturable_sources:
            source.prepare(levels)

    def expand(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        by_source = {name: source.expand(tree, level, ranks) for name, source in self.sources.items()}
        record_sources(self.batch, tree, level, by_source)
        tokens, probs = (torch.cat(tensors, 2) for tensors in zip(*by_source.values(), strict=True))
        probs, order = probs.sort(descending=True, stable=True)
        tokens = tokens.gather(2, order)
        is_duplicate = (tokens[..., None] == tokens[..., None, :]).tril(-1).any(3)
        probs, order = (tensor[..., :ranks] for tensor in (probs * ~is_duplicate).sort(descending=True, stable=True))
        tokens = torch.where(probs > 0, tokens.gather(2, order), NO_TOKEN)
        return Ranked(tokens, probs / probs.sum(2, True).clamp(min=1))

    def commit(self, scored: TargetOutput, path: Path) -> None:
        for source in self.sources.values():
            source.commit(replace(scored, hidden=self._select_hidden_layers(source, scored.hidden)), path)

    def release(self, slot: int) -> None:
        for source in self.sources.values():
            source.release(slot)

    def save_state(self, path: pathlib.Path | None) -> None:
        if path is not None:
            raise UserError(f"drafter={self.name} cannot save to path={path}; each source has its own save_memory key")
        for source in self._persistent_sources:
            source.save_state(None)

    def resume_state(self) -> None:
        for source in self._persistent_sources:
            source.resume_state()

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        return sum(source.estimate_memory_bytes(plan, budget) for source in self.sources.values())

    def describe_settings(self) -> dict[str, Any]:
        sources = {name: source.describe_settings() for name, source in self.sources.items()}
        return super().describe_settings() | {"sources": sources}
