"""Layer groups: layers that cache the same positions share a page pool and a page table."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specpipe_kernels import Backend
from specpipe_kernels.tensors import PAGE, KeyValues, Pages, Path

from ..core.model_spec import KVCacheSpec, ModelSpec, RecurrentStateSpec, StateSpec


def count_pages(position_count: int) -> int:
    return -(-position_count // PAGE)


@dataclass(frozen=True)
class GroupSpec:
    """A page table column maps PAGE positions. A recurrent group has one column, for its whole state."""

    layers: tuple[int, ...]
    window: int  # 0 for full attention
    recurrence: RecurrentStateSpec | None
    page_bytes: int

    def get_columns(self, start: int, stop: int) -> range:
        """Return the columns that a pass over positions `start` to `stop` reads or writes.

        With `start == stop`, these are the columns needed to resume at `start`.
        """
        if self.recurrence:
            return range(1)
        return range(max(start + 1 - self.window, 0) // PAGE if self.window else 0, count_pages(stop))

    def count_max_columns(self, capacity: int, chunk: int) -> int:
        """Return the maximum number of columns that one pass of up to `chunk` positions needs."""
        column_count = len(self.get_columns(0, capacity))
        return min(count_pages(self.window + chunk) + 1, column_count) if self.window else column_count

    def count_scratch_pages(self, row_count: int) -> int:
        return row_count if self.recurrence else count_pages(row_count)


def group_layers(spec: ModelSpec, dtype: torch.dtype) -> tuple[GroupSpec, ...]:
    layers_by_key: dict[StateSpec, list[int]] = {}
    for index, mixer in enumerate(spec.mixers):
        layers_by_key.setdefault(mixer.state_spec, []).append(index)
    attention_bytes = 2 * spec.kv_head_count * spec.head_size * PAGE * dtype.itemsize
    return tuple(
        GroupSpec(tuple(layers), key.window, None, len(layers) * attention_bytes)
        if isinstance(key, KVCacheSpec)
        else GroupSpec(tuple(layers), 0, key, len(layers) * key.kernel_size * key.width * max(dtype.itemsize, 4))
        for key, layers in layers_by_key.items()
    )


class LayerGroup:
    """The pool starts with `page_count` pages for committed state; each slot's scratch pages follow."""

    def __init__(
        self,
        spec: GroupSpec,
        model: ModelSpec,
        backend: Backend,
        page_count: int,
        slot_count: int,
        capacity: int,
        scratch_rows: int,
    ) -> None:
        self.spec, self._ops, scratch_pages = spec, backend.model, spec.count_scratch_pages(scratch_rows)
        table = torch.zeros(slot_count, len(spec.get_columns(0, capacity)), dtype=torch.int32, device=backend.device)
        slots = torch.arange(slot_count, dtype=torch.int32, device=backend.device)
        self.pages = Pages(table, page_count + scratch_pages * slots)
        shape = len(spec.layers), page_count + slot_count * scratch_pages
        self.pool: KeyValues | Tensor = (
            self._ops.allocate_states(*shape, spec.recurrence.kernel_size, spec.recurrence.width)
            if spec.recurrence
            else self._ops.allocate_pages(*shape, model.kv_head_count, model.head_size)
        )

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The pool's tensors, each [layers, pages, ...]."""
        return self.pool if isinstance(self.pool, KeyValues) else (self.pool,)

    def get_layer_state(self, index: int) -> KeyValues | Tensor:
        index_in_group = self.spec.layers.index(index)
        return self.pool.get_layer(index_in_group) if isinstance(self.pool, KeyValues) else self.pool[index_in_group]

    def copy_page(self, source: int, destination: int) -> None:
        for part in self.parts if source != destination else ():
            part[:, destination] = part[:, source]

    def commit_path(self, lengths: Tensor, path: Path, first_step: int) -> None:
        if isinstance(self.pool, KeyValues):
            self._ops.commit_path(self.pool, self.pages, lengths, path, first_step)
        else:
            self._ops.commit_states(self.pool, self.pages, path, first_step)
