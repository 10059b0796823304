"""The bytes that a `Stack` or a `Decoder` allocates, computed from a `CachePlan` before weights load."""

from collections.abc import Sequence

import torch

from ..cache import CachePlan

INDEX_BYTES = 4


def get_activation_bytes(plan: CachePlan) -> int:
    """Return the size of one activation. Buffers that Triton keeps in half precision are counted at this size too."""
    return torch.promote_types(plan.dtype, torch.float32).itemsize


def count_stack_bytes(plan: CachePlan, max_rows: int) -> int:
    """Count the layers' activation buffers, the RoPE tables and the page tables."""
    spec = plan.model
    distinct_mixers = {
        (type(mixer), mixer.count_activations(spec)) for mixer in spec.mixers
    }  # equal ones share buffers
    residual_width = spec.hidden_size * (2 + ("mlp_post_norm" in spec.part_names))
    row_width = residual_width + sum(width for _, width in distinct_mixers) + spec.mlp_size
    rope_width = sum(2 * (len(rope.inv_freq) + len(rope.long_inv_freq)) for rope in spec.ropes)
    column_count = sum(len(group.get_columns(0, plan.capacity)) for group in plan.groups)
    activation_count = max_rows * row_width + plan.capacity * rope_width
    return activation_count * get_activation_bytes(plan) + plan.slot_count * column_count * INDEX_BYTES


def count_decoder_bytes(plan: CachePlan, max_rows: int, aux_layers: Sequence[int] = (), max_logit_rows: int = 0) -> int:
    """As `count_stack_bytes`, plus the logits and the auxiliary hidden states."""
    spec = plan.model
    row_width = len(aux_layers) * spec.hidden_size
    if spec.layer_count in aux_layers:  # the last layer then keeps every row, and selects none of its mixer's output
        row_width -= spec.head_count * spec.head_size
    activation_count = max_rows * row_width + (max_logit_rows or max_rows) * spec.vocab_size
    return count_stack_bytes(plan, max_rows) + activation_count * get_activation_bytes(plan)
