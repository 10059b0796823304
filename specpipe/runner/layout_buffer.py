"""The row layout of a captured round, as data: any slots and tree sizes with one padded row count share a graph."""

import numpy as np
import torch
from torch import Tensor

from specpipe_kernels.tensors import Layout

from ..core.batch import BatchState, round_up_to_bucket

MAX_POWER_OF_2_BUCKET = 64  # above it a pass is compute-bound, so there are four buckets in each doubling


class LayoutBuffer:
    """A padding row repeats the last slot's root into scratch row 0, which no node of a round reads."""

    def __init__(self, batch: BatchState, max_rows: int) -> None:
        self._slot_count, self._max_rows = batch.slot_count, max_rows
        # Rows: sizes, starts, slots, nodes, and the mask bit of a padding row. Each starts at a multiple of 16 bytes.
        self._data = batch.allocate_integers(5, max_rows + -max_rows % 4)
        self._sizes: tuple[int, ...] = ()

    def count_padded_rows(self, sizes: tuple[int, ...]) -> int:
        row_count = sum(sizes)
        bucket = round_up_to_bucket(row_count)
        step = bucket if bucket <= MAX_POWER_OF_2_BUCKET else bucket // 8
        return min(row_count + -row_count % step, self._max_rows)

    def upload_sizes(self, sizes: tuple[int, ...]) -> None:
        if sizes == self._sizes:
            return
        self._sizes, row_count, data = sizes, sum(sizes), np.zeros(self._data.shape, np.int32)
        starts, slots = np.cumsum((0, *sizes[:-1])), np.repeat(np.arange(len(sizes)), sizes)
        data[:2, : len(sizes)] = sizes, starts
        data[2:4, :row_count] = slots, np.arange(row_count) - starts[slots]
        data[2, row_count:], data[4, row_count:] = slots[-1], 1
        self._data.copy_(torch.from_numpy(data), non_blocking=True)

    def get_layout(self, row_count: int) -> tuple[Layout, Tensor]:
        """Views of the first `row_count` rows: the layout, and 1 for each padding row."""
        sizes, starts = self._data[:2, : self._slot_count]
        slots, nodes, is_padding = self._data[2:, :row_count]
        return Layout(sizes, starts, slots, nodes), is_padding
