"""The data that the stages of a round exchange: the draft, its row layout, and the target's output for it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from specpipe_kernels.tensors import NO_TOKEN, Layout, Rows, Tree

Tokens = tuple[int, ...]


@lru_cache(maxsize=1024)
def create_layout(sizes: tuple[int, ...], device: torch.device) -> Layout:
    slots = [slot for slot, size in enumerate(sizes) for _ in range(size)]
    nodes = [node for size in sizes for node in range(size)]
    parts = sizes, list(accumulate(sizes, initial=0))[:-1], slots, nodes
    return Layout(*(torch.tensor(part, dtype=torch.int32, device=device) for part in parts))


class HostTree:
    """The first nodes of a tree as lists, for stages that need the host. Creating one synchronizes with the device."""

    def __init__(self, tree: Tree, size: int) -> None:
        self.tokens: list[list[int]] = tree.tokens[:, :size].tolist()
        self.parents: list[list[int]] = tree.parents[:, :size].tolist()

    def get_path(self, slot: int, node: int) -> Tokens:
        """The tokens from below the root down to the node."""
        tokens, parents, path = self.tokens[slot], self.parents[slot], []
        while node > 0:
            path.append(tokens[node])
            node = parents[node]
        return tuple(reversed(path))

    def list_used_nodes(self, slot: int, nodes: range) -> list[int]:
        return [node for node in nodes if self.tokens[slot][node] != NO_TOKEN]


@dataclass(frozen=True)
class Draft:
    """A draft tree for each slot. Autoregressive decoding is a draft of roots alone."""

    tree: Tree
    sizes: tuple[int, ...]  # the leading nodes of each slot that the target scores; 0 for an idle slot
    acceptable: tuple[int, ...]  # the leading nodes that may be accepted; the rest only inform the drafter
    # [slots, nodes above the last level, vocabulary]: the distribution that a node's children were sampled from,
    # in sibling order and without replacement. It is None, or all zero for a node, where they were ranked.
    draft_probs: Tensor | None = None
    host_copy: Tree | None = None  # of the tree, if there is one

    def get_row_index(self, slot: int, node: int) -> int:
        """The node's row in the target's forward pass."""
        return sum(self.sizes[:slot]) + node

    @cached_property
    def on_host(self) -> HostTree:
        return HostTree(self.host_copy or self.tree, max(self.sizes))


@dataclass(frozen=True)
class TargetOutput:
    """The target's pass over a draft."""

    draft: Draft
    layout: Layout
    rows: Rows
    logits: Tensor  # [rows, vocabulary], raw; no stage may change them
    hidden: Tensor  # [the drafter's hidden_layers, rows, hidden_size]

    def remove_padding(self) -> "TargetOutput":
        """Without the rows that pad a captured round to its bucket."""
        count, (sizes, starts, slots, nodes) = sum(self.draft.sizes), self.layout
        layout = Layout(sizes, starts, slots[:count], nodes[:count])
        rows = Rows(*(part[:count] for part in self.rows))
        return TargetOutput(self.draft, layout, rows, self.logits[:count], self.hidden[:, :count])
