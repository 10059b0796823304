"""`drafter=external`: the request's supplied draft if it has one, and otherwise a draft model."""

import torch
from torch import Tensor

from specpipe_kernels.tensors import Ranked, Tree

from ..core.errors import MissingDrafterError, UserError
from ..core.runtime_settings import WeightFormat
from ..core.tokenized_request import TokenizedRequest
from ..core.trace import record_sources
from ..logits.chain import LogitsChain
from ..model.info import ModelInfo
from .base import Drafter, Scope
from .merged import Merged
from .model import DraftModel
from .supplied import Supplied

# By the target's lower-case hub id.
DEFAULT_DRAFT_MODELS = {
    f"huggingfacetb/smollm2-{size}{variant.lower()}": f"HuggingFaceTB/SmolLM2-135M{variant}"
    for size in ("360m", "1.7b")
    for variant in ("", "-Instruct")
}


def find_default_draft_model(target: ModelInfo) -> str | None:
    return DEFAULT_DRAFT_MODELS.get(target.checkpoint.path.lower())


class External(Merged):
    """`path` is the draft model: `auto` selects the target's default, if it has one, and null loads none."""

    name, can_sample = "external", True
    tuning_grid = DraftModel.tuning_grid

    def __init__(
        self,
        path: str | None = "auto",
        revision: str | None = None,
        weights: WeightFormat = "native",
        memory: Scope = "run",
    ) -> None:
        super().__init__({"supplied": Supplied()}, memory)
        self.path, self.revision, self.weights = path, revision, weights
        self.max_ranks = Drafter.max_ranks if path else 1

    def validate_target(self, target: ModelInfo) -> None:
        path = find_default_draft_model(target) if self.path == "auto" else self.path
        if path and "model" not in self.sources:
            self._set_sources(self.sources | {"model": DraftModel(path, self.revision, self.weights)})
        super().validate_target(target)

    def validate_request(self, request: TokenizedRequest) -> None:
        if request.draft_tokens is None and "model" not in self.sources:
            error_class = MissingDrafterError if self.path == "auto" else UserError
            raise error_class("mode=external needs drafter.path, or a prediction or draft_token_ids with each request")

    def expand(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        by_source = {name: source.expand(tree, level, ranks) for name, source in self._get_active_sources().items()}
        return self._join_candidates(tree, level, by_source)

    def sample(self, tree: Tree, level: slice, ranks: int, chain: LogitsChain) -> tuple[Ranked, Tensor | None]:
        sources = self._get_active_sources()
        samples = {name: source.sample(tree, level, ranks, chain) for name, source in sources.items()}
        draft_probs = [probs for _, probs in samples.values() if probs is not None]
        joined = self._join_candidates(tree, level, {name: candidates for name, (candidates, _) in samples.items()})
        return joined, sum(draft_probs[1:], draft_probs[0]) if draft_probs else None

    def _get_active_sources(self) -> dict[str, Drafter]:
        """Return the sources that serve a running request, and at least one."""
        names = {"model" if request.draft_tokens is None else "supplied" for request in self.batch.requests.values()}
        active = {name: source for name, source in self.sources.items() if name in names}
        return active or {"supplied": self.sources["supplied"]}

    def _join_candidates(self, tree: Tree, level: slice, by_source: dict[str, Ranked]) -> Ranked:
        """Exactly one source fills each slot, so the elementwise maximum selects it."""
        record_sources(self.batch, tree, level, by_source)
        first, *others = by_source.values()
        return Ranked(*map(torch.maximum, first, *others)) if others else first
