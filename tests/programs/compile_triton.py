"""Compiles the Triton back end for a GPU that is not there, in the shapes of real models. A JSON line a kernel.

compile_triton.py CAPABILITY PART...
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from specpipe_kernels.graphs import Graphs
from specpipe_kernels.tensors import (
    Activation,
    Attention,
    Epilogue,
    Matrix,
    Norm,
    Pages,
    Path,
    Ranked,
    Recurrence,
    Rows,
    ScoreThreshold,
    Sequences,
    Tree,
)
from specpipe_kernels.torch_ops.calibration import CalibrationState
from specpipe_kernels.torch_ops.logits import SamplingParams
from specpipe_kernels.torch_ops.recall import RecallState
from specpipe_kernels.triton_ops.calibration import TritonCalibrationOps
from specpipe_kernels.triton_ops.launch import Kernel
from specpipe_kernels.triton_ops.logits import TritonLogitsOps
from specpipe_kernels.triton_ops.model import TritonModelOps
from specpipe_kernels.triton_ops.recall import TritonRecallOps
from specpipe_kernels.triton_ops.tree import TritonTreeOps
from specpipe_kernels.triton_ops.tuning import Tuner

CPU, BF16 = torch.device("cpu"), torch.bfloat16
REPORTED = set()


class AbsentDevice:
    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(kernel, *arguments, run=JITFunction.run, **options):
    compiled = run(kernel, *arguments, **options | {"warmup": True})
    with tempfile.NamedTemporaryFile(buffering=0) as cubin:
        cubin.write(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    ptx, facts = (
        compiled.asm["ptx"],
        {"name": compiled.name.removesuffix("_kernel"), "shared": compiled.metadata.shared},
    )
    dots = sorted(set(re.findall(r"\b(wgmma|mma)\.[\w.]*m\d+n\d+k16", ptx)))
    facts["waits"] = "griddepcontrol.wait" in ptx
    facts["merges"] = options.get("MERGES", False)
    facts["streams"] = "cp.async.cg" in ptx or "cp.async.bulk.tensor" in ptx
    if compiled.hash not in REPORTED:
        REPORTED.add(compiled.hash)
        print(json.dumps(facts | {"registers": registers, "spilled": spilled, "dots": dots}))


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def model_ops(dtype=BF16):
    return TritonModelOps(CPU, dtype, Graphs(), Tuner(CPU))


ROWS, PAGES = Rows(*integers(3, 4), integers(4, 2)), Pages(integers(1, 300), integers(1))
PATH, SEQUENCES = Path.empty(1, 48, CPU), Sequences(integers(1, 4096), *integers(3, 1))
GROWN, DRAFT, OFFERS = Tree.empty(1, 471, CPU), Tree.empty(1, 48, CPU), Ranked.empty(1, 10, 10, device=CPU)


def create_matrix(ops, outputs, inputs, epilogue=Epilogue(), dtype=None):  # noqa: B008
    scales = torch.empty(outputs) if dtype == torch.int8 else None
    data = torch.empty(outputs, inputs, dtype=dtype or ops.dtype)
    return Matrix(data, None, outputs // epilogue.blocks // (1 + epilogue.gated), inputs, epilogue, scales)


def multiply(ops, outputs, inputs, row_counts, epilogue=Epilogue(), dtype=None, norm=None):  # noqa: B008
    matrix = create_matrix(ops, outputs, inputs, epilogue, dtype)
    for count in row_counts:
        out = torch.empty(count, epilogue.blocks * matrix.outputs, dtype=ops.dtype if epilogue.gated else torch.float32)
        ops.linear(torch.empty(count, epilogue.blocks * inputs), matrix, out, norm)


def attention(ops, row_counts, heads, kv_heads, size, *extras):
    pool, matrix = ops.allocate_pages(1, 1, kv_heads, size), create_matrix(ops, (heads + 2 * kv_heads) * size, 4096)
    layer, norm = Attention(size, 0.1, torch.zeros(9, size), integers(1), *extras), Norm(torch.ones(4096), 1e-5)
    for count in row_counts:
        rows, out = Rows(*map(integers, [count] * 3), integers(count, 2)), torch.empty(count, heads * size, dtype=BF16)
        arguments = layer, pool.get_layer(0), PAGES, rows, out
        ops.project_qkv(torch.empty(count, 4096), matrix, norm, torch.empty(count, matrix.outputs), *arguments)
        ops.attend(*arguments)
    ops.commit_path(pool, PAGES, integers(1), PATH, 1)


def llama():
    ops, norm = model_ops(), Norm(torch.ones(4096), 1e-5)
    for count in 1, 64, 1024:
        ops.linear_residual(torch.empty(count, 14336), create_matrix(ops, 4096, 14336), torch.empty(count, 4096), norm)
    multiply(ops, 28672, 4096, (1, 1024), Epilogue(Activation.SILU, True), norm=norm)
    multiply(ops, 32000, 4096, (10,), dtype=torch.int8)
    attention(ops, (1, 1024), 32, 8, 128)


def other_models():
    ops, x = model_ops(), torch.empty(4, 2560)
    ops.record_time(integers(2).long(), 1)
    ops.embed(ops.pack_weight(x), integers(4), x)
    ops.normalize(x, Norm(x[0], 1e-5, x[0]), x, accumulate=True)
    multiply(ops, 2560, 256, (1,), Epilogue(Activation.GELU, softcap=30.0, blocks=10))
    multiply(model_ops(torch.float32), 768, 3000, (1,))
    attention(ops, (4,), 10, 1, 256, 2048, 50.0, (Norm(x[0], 1e-5),) * 2)
    states, recurrence = ops.allocate_states(1, 4, 4, 2560), Recurrence(x, x[0], x[0])
    ops.convolve(x, recurrence, states[0], PAGES, ROWS, x)
    ops.scan(x, x, recurrence, states[0], PAGES, ROWS, x)
    ops.commit_states(states, PAGES, PATH, 1)


def round_ops():
    ops, trees, logits, slots = TritonLogitsOps(), TritonTreeOps(), torch.empty(4, 128256), integers(4)
    trees.init_roots(SEQUENCES, GROWN)
    trees.expand_level(SEQUENCES, GROWN, slice(1, 11), OFFERS, 10, ScoreThreshold(47))
    trees.select_top_nodes(GROWN, 61, DRAFT)
    trees.build_rows(SEQUENCES, DRAFT, slots, slots)
    trees.find_accepted_path(DRAFT, slots, slots, slots, PATH)
    trees.commit_hidden_states(SEQUENCES, slots, PATH, torch.empty(3, 4, 4096), torch.empty(3, 1, 9, 4096))
    trees.append_path(SEQUENCES, PATH)
    history = trees.build_history(SEQUENCES, DRAFT, slots, slots, 1024)
    ops.apply_penalties(logits, slots, history, slots, torch.empty(1, 3))
    ops.apply_sequence_bias(logits, slots, history, integers(1, 2, 3), torch.empty(1, 2), slots)
    ops.apply_token_bitmask(logits[0], slots)
    ops.apply_sampling_params(logits, slots, SamplingParams(logits[0], slots.long(), logits[0], logits[0]))
    ops.sample_tokens(logits, slots, slots, slots.long())
    top, recall = ops.top_k(logits, 8), TritonRecallOps()
    memory = RecallState.empty(
        integers(1), 1 << 10, 99, torch.ones(7, 32, dtype=torch.bool), logits[0], torch.empty(1, 13)
    )
    recall.update_tables(memory, SEQUENCES, DRAFT, slots, slots, top)
    recall.rank_candidates(memory, SEQUENCES, GROWN, slice(1, 11), 10)
    recall.update_weights(memory, SEQUENCES, DRAFT, PATH, 0.1)
    blend = CalibrationState(*Ranked.empty(1, 471, 2, 10, device=CPU), torch.empty(3, 5), integers(1))
    TritonCalibrationOps().rank_candidates(blend, slice(1, 11), 10)
    TritonCalibrationOps().update_weights(blend, GROWN, 61, PATH, 0.1)


triton.runtime.driver.set_active(AbsentDevice())
JITFunction.run, Kernel.use_pdl = compile_only, int(sys.argv[1]) >= 90
for part in sys.argv[2:]:
    globals()[part]()
