"""The drafter base class: its lifecycle hooks and declarations. protocols.py has the optional capabilities."""

from typing import Any, Literal

from torch import Tensor

from specpipe_kernels.tensors import Path, Ranked, Tree

from ..cache import CachePlan
from ..core.draft import TargetOutput
from ..core.errors import UserError
from ..core.modes import Mode
from ..core.runtime import MemoryBudget
from ..core.tokenized_request import TokenizedRequest
from ..logits.chain import LogitsChain
from ..model.batch import Batch
from ..model.decoder import DecoderOutput
from ..model.info import ModelInfo

Scope = Literal["run", "request"]


class Drafter:
    """Proposes candidate next tokens for the nodes of a draft tree. Every hook has a default.

    `memory` is the lifetime of its learned state: the whole run, or one request.
    """

    name = "custom"
    mode = Mode.DRAFT_TOKENS_EXTERNAL
    memory: Scope = "run"
    max_ranks = 32  # candidates per node
    max_depth: int | None = None
    hidden_layers: tuple[int, ...] = ()  # the target layers whose hidden states `prompt` and `commit` receive
    prompt_logit_rows = 0  # the number of final prompt positions whose logits `prompt` receives
    needs_host = False  # whether `expand` synchronizes with the device
    uses_device = True  # if False, the tree is built on the host, and `commit` receives host tensors
    can_run_ahead = False  # whether `prepare` can run before the host has read the previous round's tokens
    can_sample = False  # whether `sample` is implemented
    takes_supplied_drafts = False
    isolates_tenants = False  # whether its state with `memory=run` is separate for each `request.tenant`
    tuning_grid: dict[str, list[Any]] = {}  # values of its config keys for task=tune to try
    relative_cost = 0.0  # time of one level, relative to a target pass with the same row count

    def __init__(self, memory: Scope = "run") -> None:
        self.memory = memory

    def validate_target(self, target: ModelInfo) -> None:
        """Raise UserError for an incompatible `target`, before its weights load. May be called more than once."""

    def validate_request(self, request: TokenizedRequest) -> None:
        """Raise UserError for an unsupported `request`, before it is queued."""
        if request.draft_tokens is not None and not self.takes_supplied_drafts:
            raise UserError(
                f"drafter={self.name} cannot use a supplied draft; use mode=external, or merge in drafter=supplied"
            )

    def validate_tenant_isolation(self) -> None:
        """Raise UserError if one tenant's text could affect another tenant's drafts, which timing would reveal."""
        if self.memory == "run" and not self.isolates_tenants:
            raise UserError(
                f"drafter={self.name} may share its state between API keys; use one key, or declare "
                'memory = "request" or isolates_tenants = True in its class'
            )

    def configure_for_batch(self, plan: CachePlan, budget: MemoryBudget) -> None:
        """Adapt to the batch size and the device, before any allocation. May be called more than once."""

    def attach(self, batch: Batch, node_count: int) -> None:
        """Allocate state after the target has loaded. A tree passed to `expand` has at most `node_count` nodes."""
        self.batch = batch
        self.forget()

    def forget(self) -> None:
        """Reset the learned state to its initial value."""

    def start(self, slot: int) -> None:
        """Begin a request. `batch.texts[slot]` holds its prompt and, after a preemption, its output so far."""

    def get_cached_length(self, slot: int) -> int:
        """Return the number of leading positions that `prompt` does not need, which prefix caching may skip."""
        return 0 if self.hidden_layers else max(len(self.batch.texts[slot]) - self.prompt_logit_rows, 0)

    def prompt(self, slot: int, positions: range, output: DecoderOutput) -> None:
        """Receive the target's `output` for one prefill chunk. Its logits are those of the last `positions`."""

    def expand(self, tree: Tree, level: slice, ranks: int) -> Ranked:
        """Return the candidates and acceptance probabilities of the nodes in `level`: [slots, nodes, ranks].

        Levels are expanded in order from the root, and a round may expand none.
        """
        return Ranked.empty(self.batch.slot_count, level.stop - level.start, ranks, device=self.batch.device)

    def sample(self, tree: Tree, level: slice, ranks: int, chain: LogitsChain) -> tuple[Ranked, Tensor | None]:
        """As `expand`, but sample without replacement, and also return the level's slice of `Draft.draft_probs`."""
        return self.expand(tree, level, ranks), None

    def commit(self, scored: TargetOutput, path: Path) -> None:
        """Receive the accepted `path` of every round, with or without a draft, before it is appended to the text."""

    def release(self, slot: int) -> None:
        """End a finished or preempted request. `batch.texts[slot]` is still valid."""

    def estimate_memory_bytes(self, plan: CachePlan, budget: MemoryBudget) -> int:
        """Return the peak size of its weights, buffers, tables and cache. It is called before weights load."""
        return 0

    def describe_settings(self) -> dict[str, Any]:
        """Return the `drafter` entry of metrics.json and task=describe."""
        return {"name": self.name}
