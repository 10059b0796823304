"""`drafter=model`: a smaller model with the target's tokenizer and its own KV cache."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specpipe_kernels.tensors import NO_TOKEN, Ranked, Rows, Tree

from ..cache import CachePlan
from ..core.draft import HostTree
from ..core.errors import UserError
from ..core.request import derive_seed
from ..core.runtime import MemoryBudget
from ..core.runtime_settings import WeightFormat
from ..logits.chain import LogitsChain
from ..model.batch import Batch
from ..model.decoder import Decoder, DecoderOutput
from ..model.info import ModelInfo
from ..model.memory import count_decoder_bytes, get_activation_bytes
from ..model.quantization import LINEAR_METHODS
from ..model.weights import count_model_bytes, load_model
from .base import Scope
from .neural import NeuralDrafter

Location = tuple[int, int]  # slot and node
LEVEL_OVERHEAD_BYTES = 40e6


class DraftModel(NeuralDrafter):
    """Its KV cache holds committed tokens only. A round first prefills the new tokens, including the root.

    It skips a request that has a supplied draft, or that exceeds its context length or its cache's memory.
    """

    name, needs_host, can_sample = "model", True, True
    settings_key, recovery_rate, is_launch_bound = "model", 0.5, True
    tuning_grid = {"weights": ["int8", "native"]}

    def __init__(
        self, path: str, revision: str | None = None, weights: WeightFormat = "native", memory: Scope = "run"
    ) -> None:
        super().__init__(memory)
        self.path, self.revision, self.weights, self._is_validated = path, revision, weights, False

    @cached_property
    def model_info(self) -> ModelInfo:
        return ModelInfo(self.path, self.revision, group="drafter")

    def validate_target(self, target: ModelInfo) -> None:
        if self._is_validated:
            return
        smaller, larger = sorted((self.model_info.tokenizer.get_vocab(), target.tokenizer.get_vocab()), key=len)
        # One vocabulary may extend the other, but an id must denote the same token in both.
        if not smaller.items() <= larger.items() or len(smaller) < 0.9 * len(larger):
            raise UserError(f"drafter.path={self.path} has a different tokenizer from {target.checkpoint.label}")
        self._is_validated = True

    def attach(self, batch: Batch, node_count: int) -> None:
        self.batch, model = batch, load_model(self.model_info, batch.backend, LINEAR_METHODS[self.weights])
        plan = batch.plan.plan_drafter_cache(model.spec, node_count)
        self._chunk_size, self.decoder = plan.chunk, Decoder(model, plan.allocate_cache(batch.backend), plan.chunk)
        size_bytes = model.spec.parameter_count * model.weight_dtype.itemsize
        overhead_bytes = min(LEVEL_OVERHEAD_BYTES, 0.3 * size_bytes)
        self.relative_cost = self._estimate_relative_cost(size_bytes, model.spec.layer_count, overhead_bytes)
        self._cached_lengths: dict[int, int] = {}  # by slot, for the slots that it drafts for
        super().attach(batch, node_count)

    def forget(self) -> None:
        super().forget()
        self.decoder.reset_cache()

    def get_level_cost(self, depth: int) -> float:
        return self.relative_cost if self._list_active_slots() else 0.0

    def count_pending_tokens(self) -> int:
        return sum(len(self.batch.texts[slot]) - self._cached_lengths[slot] for slot in self._list_active_slots())

    def _list_active_slots(self) -> list[int]:
        capacity = self.decoder.cache.capacity
        return [slot for slot in self._cached_lengths if 0 < len(self.batch.texts[slot]) <= capacity]

    def start(self, slot: int) -> None:
        super().start(slot)
        text = self.batch.texts[slot]
        if self.batch.requests[slot].draft_tokens is None and len(text) <= self.decoder.cache.capacity:
            prefix = self.decoder.create_prefix(self.batch.requests[slot].cache_namespace, text, len(text) - 1)
            self._cached_lengths[slot] = self.decoder.start_sequence(slot, prefix)

    def prompt(self, slot: int, positions: range, output: DecoderOutput) -> None:
        text = self.batch.texts[slot]
        if slot in self._cached_lengths and self._run_prefill(slot, min(positions.stop, len(text) - 1)):
            self.decoder.save_prefix(slot, text[: self._cached_lengths[slot]])

    def release(self, slot: int) -> None:
        self.decoder.release_sequence(slot, self.batch.texts[slot][: self._cached_lengths.pop(slot, 0)])

    def _reserve_rows(self, slot: int, stop: int) -> Rows | None:
        """Return the uncached rows before `stop`, which the caller must run. If the cache is full, release `slot`."""
        start = self._cached_lengths[slot]
        if not self.decoder.cache.reserve_pages(slot, start, stop):
            self.release(slot)
            return None
        self._cached_lengths[slot] = stop
        return self.decoder.build_prefill_rows(slot, start, self.batch.sequences.tokens[slot, start:stop])

    def _run_prefill(self, slot: int, stop: int) -> bool:
        """Extend the slot's cache to position `stop`. Return False if `slot` was released."""
        for start in range(self._cached_lengths[slot], stop, self._chunk_size):
            if not (rows := self._reserve_rows(slot, min(start + self._chunk_size, stop))):
                return False
            self._forward(rows, [])
        return True

    def _run_roots(self, slots: list[int]) -> tuple[list[Location], Tensor | None]:
        """Prefill the pending tokens of `slots`, and return the logits after each root."""
        chunks: dict[Location, Rows] = {}
        for slot in slots:
            length = len(self.batch.texts[slot])
            if self._run_prefill(slot, length - self._chunk_size) and (rows := self._reserve_rows(slot, length)):
                chunks[slot, 0] = rows
        last_rows = [end - 1 for end in accumulate(len(rows.tokens) for rows in chunks.values())]
        return list(chunks), self._forward(Rows.concatenate(list(chunks.values())), last_rows) if chunks else None

    def _forward(self, rows: Rows, logit_rows: Sequence[int]) -> Tensor:
        """An id outside the draft vocabulary is read as token 0, and logits are resized to the target's vocabulary."""
        draft_size, target_size = self.decoder.model.spec.vocab_size, self.batch.model.spec.vocab_size
        if draft_size < target_size:
            rows = rows._replace(tokens=rows.tokens * (rows.tokens < draft_size))
        chunk_logits = []
        for start in range(0, len(rows.tokens), self._chunk_size):
            stop = start + self._chunk_size
            chunk = Rows(*(tensor[start:stop] for tensor in rows))
            indices = torch.tensor([row - start for row in logit_rows if start <= row < stop], dtype=torch.int32)
            logits = self.decoder.forward(chunk, indices).logits
            if draft_size == target_size and len(rows.tokens) <= self._chunk_size:
                return logits
            chunk_logits.append(F.pad(logits, (0, target_size - draft_size), value=-torch.inf))
        return torch.cat(chunk_logits)

    def _run_level(self, tree: Tree, level: slice) -> tuple[list[Location], Tensor | None]:
        """Return the nodes of `level` that fit its context, and one row of logits for each."""
        batch, host_tree = self.batch, HostTree(tree, level.stop)
        locations = [
            (slot, node)
            for slot in self._list_active_slots()
            for node in host_tree.list_used_nodes(slot, range(level.start, level.stop))
            if len(batch.texts[slot]) + len(host_tree.get_path(slot, node)) <= self.decoder.cache.capacity
        ]
        if not locations:
            return [], None
        if level.start == 0:
            return self._run_roots([slot for slot, _ in locations])
        slots, nodes = torch.tensor(list(zip(*locations, strict=True)), dtype=torch.int32, device=batch.device)
        rows = batch.backend.tree.build_rows(batch.sequences, tree, slots, nodes)
        return locations, self._forward(rows, range(len(locations)))

    def _select_top_k(self, level: slice, top_k: int, locations: list[Location], logits: Tensor | None) -> Ranked:
        candidates = Ranked.empty(self.batch.slot_count, level.stop - level.start, top_k, device=self.batch.device)
        if logits is not None:
            top = self.batch.backend.logits.top_k(logits, top_k := min(top_k, logits.shape[1]))
            index = [slot for slot, _ in locations], [node - level.start for _, node in locations], slice(top_k)
            candidates.tokens[index], candidates.probs[index] = top.tokens, top.probs.nan_to_num(0).float()
        return candidates

    def predict_candidates(self, tree: Tree, level: slice, top_k: int) -> Ranked:
        return self._select_top_k(level, top_k, *self._run_level(tree, level))

    def sample(self, tree: Tree, level: slice, ranks: int, chain: LogitsChain) -> tuple[Ranked, Tensor | None]:
        """Sample with the request's temperature and filters. A greedy request keeps its ranked candidates."""
        batch, (locations, logits) = self.batch, self._run_level(tree, level)
        predicted = self._select_top_k(level, self.max_ranks, locations, logits)
        candidates = self._calibrate_level(tree, level, ranks, predicted)
        if logits is None or not any(batch.requests[slot].is_sampled for slot, _ in locations):
            return candidates, None
        chain.apply_sampling_params(logits, torch.tensor([slot for slot, _ in locations], device=batch.device))
        draft_probs = candidates.probs.new_zeros(*candidates.probs.shape[:2], logits.shape[1])
        for (slot, node), probs in zip(locations, logits.softmax(1).nan_to_num(0).float(), strict=True):
            if batch.requests[slot].is_sampled:
                seed = derive_seed(batch.requests[slot].seed, "draft", len(batch.texts[slot]), node)
                noise = torch.empty_like(probs).exponential_(generator=torch.Generator(probs.device).manual_seed(seed))
                tokens = (probs / noise.clamp(min=1e-30)).topk(min(ranks, len(probs))).indices  # Gumbel top-k
                index = slot, node - level.start
                candidates.tokens[index][: len(tokens)] = torch.where(probs[tokens] > 0, tokens, NO_TOKEN)
                candidates.probs[index][: len(tokens)], draft_probs[index] = probs[tokens], probs
        return candidates, draft_probs

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        spec, level_rows = self.model_info.spec, plan.slot_count * plan.tree_limits.max_level_width
        cache_plan = plan.plan_drafter_cache(spec, plan.tree_limits.expanded_nodes)
        # The logits of a level are padded and concatenated unless one pass gives them at the target's vocabulary size.
        copies_logits = level_rows > plan.chunk or spec.vocab_size != plan.model.vocab_size
        copy_bytes = copies_logits * 2 * level_rows * plan.model.vocab_size * get_activation_bytes(plan)
        buffer_bytes = count_decoder_bytes(cache_plan, plan.chunk) + copy_bytes
        model_bytes = (
            count_model_bytes(spec, plan.dtype, LINEAR_METHODS[self.weights]) + cache_plan.size_bytes + buffer_bytes
        )
        return super().estimate_memory_bytes(plan, budget) + model_bytes

    def describe_settings(self) -> dict[str, Any]:
        return super().describe_settings() | {"path": self.path, "weights": self.weights}
