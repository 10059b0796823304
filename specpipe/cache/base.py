"""The cache interface: a `CachePolicy` sizes a `CachePlan` without weights, and the plan allocates a `Cache`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from specpipe_kernels import Backend
from specpipe_kernels.tensors import KeyValues, Pages, Path

from ..core.model_spec import ModelSpec
from ..core.runtime import MemoryBudget
from ..core.schema import BoundedPositive
from .groups import GroupSpec, LayerGroup, group_layers
from .prefix_cache import Prefix, PrefixCache


@dataclass(frozen=True)
class TreeLimits:
    """The bounds of a draft tree that size a drafter's buffers."""

    max_depth: int = 0
    expanded_nodes: int = 1  # per slot, before pruning, including the root
    max_level_width: int = 1  # nodes per slot in one `Drafter.expand` call


@dataclass(frozen=True)
class CachePlan:
    """The dimensions of a batch and of its cache."""

    policy: "CachePolicy"
    model: ModelSpec
    dtype: torch.dtype
    groups: tuple[GroupSpec, ...]
    slot_count: int
    scratch_rows: int  # draft nodes per slot, including the root
    chunk: int  # the maximum number of positions that one pass adds to a slot
    capacity: int  # the maximum sequence length
    pages: tuple[int, ...] = ()  # for each group, the number of pages for committed state
    page_limit: int = 0  # the argument of `CachePolicy.apply_page_limit` that gave `capacity` and `pages`
    tree_limits: TreeLimits = TreeLimits()
    tenant_count: int = 1  # each tenant has its own drafter state
    has_variable_load: bool = False  # whether most slots may be idle for long periods, as in a server

    @property
    def size_bytes(self) -> int:
        """The size of the page pools, including scratch pages."""
        return sum(
            group.page_bytes * (page_count + self.slot_count * group.count_scratch_pages(self.scratch_rows))
            for group, page_count in zip(self.groups, self.pages, strict=True)
        )

    def plan_drafter_cache(self, model: ModelSpec, scratch_rows: int) -> "CachePlan":
        """Plan a drafter's cache with the same policy and `page_limit`, so that it holds as many tokens."""
        groups, capacity = group_layers(model, self.dtype), min(model.max_positions, self.capacity)
        requested_plan = replace(self, model=model, groups=groups, scratch_rows=scratch_rows, capacity=capacity)
        return self.policy.apply_page_limit(requested_plan, self.page_limit)

    def allocate_cache(self, backend: Backend) -> "Cache":
        """On a CPU, a page becomes resident only when it is first written."""
        return self.policy.cache_type(self, backend)


class CachePolicy(ABC):
    """`max_length` defaults to the model's context length, or to what fits. `reuse` enables prefix caching."""

    name: str
    cache_type: "type[Cache]"

    def __init__(self, max_length: BoundedPositive | None = None, reuse: bool = True) -> None:
        self.max_length, self.reuse = max_length, reuse

    def plan_cache(self, model: ModelSpec, budget: MemoryBudget, slot_count: int, scratch_rows: int) -> CachePlan:
        """Return the largest cache that the batch can use. The memory planner shrinks it to fit `budget.free_bytes`."""
        groups, capacity = (
            group_layers(model, budget.dtype),
            min(model.max_positions, self.max_length or model.max_positions),
        )
        requested_plan = CachePlan(
            self, model, budget.dtype, groups, slot_count, scratch_rows, budget.prefill_chunk_size, capacity
        )
        return self.apply_page_limit(requested_plan, self.list_page_limits(requested_plan)[-1])

    @abstractmethod
    def list_page_limits(self, plan: CachePlan) -> range:
        """Return the page limits that the config allows, up to the largest that the batch can use."""

    @abstractmethod
    def apply_page_limit(self, plan: CachePlan, page_limit: int) -> CachePlan:
        """Set `pages` and lower `capacity` as needed. Neither decreases as `page_limit` increases."""

    def describe_settings(self) -> dict[str, Any]:
        return {"name": self.name, "reuse": self.reuse}


class Cache(ABC):
    """The committed state of a batch, by layer group.

    For each sequence the caller runs `start_sequence`, `reserve_pages` before every pass, `save_prefix` any number
    of times, and `release_sequence`.
    """

    def __init__(self, plan: CachePlan, backend: Backend) -> None:
        self.plan, self.slot_count = plan, plan.slot_count
        self.capacity, self.scratch_rows = plan.capacity, plan.scratch_rows
        self.groups = [
            LayerGroup(group, plan.model, backend, page_count, plan.slot_count, plan.capacity, plan.scratch_rows)
            for group, page_count in zip(plan.groups, plan.pages, strict=True)
        ]
        self.reset_cache()

    def reset_cache(self) -> None:
        """Drop every sequence and every prefix cache entry."""
        self.prefix_cache = PrefixCache(self.plan.groups)

    def get_usage(self, running_count: int) -> float:
        """Return the fraction of the cache that `running_count` running sequences hold."""
        return running_count / self.slot_count

    def get_layer_state(self, index: int) -> tuple[KeyValues | Tensor, Pages]:
        group = next(group for group in self.groups if index in group.spec.layers)
        return group.get_layer_state(index), group.pages

    def commit_path(self, lengths: Tensor, path: Path, first_step: int) -> None:
        """Copy the scratch rows of `path`, from `first_step` on, to committed state. Other rows are discarded."""
        for group in self.groups:
            group.commit_path(lengths, path, first_step)

    @abstractmethod
    def choose_slot(self, free_slots: Sequence[int], prefix: Prefix) -> int | None:
        """Return the slot for a sequence that starts with `prefix`, or None if too few pages are available."""

    @abstractmethod
    def start_sequence(self, slot: int, prefix: Prefix) -> int:
        """Give `slot` an independent copy of the longest cached part of `prefix`, and return its length.

        At length 0 the slot is reset: no kernel reads its previous contents.
        """

    def reserve_pages(self, slot: int, start: int, stop: int) -> bool:
        """Reserve pages for a pass over positions `start` to `stop`; return False if too few are available."""
        return True

    @abstractmethod
    def save_prefix(self, slot: int, prefix: Prefix) -> None:
        """Add the state of `slot`, which covers exactly `prefix`, to the prefix cache."""

    @abstractmethod
    def release_sequence(self, slot: int, prefix: Prefix) -> None:
        """As `save_prefix`, and end the sequence in `slot`."""
