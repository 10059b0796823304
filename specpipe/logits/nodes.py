"""The draft nodes that rows of logits belong to, and the tokens that precede each."""

from functools import cached_property

import torch

from specpipe_kernels.tensors import History

from ..core.draft import TargetOutput, create_layout
from ..model.batch import Batch


class NodeContext:
    def __init__(self, batch: Batch, target_output: TargetOutput, rows: slice) -> None:
        self._batch, self._target_output, self._rows = batch, target_output, rows
        self.slots, self.positions = target_output.rows.slots[rows], target_output.rows.positions[rows]

    @cached_property
    def history(self) -> History:
        """On the device: committed tokens, then the node's ancestors and itself."""
        batch, nodes = self._batch, self._target_output.layout.nodes[self._rows]
        tree = self._target_output.draft.tree
        return batch.backend.tree.build_history(batch.sequences, tree, self.slots, nodes, batch.history_width)

    @cached_property
    def paths(self) -> list[tuple[int, tuple[int, ...]]]:
        """On the host: each row's slot, and the draft tokens on the path to its node, without the root."""
        draft = self._target_output.draft
        # Reading the device's layout would block until the target's forward pass ends.
        layout = create_layout(draft.sizes, torch.device("cpu"))
        nodes = zip(layout.slots[self._rows].tolist(), layout.nodes[self._rows].tolist(), strict=True)
        return [(slot, draft.on_host.get_path(slot, node)) for slot, node in nodes]
