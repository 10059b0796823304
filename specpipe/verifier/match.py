"""`verifier=match`: samples the target's token, and descends if a child has that token."""

import torch

from specpipe_kernels.tensors import NO_TOKEN, Path

from ..core.draft import TargetOutput
from .base import Verifier

NOT_SAMPLED = NO_TOKEN - 1


class Match(Verifier):
    """Emits the same tokens as autoregressive decoding, greedy or sampled, for any draft."""

    name, needs_host = "match", False

    def verify(self, target_output: TargetOutput, path: Path) -> None:
        backend, layout, tree = self.batch.backend, target_output.layout, target_output.draft.tree
        acceptable = self.acceptable(target_output)
        needs_every_row = self.chain.is_argmax or max(target_output.draft.sizes) == 1
        if needs_every_row or not (backend.is_host_memory or self.chain.has_callables):
            backend.tree.find_accepted_path(
                tree, layout.starts, acceptable, self.chain.sample_tokens(target_output, slice(None)), path
            )
            return
        # Sampling a row is slow on a CPU or with a custom callable, so sample only the rows that the path reaches.
        sampled_tokens, starts = torch.full_like(layout.nodes, NOT_SAMPLED), layout.starts.tolist()
        pending_rows = [start for start, size in zip(starts, target_output.draft.sizes, strict=True) if size]
        while pending_rows:
            for row in pending_rows:
                sampled_tokens[row : row + 1] = self.chain.sample_tokens(target_output, slice(row, row + 1))
            backend.tree.find_accepted_path(tree, layout.starts, acceptable, sampled_tokens, path)
            steps = zip(starts, path.nodes.tolist(), path.tokens.tolist(), strict=True)
            pending_rows = [
                start + nodes[tokens.index(NOT_SAMPLED)] for start, nodes, tokens in steps if NOT_SAMPLED in tokens
            ]
