"""Compares the outputs of a quantized or lower-precision model with those of the most precise run."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Outputs = dict[tuple[int | str, int, int], NDArray[np.int32]]  # first turns, by id, sample and seed (0 if greedy)

DTYPES_BY_PRECISION = ("float64", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Precision:
    weights: str
    dtype: str

    @property
    def sort_key(self) -> tuple[bool, int]:
        """The reference sorts first."""
        return self.weights != "native", DTYPES_BY_PRECISION.index(self.dtype)


@dataclass(frozen=True)
class Agreement:
    reference: Precision
    identical_count: int
    output_count: int
    token_fraction: float  # of the positions up to and including each output's first difference

    def __str__(self) -> str:
        return (
            f"{self.token_fraction:.1%} of next tokens and {self.identical_count}/{self.output_count} outputs "
            f"agree with {self.reference.weights} {self.reference.dtype}"
        )


def compute_agreement(outputs: Outputs, reference_outputs: Outputs, reference: Precision) -> Agreement | None:
    """Positions after the first difference have different contexts, so they are not compared."""
    keys, equal_count, different_count = outputs.keys() & reference_outputs.keys(), 0, 0
    for key in keys:
        tokens, reference_tokens = outputs[key], reference_outputs[key]
        length = min(len(tokens), len(reference_tokens))
        differences = np.flatnonzero(tokens[:length] != reference_tokens[:length])
        equal_count += int(differences[0]) if len(differences) else length
        different_count += not np.array_equal(tokens, reference_tokens)
    if not keys:
        return None
    return Agreement(reference, len(keys) - different_count, len(keys), equal_count / (equal_count + different_count))
