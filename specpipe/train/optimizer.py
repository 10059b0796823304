"""Muon for matrices and Adam for vectors, with state that fits in a safetensors file.

torch has a Muon, but it works in bfloat16, which is many times slower on a processor without instructions for it.
"""

import torch
from torch import Tensor

MOMENTUM, SQUARES_EMA_DECAY, WEIGHT_DECAY = 0.9, 0.99, 0.15
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Keller Jordan's quintic: each step brings singular values nearer 1
NEWTON_SCHULZ_STEPS, BLOCK_ROWS = 4, 320  # a whole matrix would cost as much as forward and backward
UPDATE_RMS = 0.2  # of a matrix's update; this value lets Muon share Adam's learning rate


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximately orthogonalize `matrix`, and scale it to a root mean square of about 1."""
    a, b, c = NEWTON_SCHULZ
    is_tall = len(matrix) > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if is_tall else x) * max(x.shape) ** 0.5


class MuonOptimizer:
    def __init__(self, weights: dict[str, Tensor]) -> None:
        self.weights = weights
        self.state = {f"{name}.mean": torch.zeros_like(weight) for name, weight in weights.items()}
        self.state |= {
            f"{name}.squares": torch.zeros_like(weight) for name, weight in weights.items() if weight.dim() == 1
        }

    @torch.no_grad()
    def step(self, learning_rate: float, step_number: int) -> None:
        """Apply the gradients and clear them. `step_number` starts at 1."""
        for name, weight in self.weights.items():
            gradient, weight.grad = weight.grad, None
            if gradient is None:
                continue
            mean = self.state[f"{name}.mean"].lerp_(gradient, 1 - MOMENTUM)
            if weight.dim() == 1:
                squares = self.state[f"{name}.squares"].lerp_(gradient.square(), 1 - SQUARES_EMA_DECAY)
                weight -= (
                    learning_rate
                    * mean
                    / (1 - MOMENTUM**step_number)
                    / ((squares / (1 - SQUARES_EMA_DECAY**step_number)).sqrt() + 1e-12)
                )
            else:
                block_count = -(-len(weight) // BLOCK_ROWS) if weight.is_cpu else 1
                weight *= 1 - learning_rate * WEIGHT_DECAY
                for rows, update in zip(
                    weight.chunk(block_count), gradient.lerp_(mean, MOMENTUM).chunk(block_count), strict=True
                ):
                    rows.sub_(orthogonalize_matrix(update), alpha=learning_rate * UPDATE_RMS)
