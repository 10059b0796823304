"""Rotary position embeddings (RoPE)."""

from dataclasses import dataclass

import torch
from torch import Tensor

TABLE_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class Rope:
    inv_freq: tuple[float, ...] = ()  # radians per position, for each rotated pair
    attention_factor: float = 1.0  # scales the cosines and sines
    long_threshold: int | None = None  # LongRoPE: a longer sequence uses `long_inv_freq` at all its positions
    long_inv_freq: tuple[float, ...] = ()

    def build_table(self, position_count: int) -> Tensor:
        """Return [position_count, 2 * pairs]: cosines, then sines. LongRoPE appends as many rows for `long_inv_freq`.

        Angles are float32, as in training. They are computed in fixed-size chunks, so that each row is bitwise
        independent of `position_count`.
        """
        inv_freqs = torch.tensor([self.inv_freq, self.long_inv_freq] if self.long_threshold else [self.inv_freq])
        table = torch.empty(len(inv_freqs), position_count, 2 * len(self.inv_freq))
        for start in range(0, position_count, TABLE_CHUNK_SIZE):
            stop = start + TABLE_CHUNK_SIZE
            angles = torch.arange(start, stop).float()[:, None] * inv_freqs[:, None]
            table[:, start:stop] = torch.cat([angles.cos(), angles.sin()], 2)[:, : position_count - start]
        return table.flatten(0, 1).mul_(self.attention_factor)
