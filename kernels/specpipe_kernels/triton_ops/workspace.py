"""Upper bounds on the temporary memory of the Triton ops, for the memory planner."""

from triton import next_power_of_2

from .attention import MAX_LAUNCH_ROWS, MIN_DOT_SIZE, SPLITS
from .linear import MIN_SPLIT_OUTPUTS
from .tuning import CANDIDATES

FLOAT32_BYTES = 4


def count_attention_bytes(row_count: int, head_count: int, head_size: int) -> int:
    """Count the `Partials` of one `attend` call."""
    partial_width = 2 + max(next_power_of_2(head_size), MIN_DOT_SIZE)
    return FLOAT32_BYTES * min(row_count, MAX_LAUNCH_ROWS) * head_count * int(SPLITS.value) * partial_width


def count_split_k_bytes(row_count: int) -> int:
    """Count the partial sums of one `multiply` call. Outputs times splits is below 2 * MIN_SPLIT_OUTPUTS."""
    row_buckets = sorted(CANDIDATES)[:-1]  # the last one does not use split-K
    padded_rows = next((bucket for bucket in row_buckets if bucket >= row_count), row_buckets[-1])
    return FLOAT32_BYTES * padded_rows * 2 * MIN_SPLIT_OUTPUTS
