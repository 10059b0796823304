"""Verifiers that run in Python on one request's tree. On a GPU they need extra host synchronizations."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from specpipe_kernels.tensors import NO_TOKEN, Path

from ..core.draft import TargetOutput
from ..logits.chain import LogitsChain
from .base import Verifier

Probs = NDArray[np.float64]


class Walk:
    """One request's draft. Node 0 is the root, and `tokens[node]` is a node's token."""

    def __init__(self, chain: LogitsChain, target_output: TargetOutput, slot: int) -> None:
        self._chain, self._target_output, self._slot = chain, target_output, slot
        self._first_row, host = target_output.draft.get_row_index(slot, 0), target_output.draft.on_host
        self.request, self.tokens, self.parents = chain.batch.requests[slot], host.tokens[slot], host.parents[slot]
        self._nodes = host.list_used_nodes(slot, range(1, target_output.draft.acceptable[slot]))
        self._target_probs: dict[int, Probs] = {}

    def children(self, node: int) -> list[int]:
        """Return the children of `node`, in the order in which they were sampled or ranked."""
        return [child for child in self._nodes if self.parents[child] == node]

    def target_probs(self, node: int) -> Probs:
        """Return the distribution after the logits chain: one-hot if greedy, and all zero if no token is allowed."""
        if node not in self._target_probs:
            rows = slice(self._first_row + node, self._first_row + node + 1)
            if self.request.is_sampled:
                probs = (
                    self._chain.process_logits(self._target_output, rows)[0]
                    .softmax(0)
                    .nan_to_num_(0)
                    .double()
                    .cpu()
                    .numpy()
                )
                probs /= probs.sum() or 1
            else:
                probs = self._create_one_hot(int(self._chain.sample_tokens(self._target_output, rows)))
            self._target_probs[node] = probs
        return self._target_probs[node]

    def draft_probs(self, child: int) -> Probs:
        """Return the proposal distribution of `child`, without its earlier siblings; one-hot for a top-k token."""
        parent, all_draft_probs = self.parents[child], self._target_output.draft.draft_probs
        if all_draft_probs is None or not all_draft_probs[self._slot, parent, self.tokens[child]]:
            return self._create_one_hot(self.tokens[child])
        probs = all_draft_probs[self._slot, parent].to("cpu", torch.float64, copy=True).numpy()
        probs[[self.tokens[sibling] for sibling in self.children(parent) if sibling < child]] = 0
        return np.asarray(probs / probs.sum())

    def _create_one_hot(self, token: int) -> Probs:
        probs = np.zeros(self._target_output.logits.shape[1])
        probs[token] = token != NO_TOKEN
        return probs

    def flip(self, probability: float) -> bool:
        """Return True with `probability`."""
        return bool(self._rng.random() < probability)

    def draw(self, weights: Probs) -> int:
        """Sample a token in proportion to `weights`; return NO_TOKEN if they are all zero."""
        tokens = np.flatnonzero(weights)
        if not len(tokens):
            return NO_TOKEN
        cumulative_weights = weights[tokens].cumsum()
        return int(
            tokens[cumulative_weights[:-1].searchsorted(self._rng.random() * cumulative_weights[-1], side="right")]
        )

    @cached_property
    def _rng(self) -> Any:
        """A counter-based generator: the key is the request's seed, and the counter is its position."""
        position = len(self._chain.batch.texts[self._slot])
        return np.random.Generator(np.random.Philox(key=self.request.seed, counter=position << 128))


class HostVerifier(Verifier):
    @abstractmethod
    def walk(self, walk: Walk) -> tuple[int, int]:
        """Return the last accepted node, and the token to emit after it."""

    def verify(self, target_output: TargetOutput, path: Path) -> None:
        nodes, tokens = ([[fill] * path.nodes.shape[1] for _ in target_output.draft.sizes] for fill in (0, NO_TOKEN))
        counts = [0] * len(nodes)
        for slot in (slot for slot, size in enumerate(target_output.draft.sizes) if size):
            walk = Walk(self.chain, target_output, slot)
            node, token = self.walk(walk)
            counts[slot] = 1 + len(target_output.draft.on_host.get_path(slot, node))
            for step in reversed(range(counts[slot])):
                nodes[slot][step], tokens[slot][step] = node, int(token)
                node, token = walk.parents[node], walk.tokens[node]
        for tensor, values in zip(path, (nodes, tokens, counts), strict=True):
            tensor.copy_(torch.tensor(values))
