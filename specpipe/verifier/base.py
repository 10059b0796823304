"""The base class of verifiers."""

from abc import ABC, abstractmethod

from torch import Tensor

from specpipe_kernels.tensors import Path

from ..core.draft import TargetOutput, create_layout
from ..logits.chain import LogitsChain
from ..model.batch import Batch


class Verifier(ABC):
    name = "custom"
    lossy = False  # whether the output can deviate from the target's distribution
    needs_host = True  # if False, `verify` only launches kernels that depend on the draft's sizes and the chain
    takes_trees = True
    uses_draft_probs = False  # whether sampled children, rather than top-k ones, raise its acceptance rate

    def attach(self, batch: Batch, chain: LogitsChain) -> None:
        self.batch, self.chain = batch, chain

    def acceptable(self, target_output: TargetOutput) -> Tensor:
        """`Draft.acceptable`, on the device."""
        if target_output.draft.acceptable == target_output.draft.sizes:  # always so in a replayed round
            return target_output.layout.sizes
        return create_layout(target_output.draft.acceptable, self.batch.device).sizes

    @abstractmethod
    def verify(self, target_output: TargetOutput, path: Path) -> None:
        """Fill `path` for every slot."""
