"""`drafter=lookahead`: a Jacobi window and the n-grams it yields, verified in the same pass (arXiv 2402.02057)."""

import random
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from specpipe_kernels.tensors import Path

from ..cache import CachePlan
from ..core.draft import TargetOutput, Tokens
from ..core.errors import UserError
from ..core.modes import Mode
from ..core.request import derive_seed
from ..core.runtime import MemoryBudget
from .base import Scope
from .stored import StoredDrafter, TensorSpec

Auto = Literal["auto"]
NgramPool = dict[int, dict[Tokens, None]]  # continuations by first token, least recently added first


class LookaheadSizes(NamedTuple):
    window: int  # W
    ngram: int  # N
    guesses: int  # G

    @property
    def node_count(self) -> int:
        """The maximum number of draft nodes in a pass, excluding the root."""
        return max((self.window + self.guesses) * (self.ngram - 1) - 1, 0)


# Their passes have 4, 6, 12, 16, 24, 40, 64 and 120 rows.
SIZE_PRESETS = [
    LookaheadSizes(*sizes)
    for sizes in ((1, 2, 3), (2, 2, 4), (2, 3, 4), (3, 3, 5), (4, 4, 4), (5, 5, 5), (8, 5, 8), (15, 5, 15))
]


class Lookahead(StoredDrafter):
    """The window has N - 1 rows of W tokens. Cell (r, c) is r + c positions after the root, which is cell (0, 0).

    It does not rank candidates: `tree=lookahead` builds the draft from the window and the n-gram pool.
    """

    name, mode, isolates_tenants = "lookahead", Mode.LOOKAHEAD_DECODING, True

    def __init__(
        self,
        memory: Scope = "run",
        load_memory: str | None = None,
        save_memory: str | None = None,
        window: Annotated[int, Field(ge=1, le=64)] | Auto = "auto",
        ngram: Annotated[int, Field(ge=1, le=16)] | Auto = "auto",
        guesses: Annotated[int, Field(ge=0, le=64)] | Auto = "auto",
        pool_from_prompt: bool = True,
    ) -> None:
        super().__init__(memory, load_memory, save_memory)
        self.pool_from_prompt = pool_from_prompt
        settings = {"window": window, "ngram": ngram, "guesses": guesses}
        fixed_sizes = {name: size for name, size in settings.items() if size != "auto"}
        self.size_options = list(dict.fromkeys(sizes._replace(**fixed_sizes) for sizes in SIZE_PRESETS))
        if ngram == 1 and self.size_options != [(1, 1, 0)]:
            raise UserError("drafter.ngram=1 disables drafting, and requires drafter.window=1 and drafter.guesses=0")
        self.sizes = self.size_options[-1]

    def forget(self) -> None:
        self._shared_pools: list[NgramPool] = [{} for _ in range(self.batch.plan.tenant_count)]
        self._pools: dict[int, NgramPool] = {}
        self._indexed_lengths: dict[int, int] = {}  # of each slot's text, for `add_output_ngrams`
        self.windows: dict[int, list[list[int]]] = {}
        self.last_row_nodes: dict[int, list[int]] = {}  # node indices of each window's last row in this round's draft
        for ngram in self.loaded_tensors["ngrams"].tolist() if self.loaded_tensors else ():
            for pool in self._shared_pools:
                self._add_ngram(pool, ngram[: self.sizes.ngram])

    def _add_ngram(self, pool: NgramPool, ngram: list[int]) -> None:
        continuations, continuation = pool.setdefault(ngram[0], {}), tuple(ngram[1:])
        continuations.pop(continuation, None)
        continuations[continuation] = None
        if len(continuations) > self.sizes.guesses:
            del continuations[next(iter(continuations))]

    def start(self, slot: int) -> None:
        request, (width, ngram_size, _) = self.batch.requests[slot], self.sizes
        pool = self._pools[slot] = self._shared_pools[request.tenant] if self.memory == "run" else {}
        for start in range(len(request.prompt) - ngram_size + 1 if self.pool_from_prompt else 0):
            self._add_ngram(pool, request.prompt[start : start + ngram_size])
        self._indexed_lengths[slot] = len(request.prompt)
        rng = random.Random(derive_seed(request.seed, "window") if request.is_sampled else 0)
        self.windows[slot] = [rng.choices(request.prompt, k=width) for _ in range(ngram_size - 1)]

    def add_output_ngrams(self, slot: int) -> None:
        """Add the N-grams that end in the tokens generated since the last call. They cost no rows."""
        text, ngram_size = self.batch.texts[slot], self.sizes.ngram
        for end in range(max(self._indexed_lengths[slot] + 1, ngram_size), len(text) + 1):
            self._add_ngram(self._pools[slot], text[end - ngram_size : end])
        self._indexed_lengths[slot] = len(text)

    def get_continuations(self, slot: int) -> list[Tokens]:
        """Return the pool's continuations of the root token, newest first."""
        return list(reversed(self._pools[slot].get(self.batch.texts[slot][-1], {})))

    def commit(self, scored: TargetOutput, path: Path) -> None:
        for slot, nodes in self.last_row_nodes.items():
            window, rows = self.windows[slot], [scored.draft.get_row_index(slot, node) for node in nodes]
            predicted = self.batch.backend.logits.top_k(scored.logits[rows], 1).tokens[:, 0].clamp(min=0).tolist()
            for column in zip(*window, predicted, strict=True):
                self._add_ngram(self._pools[slot], list(column))
            self.windows[slot] = [*window[1:], predicted]
        self.last_row_nodes = {}

    def export_tensors(self) -> dict[str, Tensor]:
        ngrams = [[first, *rest] for first, continuations in self._shared_pools[0].items() for rest in continuations]
        size = min(map(len, ngrams), default=2)
        return {"ngrams": torch.tensor([ngram[:size] for ngram in ngrams], dtype=torch.int32).view(-1, size)}

    def get_tensor_specs(self, vocabulary_size: int) -> dict[str, TensorSpec]:
        return {"ngrams": TensorSpec(torch.int32, ("ngram_count", "ngram_size"), 0, vocabulary_size)}

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        bytes_per_ngram = 100 + 40 * self.sizes.ngram
        return bytes_per_ngram * plan.model.vocab_size * self.sizes.guesses * plan.tenant_count

    def describe_settings(self) -> dict[str, Any]:
        return super().describe_settings() | self.sizes._asdict()
