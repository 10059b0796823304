"""`drafter=ngram_mod`: llama.cpp's fixed-size hash table from an n-gram to the next token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ..cache import CachePlan
from ..core.draft import TargetOutput, Tokens
from ..core.errors import UserError
from ..core.runtime import MemoryBudget
from ..core.schema import BoundedPositive
from .base import Scope
from .host import Candidates, HostDrafter
from .stored import StoredDrafter, TensorSpec

HASH_MULTIPLIER, EMPTY = 6364136223846793005, -1
MAX_OCCUPANCY = 0.25  # checked when a request starts
INDEXING_LAG = 32  # generated tokens are added once more than this many are pending


class NgramTable:
    """Keys are not stored, so a hash collision returns a wrong token, which verification rejects."""

    def __init__(self, n: int, size: int) -> None:
        self.n, self.buckets, self.used_count = n, np.full(size, EMPTY, np.int32), 0

    @property
    def size_bytes(self) -> int:
        return self.buckets.nbytes

    def get_bucket_index(self, key: Sequence[int]) -> int:
        key_hash = 0
        for token in key:
            key_hash = (key_hash * HASH_MULTIPLIER + token) % 2**64
        return key_hash % len(self.buckets)

    def add_tokens(self, tokens: Sequence[int]) -> None:
        """Store each token from index `n` on, keyed by the `n` tokens before it."""
        if (ngram_count := len(tokens) - self.n) <= 0:
            return
        token_ids, hashes = np.array(tokens, np.uint64), np.zeros(ngram_count, np.uint64)
        for offset in range(self.n):
            hashes = hashes * np.uint64(HASH_MULTIPLIER) + token_ids[offset : offset + ngram_count]
        buckets, last_occurrences = np.unique(hashes[::-1] % np.uint64(len(self.buckets)), return_index=True)
        self.used_count += int((self.buckets[buckets] == EMPTY).sum())
        self.buckets[buckets] = token_ids[::-1][last_occurrences]

    def get_token(self, key: Sequence[int]) -> int:
        return int(self.buckets[self.get_bucket_index(key)])

    def clear_buckets(self) -> None:
        self.buckets.fill(EMPTY)
        self.used_count = 0


@dataclass
class NgramSession:
    """One request's reads and writes of a table, following the rules of ik_llama.cpp."""

    table: NgramTable
    n_min: int
    n_max: int
    reset_below: float = 0.5
    reset_after: int = 3
    cursor: int = 0  # the start of the first n-gram that is not yet in the table
    low_acceptance_count: int = 0  # consecutive drafts with acceptance below `reset_below`

    def add_prompt(self, prompt: Sequence[int]) -> bool:
        """Return whether the table then exceeded `MAX_OCCUPANCY` and was cleared."""
        table = self.table
        self.cursor = max(len(prompt) - table.n, 0)
        table.add_tokens(prompt)
        if is_overfull := len(prompt) >= table.n and table.used_count / len(table.buckets) > MAX_OCCUPANCY:
            table.clear_buckets()
        return is_overfull

    def draft_chain(self, text: list[int]) -> Tokens:
        n, history_length = self.table.n, len(text) - 1
        if history_length < n:
            return ()
        if self.cursor + INDEXING_LAG < history_length:
            self.table.add_tokens(text[self.cursor : history_length])
            self.cursor = history_length - n
        tokens = text[-n:]
        while len(tokens) < n + self.n_max and (token := self.table.get_token(tokens[-n:])) != EMPTY:
            tokens.append(token)
        return tuple(tokens[n:]) if len(tokens) - n >= self.n_min else ()

    def record_acceptance(self, accepted_count: int, drafted_count: int) -> bool:
        """Return whether `reset_after` consecutive drafts were below `reset_below` and the table was cleared."""
        if drafted_count:
            is_low = accepted_count / drafted_count < self.reset_below
            self.low_acceptance_count = self.low_acceptance_count + 1 if is_low else 0
        if should_reset := self.low_acceptance_count >= self.reset_after:
            self.table.clear_buckets()
            self.low_acceptance_count = 0
        return should_reset


class NgramMod(StoredDrafter, HostDrafter):
    """With `memory=run` a tenant's requests share one table, so a reset also drops the other requests' entries."""

    name, max_ranks, isolates_tenants = "ngram_mod", 1, True
    tuning_grid = {"reset_below": [0.0], "n": [6, 3, 2]}

    def __init__(
        self,
        memory: Scope = "run",
        load_memory: str | None = None,
        save_memory: str | None = None,
        n: Annotated[int, Field(ge=1, le=1024)] = 12,
        size: Annotated[int, Field(ge=1, le=1 << 28)] = 1 << 22,
        n_min: Annotated[int, Field(ge=0, le=128)] = 0,
        n_max: Annotated[int, Field(ge=1, le=128)] = 16,
        reset_below: Annotated[float, Field(ge=0, le=1)] = 0.5,
        reset_after: BoundedPositive = 3,
    ) -> None:
        super().__init__(memory, load_memory, save_memory)
        if n_min > n_max:
            raise UserError(f"drafter.n_min={n_min} exceeds drafter.n_max={n_max}")
        self.n, self.size, self.max_depth = n, size, n_max
        self._session_settings = n_min, n_max, reset_below, reset_after
        self._tables: list[NgramTable] = []

    def forget(self) -> None:
        super().forget()
        table_count = self.batch.plan.tenant_count if self.memory == "run" else self.batch.slot_count
        self._tables = [NgramTable(self.n, self.size) for _ in range(table_count)]
        if loaded := self.loaded_tensors:
            for table in self._tables:
                table.buckets[loaded["slots"].numpy()] = loaded["tokens"].numpy()
                table.used_count = int((table.buckets != EMPTY).sum())
        self._sessions: dict[int, NgramSession] = {}
        self._chains: dict[int, Tokens] = {}
        self._reset_counts = {"occupancy": 0, "low_acceptance": 0}

    def start(self, slot: int) -> None:
        super().start(slot)
        table = self._tables[self.batch.requests[slot].tenant if self.memory == "run" else slot]
        if self.memory == "request":
            table.clear_buckets()
        self._chains.pop(slot, None)
        self._sessions[slot] = NgramSession(table, *self._session_settings)
        self._reset_counts["occupancy"] += self._sessions[slot].add_prompt(self.batch.texts[slot])

    def offer(self, slot: int, path: Tokens) -> Candidates:
        if not path:
            self._chains[slot] = self._sessions[slot].draft_chain(self.batch.texts[slot])
        chain = self._chains[slot]
        if len(path) >= len(chain) or chain[: len(path)] != path:
            return ()
        # A hash collision rarely leads to a second entry, so a one-token chain has the lowest confidence.
        return [(chain[len(path)], 0.9 if path else 0.75 if chain[1:] else 0.4)]

    def learn(self, slot: int, emitted: Tokens, scored: TargetOutput) -> None:
        if chain := self._chains.pop(slot, None):
            host_tree = scored.draft.on_host
            paths = {host_tree.get_path(slot, node) for node in range(scored.draft.acceptable[slot])}
            drafted_count = sum(chain[: end + 1] in paths for end in range(len(chain)))
            accepted_count = sum(chain[: end + 1] == emitted[: end + 1] for end in range(drafted_count))
            was_reset = self._sessions[slot].record_acceptance(accepted_count, drafted_count)
            self._reset_counts["low_acceptance"] += was_reset

    def get_layout(self) -> dict[str, Any]:
        return {"n": self.n, "size": self.size}

    def export_tensors(self) -> dict[str, Tensor]:
        """The file's `slots` tensor holds bucket indices."""
        buckets = torch.from_numpy(self._tables[0].buckets)
        return {"slots": (buckets != EMPTY).nonzero()[:, 0], "tokens": buckets[buckets != EMPTY]}

    def get_tensor_specs(self, vocabulary_size: int) -> dict[str, TensorSpec]:
        return {
            "slots": TensorSpec(torch.int64, ("entry_count",), 0, self.size),
            "tokens": TensorSpec(torch.int32, ("entry_count",), 0, vocabulary_size),
        }

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        table_count = plan.tenant_count if self.memory == "run" else plan.slot_count
        return super().estimate_memory_bytes(plan, budget) + 4 * self.size * table_count

    def describe_settings(self) -> dict[str, Any]:
        settings = super().describe_settings() | self.get_layout()
        if not self._tables:
            return settings
        used_count = sum(table.used_count for table in self._tables)
        return settings | {
            "used": used_count,
            "size_bytes": sum(table.size_bytes for table in self._tables),
            "occupancy": used_count / (self.size * len(self._tables)),
            "resets": dict(self._reset_counts),
        }
