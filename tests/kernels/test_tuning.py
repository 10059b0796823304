"""The choice of tilings on a device. Without one, the interpreter runs the kernels, and a table is the clock."""

import weakref

import pytest
import torch

from support import backend

tuning = pytest.importorskip("specpipe_kernels.triton_ops.tuning")
DEFAULT, FASTEST, OTHER_BITS, TOO_LARGE = (
    (16, 64, inputs, 4, stages) for inputs, stages in ((128, 2), (128, 3), (64, 2), (64, 3))
)


@pytest.fixture
def launches(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECPIPE_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "CANDIDATES", {16: [TOO_LARGE, DEFAULT, OTHER_BITS, FASTEST], 32: [OTHER_BITS]})
    launched, multiply = [], tuning.multiply

    def multiply_with_faults(x, matrix, out, fusion, tiling, semaphores):
        if tuning.is_precompiling.get():
            return
        if tiling[:5] == TOO_LARGE:
            raise tuning.OutOfResources(2, 1, "shared memory")
        launched.append(tiling[:5])
        multiply(x, matrix, out, fusion, tiling, semaphores)
        if tiling[:5] == OTHER_BITS:
            out[-1, -1] = out[-1, -1].nextafter(out.max() + 1)

    def time(_tuner, launch):
        launch()
        return {OTHER_BITS: 1, FASTEST: 2, DEFAULT: 3}[launched[-1]]

    monkeypatch.setattr(tuning, "multiply", multiply_with_faults)
    monkeypatch.setattr(tuning.DeviceTuner, "time_launch", time)
    return launched


def test_the_fastest_tiling_with_the_same_bits_is_kept_for_later_runs(launches, tmp_path):
    ops = backend("triton", "float16").model
    matrix, x = ops.pack_weight(torch.randn(5, 9)), torch.randn(20, 9, dtype=torch.float16, device=ops.device)

    def get_used_tiling(tuner, rows=1):
        tuner.multiply(x[:rows], matrix, out := torch.empty(rows, 5, device=ops.device), tuning.Fusion())
        torch.testing.assert_close(out, x[:rows].float() @ matrix.data.float().T)
        return launches[-1]

    tuner = tuning.DeviceTuner(ops.device, "one card")
    assert (get_used_tiling(tuner), get_used_tiling(tuner, 20)) == (DEFAULT, DEFAULT)
    tuner.tune()
    assert (get_used_tiling(tuner), get_used_tiling(tuner, 20)) == (FASTEST, DEFAULT)
    assert get_used_tiling(tuning.DeviceTuner(ops.device, "one card")) == FASTEST
    assert get_used_tiling(tuning.DeviceTuner(ops.device, "another")) == DEFAULT
    for path in tmp_path.rglob("*.json"):
        path.write_text("{")
    assert get_used_tiling(tuning.DeviceTuner(ops.device, "one card")) == DEFAULT


def test_int8_matrices_of_one_shape_are_checked_once_and_stay_collectable(launches):
    ops = backend("triton", "float16").model
    tuner, x = tuning.DeviceTuner(ops.device, "one card"), torch.randn(1, 9, dtype=torch.float16, device=ops.device)
    for _ in range(2):
        launches.clear()
        matrix = ops.pack_weight(torch.randn(5, 9), int8=True)
        tuner.multiply(x, matrix, torch.empty(1, 5, device=ops.device), tuning.Fusion())
        weights = weakref.ref(matrix.data)
        del matrix
        assert weights() is None
    assert launches == [DEFAULT]
