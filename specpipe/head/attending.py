"""Heads with attention layers. Their KV cache has one row per target position, computed from target features."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from specpipe_kernels.tensors import Norm, Rows

from ..cache import CachePlan, Prefix
from ..core.batch import round_up_to_bucket
from ..core.errors import UserError
from ..core.model_spec import ModelSpec
from ..model.info import ModelInfo
from ..model.layers.decoder_layer import DecoderLayer
from ..model.memory import count_stack_bytes
from ..model.quantization import LinearMethod
from ..model.stack import Stack
from .base import DraftHead
from .spec import Config, HeadCheckpoint, HeadSpec

MIN_STAGED_ROWS = 8


class PendingRows(NamedTuple):
    """Rows that the caller must append to the head's cache."""

    rows: Rows
    ring_indexes: Tensor  # of their features
    last_rows: Tensor  # the index of each slot's last row


def parse_layer_config(config: Config, tensors: dict[str, Tensor], target: ModelInfo) -> Config:
    """Return the `HeadSpec` fields of the decoder layers. Sizes and RoPE settings never come from the target."""
    layers = {key: value for key, value in config.get("transformer_layer_config", config).items() if key != "is_causal"}
    if window := layers.pop("trained_window", None):  # written by `export_eagle3`
        layers |= {"model_type": "mistral", "sliding_window": window}
    return {
        "transformer": layers,
        "width": layers["hidden_size"],
        "qkv_bias": config.get("qkv_bias", False),
        "vocabulary": config.get("draft_vocab_size") or target.spec.vocab_size,
        "first_layer": "midlayer" if any(name.startswith("midlayer.") for name in tensors) else "layers.0",
    }


class AttendingHead(DraftHead):
    """Features stay in the ring, as a backlog, until a draft needs them or the ring would overflow."""

    can_run_ahead = False  # the host stages the rows that the last round accepted
    max_backlog = 64
    min_lookahead = 0  # positions after the root that every draft uses, regardless of the request's remaining tokens
    aux_norms: Sequence[Norm] = ()

    @classmethod
    def validate_checkpoint(cls, head: HeadCheckpoint, target: ModelSpec) -> None:
        if head.layer_spec.hidden_size != head.spec.width:
            raise UserError(f"its width is {head.spec.width}, but its layers have {head.layer_spec.hidden_size}")
        super().validate_checkpoint(head, target)

    @classmethod
    def count_max_rows(cls, spec: HeadSpec, plan: CachePlan) -> int:
        """A pass holds one slot's whole ring, or a fully accepted draft of every slot. A larger backlog is split."""
        return max(cls.count_ring_rows(plan), plan.slot_count * (spec.depth + 1))

    @classmethod
    @abstractmethod
    def count_scratch_rows(cls, spec: HeadSpec, plan: CachePlan) -> int:
        """Return the number of draft rows per slot in the head's cache."""

    @classmethod
    def plan_cache(cls, head: HeadCheckpoint, plan: CachePlan) -> CachePlan:
        biased = (*head.layer_spec.biased_parts, *["qkv"] * head.spec.qkv_bias)
        layer_spec = replace(head.layer_spec, max_positions=plan.model.max_positions, biased_parts=biased)
        return plan.plan_drafter_cache(layer_spec, cls.count_scratch_rows(head.spec, plan))

    @classmethod
    def count_weight_bytes(cls, head: HeadCheckpoint, plan: CachePlan, weight_size: int) -> int:
        """Count the layers, the output matrix and the embedding. A subclass adds its input projection."""
        spec, target = head.spec, plan.model
        layer_count = replace(head.layer_spec, vocab_size=0).parameter_count
        has_embedding = "embed_tokens.weight" in head.tensors or spec.width != target.hidden_size
        embedding_bytes = has_embedding * target.vocab_size * spec.width * plan.dtype.itemsize
        return (layer_count + spec.vocabulary * spec.width) * weight_size + embedding_bytes

    @classmethod
    def estimate_memory_bytes(cls, head: HeadCheckpoint, plan: CachePlan, linear_method: LinearMethod) -> int:
        cache_plan = cls.plan_cache(head, plan)
        stack_bytes = count_stack_bytes(cache_plan, cls.count_max_rows(head.spec, plan))
        return super().estimate_memory_bytes(head, plan, linear_method) + stack_bytes + cache_plan.size_bytes

    def load_stack(self, head: HeadCheckpoint, first_input_size: int = 0, first_has_norm: bool = True) -> None:
        batch, reader, plan = self.batch, self.reader, self.plan_cache(head, self.batch.plan)
        reader.spec = plan.model
        layers = [DecoderLayer.load_weights(reader, f"{self.spec.first_layer}.", 0, first_input_size, first_has_norm)]
        layers += [
            DecoderLayer.load_weights(reader, f"layers.{index}.", index) for index in range(1, plan.model.layer_count)
        ]
        self.level_bytes += sum(matrix.data.nbytes for layer in layers for matrix in layer.matrices)
        self.stack = Stack(plan.model, layers, batch.backend, plan.allocate_cache(batch.backend), self.max_rows)
        self.workspace = self.stack.workspace
        self._cached_lengths: dict[int, int] = {}  # for each slot that has a sequence in the cache
        self._prefill_lengths: dict[int, int] = {}  # the rows that are cached during prefill, before the first round
        # A replayed graph reads the backlog from this fixed address.
        self._staging_buffer = batch.allocate_integers(5 * self.max_rows + batch.slot_count)
        self._staged_rows: PendingRows | None = None

    @abstractmethod
    def append_rows(self, rows: Rows, ring_indexes: Tensor) -> None:
        """Append `rows` to the cache. The token of a row is the one after its position."""

    def get_prefix_key(self, slot: int, row_count: int) -> list[int]:
        """Return all that the first `row_count` rows of `slot` depend on, as one item per row."""
        return self.batch.texts[slot][:row_count]

    def forget(self) -> None:
        self.stack.reset_cache()

    def start(self, slot: int) -> int:
        row_count, length = super().start(slot), len(self.batch.texts[slot])
        if length + self.min_lookahead > self.stack.cache.capacity:
            return row_count
        namespace, is_long = self.batch.requests[slot].cache_namespace, self.batch.model.spec.uses_long_rope(length)
        prefix = Prefix(namespace, is_long, self.get_prefix_key(slot, row_count))
        self._prefill_lengths[slot], self._cached_lengths[slot] = row_count, self.stack.start_sequence(slot, prefix)
        return self._cached_lengths[slot]

    def release(self, slot: int) -> None:
        self.stack.release_sequence(slot, self.get_prefix_key(slot, self._cached_lengths.pop(slot, 0)))

    def list_active_slots(self) -> list[int]:
        batch = self.batch
        # A fixed tree expands every slot to the depth of the slot with the most remaining tokens.
        max_remaining = max(map(batch.get_remaining_tokens, batch.requests))
        max_length = self.stack.cache.capacity - max(self.min_lookahead, min(max_remaining, self.spec.depth))
        slots = super().list_active_slots()
        return [slot for slot in slots if slot in self._cached_lengths and len(batch.texts[slot]) <= max_length]

    def store_prompt_features(self, slot: int, positions: range, hidden: Tensor) -> None:
        for start in range(0, len(positions), self.ring_rows):
            chunk = positions[start : start + self.ring_rows]
            super().store_prompt_features(slot, chunk, hidden[:, start : start + self.ring_rows])
            if slot in self._cached_lengths:
                self._flush_rows({slot: min(chunk.stop, self._prefill_lengths[slot])})
        if slot in self._cached_lengths:
            self.stack.save_prefix(slot, self.get_prefix_key(slot, self._cached_lengths[slot]))

    def prepare(self, level_count: int | None) -> Hashable:
        lengths, cached_lengths = self.batch.lengths, self._cached_lengths.items()
        full_slots = [slot for slot, cached in cached_lengths if lengths[slot] - 1 - cached > self.max_backlog]
        self._flush_rows({slot: lengths[slot] - 2 for slot in full_slots})
        self._staged_rows = None
        if level_count:
            self._staged_rows = self.take_backlog(is_staged=True)
        return super().prepare(level_count), self._staged_rows and len(self._staged_rows.ring_indexes)

    def _count_pending_rows(self, stops: dict[int, int]) -> int:
        return sum(max(stop - self._cached_lengths[slot], 0) for slot, stop in stops.items())

    def _flush_rows(self, stops: dict[int, int]) -> None:
        """Append each slot's rows up to its stop position, in passes of at most `max_rows` rows."""
        if len(stops) > 1 and self._count_pending_rows(stops) > self.max_rows:
            items = list(stops.items())
            self._flush_rows(dict(items[: len(items) // 2]))
            self._flush_rows(dict(items[len(items) // 2 :]))
        elif pending := self._take_pending_rows(stops):
            self.append_rows(pending.rows, pending.ring_indexes)

    def _take_pending_rows(self, stops: dict[int, int], is_staged: bool = False) -> PendingRows | None:
        """Return each slot's rows up to its stop position. A slot whose pages cannot be reserved is released.

        Staged rows are copied to the device and padded to a bucket by repeating the last, to bound the graph count.
        """
        rows: list[tuple[int, int, int, int]] = []
        last_rows = []
        for slot, stop in stops.items():
            start, text = self._cached_lengths[slot], self.batch.texts[slot]
            if start >= stop:
                continue
            if stop > self.stack.cache.capacity or not self.stack.cache.reserve_pages(slot, start, stop):
                self.release(slot)
                continue
            rows += (
                (text[position + 1], position, slot, self.get_ring_index(slot, position))
                for position in range(start, stop)
            )
            self._cached_lengths[slot] = stop
            last_rows.append(len(rows) - 1)
        if not rows:
            return None
        if is_staged:
            padded_last_rows = self.pad_to_bucket(last_rows)
            # `run_layer` skips the row selection if there are as many output rows as rows.
            row_count = max(len(rows), len(padded_last_rows) + 1)
            rows += rows[-1:] * (round_up_to_bucket(row_count, MIN_STAGED_ROWS, self.max_rows) - len(rows))
            last_rows = padded_last_rows
        flat = torch.tensor([*chain(*zip(*rows, strict=True)), *[0] * len(rows), *last_rows], dtype=torch.int32)
        if is_staged:
            flat = self._staging_buffer[: len(flat)].copy_(flat, non_blocking=True)
        tokens, positions, slots, ring_indexes, mask, output_rows = flat.split([len(rows)] * 5 + [len(last_rows)])
        return PendingRows(Rows(tokens, positions, slots, mask[:, None]), ring_indexes, output_rows)

    def take_backlog(self, is_staged: bool = False) -> PendingRows | None:
        """Return the rows up to the root of every active slot. Each slot has at least one."""
        if self._staged_rows:
            return self._staged_rows
        stops = {slot: len(self.batch.texts[slot]) - 1 for slot in self.list_active_slots()}
        if self._count_pending_rows(stops) > self.max_rows:
            self._flush_rows({slot: stop - 1 for slot, stop in stops.items()})
            stops = {slot: stop for slot, stop in stops.items() if slot in self._cached_lengths}
        return self._take_pending_rows(stops, is_staged)

    def concatenate_features(self, ring_indexes: Tensor) -> Tensor:
        """Return [rows, len(spec.taps) * the target's hidden size]."""
        size, aux_count = self.batch.model.spec.hidden_size, len(self.spec.taps)
        features = self.workspace.get_buffer("features", len(ring_indexes), aux_count * size)
        for index in range(aux_count):
            norm = self.aux_norms[index] if self.aux_norms else None
            self.gather_features(index, ring_indexes, features[:, index * size : (index + 1) * size], norm)
        return features
