"""The memory planner: counts every allocation before weights load, and gives the remainder to the KV cache."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from specpipe_kernels.tensors import count_mask_words

from ..cache import CachePlan, TreeLimits
from ..core.errors import UserError
from ..core.model_spec import ModelSpec
from ..core.runtime import MemoryBudget, format_gigabytes
from ..model.memory import INDEX_BYTES, count_decoder_bytes, get_activation_bytes
from ..runner.model_runner import count_max_logit_rows, count_max_rows
from ..runner.stages import Stages

log = logging.getLogger(__name__)

MAX_AUTO_SLOTS = {"cpu": 16, "cuda": 64}  # beyond these, the time of a pass is linear in its rows
MAX_AUTO_BUFFER_FRACTION = 0.25  # of the memory that the weights leave, for `runtime.max_batch=auto`
# The fraction of that memory which automatic sizes leave unused. On a GPU it covers CUDA graphs, loaded kernels and
# fragmentation. A CPU's memory is shared with other processes, and its pages are committed long after planning.
RESERVE_FRACTIONS = {"cpu": 0.25, "cuda": 0.1}


class MemoryUsage(NamedTuple):
    """Bytes at full load, excluding the target's weights."""

    cache: int
    drafter: int  # its weights, buffers, tables and cache
    buffers: int  # the decoder's activations, and the batch's token ids and trees
    logits_processing: int
    kernel_workspace: int

    @property
    def total_bytes(self) -> int:
        return sum(self)


def adapt_plan(plan: CachePlan, stages: Stages) -> CachePlan:
    """Return `plan` with the scratch rows and tree limits of `stages`."""
    tree = stages.tree
    tree_limits = TreeLimits(tree.max_depth, tree.expanded_node_count, tree.max_level_width)
    return replace(plan, scratch_rows=1 + tree.max_nodes, tree_limits=tree_limits)


@dataclass(frozen=True)
class MemoryPlanner:
    """`pipelines` has the stages of every pipeline that exists at the same time. They share weights and page counts."""

    spec: ModelSpec
    budget: MemoryBudget  # the memory that the target's weights leave
    backend_name: str
    pipelines: Sequence[Stages]
    tenant_count: int | None = None  # of a server

    @property
    def reserve_bytes(self) -> int:
        return int(RESERVE_FRACTIONS[self.budget.device.type] * self.budget.free_bytes)

    def choose_slot_count(self, request_count: int) -> int:
        """Return the largest useful batch size that does not lower the maximum sequence length."""
        capacity = self._fit_cache(1).capacity
        for slot_count in range(min(request_count, MAX_AUTO_SLOTS[self.budget.device.type]), 1, -1):
            plan = self._fit_cache(slot_count)
            usage = self.estimate_usage(plan)
            buffer_bytes = usage.buffers + usage.logits_processing
            has_small_buffers = buffer_bytes <= MAX_AUTO_BUFFER_FRACTION * self.budget.free_bytes
            if plan.capacity == capacity and has_small_buffers and self._fits_beside_reserve(plan):
                return slot_count
        return 1

    def plan_cache(self, slot_count: int) -> CachePlan:
        """Configure the drafters and size the cache. Sizes that the config sets may use the reserve."""
        min_plan = self._plan_max_cache(slot_count)
        min_plan = min_plan.policy.apply_page_limit(min_plan, min_plan.policy.list_page_limits(min_plan)[0])
        min_usage = self.estimate_usage(min_plan)
        drafter_bytes = (self.budget.free_bytes - min_usage.total_bytes + min_usage.drafter) // len(self.pipelines)
        for stages in self.pipelines:
            if min_plan.tenant_count > 1:
                stages.drafter.validate_tenant_isolation()
            stages.drafter.configure_for_batch(
                adapt_plan(min_plan, stages), self.budget._replace(free_bytes=drafter_bytes)
            )
        plan = self._fit_cache(slot_count)
        if self.estimate_usage(plan).total_bytes > self.budget.free_bytes:
            raise UserError(
                f"{self.format_usage(plan)}, but the weights leave {format_gigabytes(self.budget.free_bytes)} free; "
                "lower cache.max_length, cache.max_tokens, runtime.max_batch or tree.max_nodes"
            )
        _warn_about_limits(plan)
        return plan

    def _plan_max_cache(self, slot_count: int) -> CachePlan:
        stages = self.pipelines[0]
        plan = stages.cache.plan_cache(self.spec, self.budget, slot_count, 1)
        if self.tenant_count:
            plan = replace(plan, tenant_count=self.tenant_count, has_variable_load=True)
        return adapt_plan(plan, stages)

    def _fits_beside_reserve(self, plan: CachePlan) -> bool:
        return self.estimate_usage(plan).total_bytes <= self.budget.free_bytes - self.reserve_bytes

    def _fit_cache(self, slot_count: int) -> CachePlan:
        """Return the largest usable cache that fits beside the reserve, or else the smallest that the config allows."""
        plan = self._plan_max_cache(slot_count)
        if self._fits_beside_reserve(plan):
            return plan
        policy, page_limits = plan.policy, plan.policy.list_page_limits(plan)
        fitting_count = bisect_right(
            page_limits, False, key=lambda limit: not self._fits_beside_reserve(policy.apply_page_limit(plan, limit))
        )
        return policy.apply_page_limit(plan, page_limits[max(fitting_count - 1, 0)])

    def estimate_usage(self, plan: CachePlan) -> MemoryUsage:
        """Return the sum over all pipelines."""
        usages = (self._estimate_pipeline_usage(adapt_plan(plan, stages), stages) for stages in self.pipelines)
        return MemoryUsage(*map(sum, zip(*usages, strict=True)))

    def _estimate_pipeline_usage(self, plan: CachePlan, stages: Stages) -> MemoryUsage:
        drafter = stages.drafter
        is_drafter_on_device = drafter.uses_device or self.budget.device.type == "cpu"
        max_rows, max_logit_rows = count_max_rows(plan), count_max_logit_rows(plan, drafter)
        decoder_bytes = count_decoder_bytes(plan, max_rows, drafter.hidden_layers, max_logit_rows)
        return MemoryUsage(
            cache=plan.size_bytes,
            drafter=drafter.estimate_memory_bytes(plan, self.budget) if is_drafter_on_device else 0,
            buffers=decoder_bytes + _count_batch_bytes(plan),
            logits_processing=self._count_logits_processing_bytes(plan, stages),
            kernel_workspace=self._count_kernel_workspace_bytes(plan),
        )

    def _count_logits_processing_bytes(self, plan: CachePlan, stages: Stages) -> int:
        """Any request can enable a processor, so the count does not depend on `stages.logits`."""
        tree_rows = plan.slot_count * plan.scratch_rows
        # A CPU processes one node per slot at a time. A GPU copies every row, and penalties and filters need scratch.
        processed_rows = plan.slot_count if self.budget.device.type == "cpu" else 2 * tree_rows
        draft_prob_rows = tree_rows if stages.tree.samples_children else 0
        return (processed_rows + draft_prob_rows) * self.spec.vocab_size * get_activation_bytes(plan)

    def _count_kernel_workspace_bytes(self, plan: CachePlan) -> int:
        spec, row_count = self.spec, count_max_rows(plan)
        if self.backend_name == "triton":
            from specpipe_kernels.triton_ops.workspace import count_attention_bytes, count_split_k_bytes

            return count_attention_bytes(row_count, spec.head_count, spec.head_size) + count_split_k_bytes(row_count)
        # Numba stages a matmul's input in a buffer of twice its size; torch's temporaries are about as large.
        return 2 * row_count * max(spec.mlp_size, spec.hidden_size) * get_activation_bytes(plan)

    def format_usage(self, plan: CachePlan) -> str:
        usage, pipeline_count = self.estimate_usage(plan), len(self.pipelines)
        cache, drafter, other = usage.cache, usage.drafter, usage.total_bytes - usage.cache - usage.drafter
        return (
            f"a batch of {plan.slot_count} with up to {plan.capacity} tokens each"
            f"{f', in {pipeline_count} pipelines,' if pipeline_count > 1 else ''} needs {format_gigabytes(cache)} of "
            f"cache, {format_gigabytes(drafter)} for the drafter and {format_gigabytes(other)} of buffers"
        )


def _count_batch_bytes(plan: CachePlan) -> int:
    """Count the committed token ids, and the draft tree before and after pruning."""
    limits = plan.tree_limits
    tree_cells = sum(nodes * (4 + count_mask_words(nodes)) for nodes in (limits.expanded_nodes, plan.scratch_rows))
    return INDEX_BYTES * plan.slot_count * (plan.capacity + limits.max_depth + tree_cells)


def _warn_about_limits(plan: CachePlan) -> None:
    policy, context = plan.policy, plan.model.max_positions
    if policy.max_length and policy.max_length > context:
        log.warning("cache.max_length=%d is lowered to the model's context, %d", policy.max_length, context)
    if not policy.max_length and plan.capacity < context:
        log.warning("the cache's memory limits a request to %d tokens of the model's %d", plan.capacity, context)
    if policy.name == "window" and not any(group.window for group in plan.groups):
        log.warning("the model has no sliding window, so cache=window keeps every position")
