"""The logprobs of one row of logits. Each row is computed alone, so that the result does not depend on the batch."""

from typing import NamedTuple

import torch
from torch import Tensor


class Logprobs(NamedTuple):
    emitted: float
    top: list[tuple[int, float]]


def compute_row_logprobs(logits: Tensor, token: int, top_count: int) -> Logprobs:
    logprobs = logits.log_softmax(0)
    top = logprobs.topk(min(top_count, len(logprobs)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return Logprobs(logprobs[token].item(), [pair for pair in pairs if pair[1] > -torch.inf])
