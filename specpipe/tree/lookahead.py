"""`tree=lookahead`: the root, the branches to verify, and then the window, which cannot be accepted."""

from pathlib import Path
from typing import Any

import torch

from specpipe_kernels.tensors import NO_TOKEN, Tree

from ..core.draft import Draft, Tokens
from ..core.errors import UserError, prefix_errors
from ..drafter import Drafter, Lookahead
from ..drafter.lookahead import LookaheadSizes
from ..logits.chain import LogitsChain
from ..model.batch import Batch
from .base import MAX_DEPTH, MAX_NODES, DepthLimit, NodeLimit, TreeSpec
from .cost import get_machine_curve, read_curve
from .cost_model import CostModel
from .lookahead_planner import LookaheadPlanner

MEMORY_BOUND_FACTOR = 1.35  # a pass within this factor of one row's time counts as memory-bound


class LookaheadTree(TreeSpec):
    """Sizes that are `auto` in the drafter become the largest preset whose pass is memory-bound on this machine.

    They are then upper bounds: each round scores only the rows that are expected to save time.
    """

    name, chain_override = "lookahead", "drafter.guesses=1"
    drafter: Lookahead

    def __init__(
        self, max_nodes: NodeLimit | None = None, max_depth: DepthLimit | None = None, cost_curve: str | None = None
    ) -> None:
        self.max_nodes = MAX_NODES if max_nodes is None else max_nodes
        self.max_depth = MAX_DEPTH if max_depth is None else max_depth
        with prefix_errors("tree.cost_curve"):
            self.curve = None if cost_curve is None else read_curve(Path(cost_curve))

    def fit_to_drafter(self, drafter: Drafter) -> None:
        if not drafter.max_ranks:
            return super().fit_to_drafter(drafter)
        if not isinstance(drafter, Lookahead):
            raise UserError(f"tree=lookahead requires drafter=lookahead; for drafter={drafter.name} use tree=auto")
        self.drafter, options = drafter, []
        for window, ngram, guesses in drafter.size_options:  # to meet the limits, shrink the window first
            sizes = LookaheadSizes(window, min(ngram, self.max_depth + 1), guesses)
            while sizes.node_count > self.max_nodes:
                name = "window" if sizes.window > max(sizes.guesses, 1) else "guesses" if sizes.guesses > 1 else "ngram"
                sizes = sizes._replace(**{name: getattr(sizes, name) - 1})
            options.append(sizes)
        drafter.size_options, drafter.sizes = options, max(options, key=lambda sizes: sizes.node_count)
        self.max_nodes, self.max_depth = drafter.sizes.node_count, max(sizes.ngram for sizes in options) - 1
        self.is_branching = any(sizes.guesses > 1 for sizes in options)

    def attach_batch(self, batch: Batch, chain: LogitsChain) -> None:
        self._cost_model: CostModel | None = None
        if self.max_nodes and len(self.drafter.size_options) > 1:
            self.curve = self.curve or get_machine_curve(batch.model)
            options, max_rows = (
                self.drafter.size_options,
                self.curve.count_memory_bound_rows(MEMORY_BOUND_FACTOR) / batch.slot_count,
            )
            self.drafter.sizes = ([sizes for sizes in options if sizes.node_count < max_rows] or options[:1])[-1]
            self._cost_model = CostModel(self.curve, batch, self.max_nodes)
        self.reset_state()
        super().attach_batch(batch, chain)
        self._tree = Tree.empty(batch.slot_count, 1 + self.max_nodes, batch.device)

    def reset_state(self) -> None:
        self._planner = LookaheadPlanner(self._cost_model) if self._cost_model else None

    def build_draft(self) -> Draft:
        batch = self.batch
        batch.backend.tree.init_roots(batch.sequences, self._tree)
        sizes, acceptable = [0] * batch.slot_count, [0] * batch.slot_count
        paths = {slot: self._list_paths(slot) if self.max_nodes else {} for slot in batch.requests}
        selected, runs_windows = {(slot, path) for slot in paths for path in paths[slot]}, bool(self.max_nodes)
        if self.max_nodes:
            self.drafter.last_row_nodes.clear()
        if self._planner:
            width, ngram_size, _ = self.drafter.sizes
            selected, runs_windows = self._planner.select_rows(paths, len(paths) * max(width * (ngram_size - 1) - 1, 0))
        for slot in batch.requests:
            nodes, node_indices = [(NO_TOKEN, -1)], dict[Tokens, int]({(): 0})  # tokens and parents
            for path in paths[slot]:
                if (slot, path) in selected:
                    node_indices[path] = len(nodes)
                    nodes.append((path[-1], node_indices[path[:-1]]))
            acceptable[slot] = len(nodes)
            if runs_windows:
                self._add_window(slot, nodes)
            sizes[slot] = len(nodes)
            self._write_nodes(slot, nodes)
        return Draft(self._tree, tuple(sizes), tuple(acceptable))

    def _list_paths(self, slot: int) -> dict[Tokens, int]:
        """Return the prefixes of the slot's guesses, each with the rank of its first guess, or -1 if it is forced."""
        drafter, forced = self.drafter, self.chain.grammar.get_forced_tokens(slot, ())
        if self._planner:
            drafter.add_output_ngrams(slot)
        branches = [tuple(forced)] if forced else drafter.get_continuations(slot)
        max_depth, ranks = min(drafter.sizes.ngram - 1, self.batch.get_max_draft_depth(slot)), dict[Tokens, int]()
        for rank, branch in enumerate(branches[: drafter.sizes.guesses]):
            for depth in range(1, min(len(branch), max_depth) + 1):
                ranks.setdefault(branch[:depth], -1 if forced else rank)
        return ranks

    def _add_window(self, slot: int, nodes: list[tuple[int, int]]) -> None:
        """Row 0 is a chain from the root, and each column is a chain from its cell in row 0."""
        text, window = self.batch.texts[slot], self.drafter.windows[slot]
        if not self.batch.requests[slot].uses_speculation:
            return
        if not window or len(text) + len(window) + len(window[0]) - 2 > self.batch.capacity:
            return
        window[0][0], row_nodes = text[-1], [0]
        for token in window[0][1:]:
            nodes.append((token, row_nodes[-1]))
            row_nodes.append(len(nodes) - 1)
        for row in window[1:]:
            nodes += zip(row, row_nodes, strict=True)
            row_nodes = list(range(len(nodes) - len(row), len(nodes)))
        self.drafter.last_row_nodes[slot] = row_nodes

    def _write_nodes(self, slot: int, nodes: list[tuple[int, int]]) -> None:
        tree, word_count, masks, rows = self._tree, self._tree.mask.shape[2], [1], []
        for node, (token, parent) in enumerate(nodes[1:], 1):
            masks.append(masks[parent] | 1 << node)
            mask_words = (masks[-1] >> 32 * word & 0xFFFFFFFF for word in range(word_count))
            rows.append([token, parent, masks[-1].bit_count() - 1, *mask_words])
        if rows:
            table, index = torch.tensor(rows).int().to(self.batch.device), (slot, slice(1, len(nodes)))
            tree.tokens[index], tree.parents[index], tree.depths[index] = table.T[:3]
            tree.mask[index] = table[:, 3:]

    def describe_settings(self) -> dict[str, Any]:
        return super().describe_settings() | {"cost_curve": self.curve and self.curve.model_dump()}
