"""Chooses a matrix's tilings. One is used only if it is bitwise equal to the first on this device."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ..memory import get_cache_directory
from ..tensors import Epilogue, Matrix, Norm
from .launch import compile_in_parallel, is_precompiling
from .linear import SEMAPHORE_COUNT, Fusion, Tiling, count_splits, multiply
from .norm import WeightedRows, count_square_sums

log = logging.getLogger(__name__)

_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
BUILD = f"triton-{triton.__version__}-{hashlib.sha256(_sources).hexdigest()[:12]}"

# By maximum row count, the default first: rows, outputs, inputs, warps, stages. The last takes any count.
CANDIDATES = {
    16: [(16, 64, 128, 4, 4), (16, 64, 128, 4, 6), (16, 128, 64, 4, 5), (16, 64, 64, 4, 3)],
    32: [(32, 64, 128, 4, 4), (32, 128, 64, 4, 5), (32, 64, 64, 4, 4)],
    64: [(64, 128, 64, 8, 4), (64, 128, 128, 8, 4), (64, 64, 128, 4, 3), (64, 64, 64, 4, 4)],
    256: [(128, 128, 64, 8, 4), (128, 128, 64, 8, 3), (128, 64, 64, 4, 4), (64, 128, 64, 8, 3)],
    1024: [(256, 128, 64, 8, 3), (128, 128, 64, 8, 4), (128, 256, 64, 8, 3), (128, 128, 64, 8, 3)],
}
FLOAT32 = 16, 64, 32, 4, 2  # float32 does not use the tensor cores
CHECKED_ROWS = 37


class MatmulProblem(NamedTuple):
    """One use of a matrix: all that its kernel is compiled for. It holds no tensor."""

    shape: tuple[int, int]  # of the weights
    weight_dtype: torch.dtype
    epilogue: Epilogue
    has_bias: bool
    x_dtype: torch.dtype
    out_dtype: torch.dtype
    accumulate: bool
    has_norm: bool
    has_next_norm: bool
    head_size: int  # 0 unless the outputs are attention heads

    @staticmethod
    def describe(x: Tensor, matrix: Matrix, out: Tensor, fusion: Fusion) -> "MatmulProblem":
        weights = (len(matrix.data), matrix.inputs), matrix.data.dtype, matrix.epilogue, matrix.bias is not None
        norms = fusion.square_sums is not None, fusion.weighted_out is not None
        head_size = fusion.head_write.HEAD_SIZE.value if fusion.head_write else 0
        return MatmulProblem(*weights, x.dtype, out.dtype, fusion.accumulate, *norms, head_size)

    def list_tilings(self, max_rows: int) -> list[Tiling]:
        """The default first."""
        use_split_k, has_splits = max_rows < max(CANDIDATES), count_splits(*self.shape) > 1
        shapes = [FLOAT32] if self.x_dtype == torch.float32 else CANDIDATES[max_rows]
        # A program that adds up splits holds two sums for each of its cells.
        tilings = [Tiling(*it, use_split_k) for it in shapes if not has_splits or it[0] * it[1] <= 128 * 128]
        return sorted(tilings, key=lambda tiling: use_split_k and tiling.outputs != self.head_size)

    def create_sample(self, row_count: int, device: torch.device) -> tuple[Tensor, Tensor, Fusion]:
        """Seeded random arguments: an input, an output to add to, and the norms. It writes no heads."""
        draw = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
        x, out = (
            draw(row_count, self.epilogue.blocks * self.shape[1]),
            draw(row_count, self.shape[0] // (1 + self.epilogue.gated)),
        )
        fusion = Fusion(self.accumulate)
        if self.has_norm:
            fusion = fusion._replace(square_sums=draw(row_count, count_square_sums(x.shape[1])).abs())
        if self.has_next_norm:
            fusion = fusion._replace(weighted_out=WeightedRows.allocate(out, Norm(draw(out.shape[1]), 0), self.x_dtype))
        return x.to(self.x_dtype), out.to(self.out_dtype), fusion


class Tuner:
    """Takes the default tilings unchecked, which is enough for the interpreter."""

    def __init__(self, device: torch.device) -> None:
        self._tilings: dict[MatmulProblem, dict[int, Tiling]] = {}  # by maximum row count
        self._semaphores = torch.zeros(SEMAPHORE_COUNT, dtype=torch.int32, device=device)

    def multiply(self, x: Tensor, matrix: Matrix, out: Tensor, fusion: Fusion) -> None:
        problem = MatmulProblem.describe(x, matrix, out, fusion)
        if problem not in self._tilings:
            if is_precompiling.get():
                return self._precompile(problem, x, matrix, out, fusion)
            self._tilings[problem] = self._choose_tilings(problem, matrix)
        tilings = self._tilings[problem]
        max_rows = next((max_rows for max_rows in tilings if len(x) <= max_rows), max(tilings))
        multiply(x, matrix, out, fusion, tilings[max_rows], self._semaphores)

    def _precompile(self, problem: MatmulProblem, x: Tensor, matrix: Matrix, out: Tensor, fusion: Fusion) -> None:
        """The kernels for every row count, so that no later pass waits for one, and those that check them."""
        for tilings in self._rank_tilings(problem).values():
            for variant in (fusion, fusion._replace(head_write=None)) if fusion.head_write else (fusion,):
                multiply(x, matrix, out, variant, tilings[0], self._semaphores)

    def _rank_tilings(self, problem: MatmulProblem) -> dict[int, list[Tiling]]:
        return {max_rows: problem.list_tilings(max_rows) for max_rows in CANDIDATES}

    def _choose_tilings(self, problem: MatmulProblem, matrix: Matrix) -> dict[int, Tiling]:
        return {max_rows: tilings[0] for max_rows, tilings in self._rank_tilings(problem).items()}

    def tune(self) -> None:
        pass


class DeviceTuner(Tuner):
    def __init__(self, device: torch.device, get_device_name: str) -> None:
        super().__init__(device)
        self._directory = get_cache_directory() / "tilings" / _hash_text(f"{get_device_name}{BUILD}")
        self._matrices: dict[MatmulProblem, Matrix] = {}  # without their weights, which must stay collectable

    def _get_path(self, problem: MatmulProblem) -> Path:
        return self._directory / f"{_hash_text(repr(problem))}.json"

    def _rank_tilings(self, problem: MatmulProblem) -> dict[int, list[Tiling]]:
        stored = {}
        with suppress(OSError, ValueError):
            stored = json.loads(self._get_path(problem).read_text())
        return {
            max_rows: sorted(tilings, key=lambda tiling: list(tiling) != stored.get(str(max_rows)))
            for max_rows, tilings in super()._rank_tilings(problem).items()
        }

    def _choose_tilings(self, problem: MatmulProblem, matrix: Matrix) -> dict[int, Tiling]:
        self._matrices[problem] = matrix._replace(data=matrix.data.to("meta"))
        ranked = self._rank_tilings(problem)
        first = next(self._run_sample(problem, matrix, ranked[min(ranked)]))[0]
        return {
            max_rows: next(self._keep_bitwise_equal(problem, matrix, first, tilings), first._replace(use_split_k=False))
            for max_rows, tilings in ranked.items()
        }

    def tune(self) -> None:
        """Time the tilings of every matrix that has been used, and keep the fastest for later runs too."""
        device = self._semaphores.device
        for problem, chosen in self._tilings.items():
            log.info("timing the tilings of a %d x %d matrix", *problem.shape)
            matrix, first = self._matrices[problem], chosen[min(chosen)]
            data = torch.empty_like(matrix.data, device=device)
            matrix = matrix._replace(data=data.normal_() if data.is_floating_point() else data.random_())
            for max_rows in CANDIDATES:
                x, out, fusion = problem.create_sample(max_rows, device)
                launch, tilings = partial(multiply, x, matrix, out, fusion), problem.list_tilings(max_rows)
                with compile_in_parallel():
                    for tiling in tilings:
                        launch(tiling, self._semaphores)
                tilings = list(self._keep_bitwise_equal(problem, matrix, first, tilings))
                milliseconds = {it: self.time_launch(partial(launch, it, self._semaphores)) for it in tilings}
                chosen[max_rows] = min(milliseconds, key=milliseconds.__getitem__, default=chosen[max_rows])
            with suppress(OSError):  # a read-only cache only means choosing again
                self._directory.mkdir(parents=True, exist_ok=True)
                self._get_path(problem).write_text(json.dumps(chosen))

    def time_launch(self, launch: Callable[[], object]) -> float:
        """In milliseconds, with the weights flushed from the L2 cache."""
        from triton.testing import do_bench

        return float(do_bench(launch, warmup=3, rep=15, return_mode="median"))

    def _run_sample(
        self, problem: MatmulProblem, matrix: Matrix, tilings: list[Tiling]
    ) -> Iterator[tuple[Tiling, Tensor]]:
        """The output bits of each tiling that fits in shared memory."""
        x, initial_out, fusion = problem.create_sample(CHECKED_ROWS, matrix.data.device)
        for tiling in tilings:
            with suppress(OutOfResources):
                multiply(x, matrix, out := initial_out.clone(), fusion, tiling, self._semaphores)
                yield tiling, out.view(torch.uint8)

    def _keep_bitwise_equal(
        self, problem: MatmulProblem, matrix: Matrix, first: Tiling, tilings: list[Tiling]
    ) -> Iterator[Tiling]:
        results = self._run_sample(problem, matrix, [first, *tilings])
        _, expected = next(results)
        return (tiling for tiling, bits in results if torch.equal(bits, expected))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
