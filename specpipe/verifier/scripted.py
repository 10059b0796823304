"""`verifier=scripted`: accepts a fixed number of draft tokens unconditionally, to time models with random weights."""

import torch

from specpipe_kernels.tensors import NO_TOKEN, Path

from ..core.draft import TargetOutput
from ..core.schema import BoundedCount
from .base import Verifier


class Scripted(Verifier):
    """Samples at every node as `match` does, and accepts the first path of `accepted` nodes, or else the longest."""

    name, lossy, needs_host = "scripted", True, False

    def __init__(self, accepted: BoundedCount = 2) -> None:
        self.accepted = accepted

    def verify(self, target_output: TargetOutput, path: Path) -> None:
        backend, tree, starts = self.batch.backend, target_output.draft.tree, target_output.layout.starts
        sampled_tokens, sizes = self.chain.sample_tokens(target_output, slice(None)), self.acceptable(target_output)
        # With token 0 everywhere, every node up to depth `accepted` matches its parent's sampled token.
        constant_tokens = torch.where(
            (tree.tokens == NO_TOKEN) | (tree.depths > self.accepted), NO_TOKEN, torch.zeros_like(tree.tokens)
        )
        backend.tree.find_accepted_path(
            tree._replace(tokens=constant_tokens), starts, sizes, torch.zeros_like(sampled_tokens), path
        )
        steps, last_step = torch.arange(path.nodes.shape[1], device=sampled_tokens.device), path.counts[:, None] - 1
        draft_tokens = tree.tokens.gather(1, path.nodes.roll(-1, 1).long())
        bonus_tokens = sampled_tokens[(starts[:, None] + path.nodes).clamp(max=len(sampled_tokens) - 1)]
        path.tokens.copy_(
            torch.where(steps < last_step, draft_tokens, torch.where(steps == last_step, bonus_tokens, NO_TOKEN))
        )
