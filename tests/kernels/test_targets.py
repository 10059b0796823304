"""Kernels for hardware that this machine may lack."""

import json
import os
import platform
import re
import subprocess
import sys

import pytest

from specpipe_kernels.numba_ops.target import TARGET
from support import ROOT, needs_triton

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
MODEL_OPS_ARGUMENTS = [ROOT / "tests/kernels/test_model_ops.py", "-q", "-p", "no:cacheprovider", "-k", "numba-bfloat16"]


def run_python(*arguments, **environment):
    process = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


@needs_x86
@pytest.mark.skipif(TARGET.name == "avx2", reason="the other tests run this build")
def test_avx2_build_passes_model_op_tests():
    features = "+avx,+avx2,+fma,+f16c,+sse4.2"
    assert " passed" in run_python(
        "-m", "pytest", *MODEL_OPS_ARGUMENTS, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features
    )


@pytest.mark.skipif(TARGET.bf16_dot, reason="the other tests run the real instruction")
def test_emulated_avx512_bf16_build_passes_model_op_tests():
    assert " passed" in run_python(ROOT / "tests/programs/emulate_avx512.py", *MODEL_OPS_ARGUMENTS)


@needs_x86
def test_avx512_bf16_build_does_not_spill_accumulators():
    features = "+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512bf16,+avx512vnni"
    arguments = ROOT / "tests/programs/compile_cpu.py", "x86_64-unknown-linux-gnu", "znver4", features, "uint16"
    blocks = re.split(r"\n\.LBB\w+:", run_python(*arguments, NUMBA_CPU_NAME="znver4", NUMBA_CPU_FEATURES=features))
    for instruction in "vdpbf16ps", "vpdpbusd":
        loops = [block.split("\tj")[0] for block in blocks if instruction in block and "prefetch" in block]
        assert max(loop.count(instruction) for loop in loops) >= 24
        assert not [loop for loop in loops if re.search(r"zmm\d+, -?\d*\(%r[sb]p\)", loop)]


def test_arm_int8_dot_compiles_to_sdot():
    assert run_python(ROOT / "tests/programs/compile_arm_dot.py").count("\tsdot") == 2


@pytest.mark.parametrize("dtype_name", ["uint16", "int16"])
def test_arm_build_compiles(dtype_name):
    assembly = run_python(
        ROOT / "tests/programs/compile_cpu.py", "aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", dtype_name
    )
    assert len(re.findall(r"fmla\s+v\d+\.4s", assembly)) > 200
    assert "prfm" in assembly


@needs_triton
@pytest.mark.parametrize(("capability", "parts"), [("80", ["llama"]), ("90", ["llama", "other_models", "round_ops"])])
def test_triton_kernels_compile_within_sm_resource_limits(capability, parts):
    output = run_python(ROOT / "tests/programs/compile_triton.py", capability, *parts, TRITON_INTERPRET="0")
    kernels = [json.loads(line) for line in output.splitlines()]
    if capability == "90":
        sources = "".join(path.read_text() for path in (ROOT / "kernels/specpipe_kernels/triton_ops").glob("*.py"))
        assert {kernel["name"] for kernel in kernels} == set(re.findall(r"@Kernel\ndef (\w+)_kernel", sources))
    for kernel in kernels:
        # Bytes per thread. The merged accumulator, 64 floats, is accessed once per split and may spill.
        assert kernel["spilled"] <= 64 + 256 * kernel["merges"]
        # The shared memory limit of the smallest Ampere GPUs, which skip any tiling that exceeds it.
        assert kernel["shared"] <= (163 if kernel["name"] == "linear" else 99) * 1024
        assert kernel["waits"] == (capability != "80")
        assert kernel["streams"] or kernel["name"] != "attend_pages"
    for kernel in kernels[: [kernel["name"] for kernel in kernels].index("commit")]:  # the 8B model's layers
        if kernel["name"] in ("linear", "attend_pages", "attend_drafts"):
            assert kernel["dots"] == ["wgmma" if capability == "90" else "mma"]  # one instruction for any row count
            assert kernel["streams"] or kernel["name"] == "attend_drafts"
