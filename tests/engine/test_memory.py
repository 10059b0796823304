"""The memory plan matches the bytes that a pipeline allocates, and the KV cache gets the remainder."""

import gc
from types import FunctionType, ModuleType

import pytest
import torch
import yaml

from heads import LAYER_COUNT, Target, get_draft_head, write_head
from specpipe import Request, UserError
from specpipe.head import catalog
from specpipe.model.quantization import UNQUANTIZED
from specpipe.model.weights import count_model_bytes
from specpipe_kernels.tensors import PAGE
from support import VOCABULARY, make_job, make_pipeline, needs_triton, random_tokens, write_model

POLICIES = ["contiguous", "paged", "window"]
POSITION_BYTES = 320  # of the tiny model's KV cache, in float32


def set_free_memory(monkeypatch, size):
    monkeypatch.setattr("specpipe.config.job.get_free_memory", lambda device: size)


def get_total_bytes(job):
    return job.memory_planner.estimate_usage(job.plan).total_bytes


@pytest.fixture(scope="module")
def long_context_model(tmp_path_factory):
    """It has no weights file, so a test fails if planning reads weights."""
    directory = write_model(tmp_path_factory.mktemp("long_context"), max_position_embeddings=10**6)
    (directory / "model.safetensors").unlink()
    return directory


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("mode", ["none", "recall"])
def test_cache_gets_all_memory_except_other_allocations_and_reserve(long_context_model, monkeypatch, policy, mode):
    set_free_memory(monkeypatch, 2 * 10**8)
    job = make_job(long_context_model, f"cache={policy}", f"mode={mode}")
    assert 0 <= 0.75 * job.memory_budget.free_bytes - get_total_bytes(job) < 2 * PAGE * POSITION_BYTES
    # A position also takes 40 bytes of the RoPE table and 4 of the token buffer. Recall's tables take 66 MB.
    expected_capacity = (150e6 - 66e6 * (mode == "recall")) / (POSITION_BYTES + 44)
    assert job.plan.capacity == pytest.approx(expected_capacity, rel=0.02)


@pytest.mark.parametrize("policy", POLICIES)
def test_cache_is_no_larger_than_the_batch_can_use(tiny, monkeypatch, policy):
    set_free_memory(monkeypatch, 10**12)
    job = make_job(tiny, f"cache={policy}", "cache.reuse=false", "runtime.max_batch=3")
    assert job.plan.pages == (3 * 256 // PAGE,)


@pytest.mark.parametrize("policy", POLICIES)
def test_oversized_cache_is_rejected_before_weights_load(long_context_model, monkeypatch, policy):
    set_free_memory(monkeypatch, 10**8)
    message = r"1000000 tokens each needs 0.32 GB of cache, 0.07 GB for the drafter .* 0.10 GB free; lower cache"
    with pytest.raises(UserError, match=message):
        make_pipeline(long_context_model, f"cache={policy}", "cache.max_length=1000000")


def test_explicit_max_length_can_use_the_reserve(long_context_model, monkeypatch):
    set_free_memory(monkeypatch, 4 * 10**8)
    job = make_job(long_context_model, "mode=none", "cache.max_length=1000000")
    assert 0.75 * job.memory_budget.free_bytes < get_total_bytes(job) <= job.memory_budget.free_bytes


@pytest.mark.parametrize("task", ["bench", "tune"])
def test_tasks_with_two_pipelines_plan_both(long_context_model, monkeypatch, command, task):
    set_free_memory(monkeypatch, 6 * 10**8)
    overrides = f"model.path={long_context_model}", "cache.max_length=1000000"
    assert command("task=describe", *overrides)[0] == 0
    code, _, stderr = command(f"task={task}", "output_dir=out", *overrides)
    assert code != 0
    assert "in 2 pipelines, needs 0.64 GB of cache" in stderr


@pytest.mark.parametrize(
    ("policy", "free_bytes", "expected_slot_count"),
    [
        ("paged", 10**9, 16),  # the maximum on a CPU
        ("contiguous", 5 * 10**8, 11),  # limited by the cache, at 32 MB per slot
        ("paged", 10**7, 9),  # limited by the buffers
    ],
)
def test_auto_batch_size_fits_in_memory(tmp_path, monkeypatch, policy, free_bytes, expected_slot_count):
    set_free_memory(monkeypatch, free_bytes)
    context = min(free_bytes // 5000, 10**5)
    directory = write_model(tmp_path, max_position_embeddings=context)
    job = make_job(directory, f"cache={policy}", "mode=suffix", "drafter.memory=request", "tree.max_nodes=63")
    job.expected_requests = 100
    assert (job.plan.slot_count, job.plan.capacity) == (expected_slot_count, context)
    assert get_total_bytes(job) <= 0.75 * free_bytes


def test_describe_reports_every_part_of_the_plan(command):
    sizes = yaml.safe_load(command("task=describe")[1])["memory_mb"]
    total, reserve = sizes.pop("total"), sizes.pop("reserve")
    assert list(sizes) == [
        *("weights", "cache_when_full", "drafter", "buffers", "logits_processing", "kernel_workspace", "libraries")
    ]
    assert total == pytest.approx(sum(sizes.values()), abs=0.4)
    assert reserve > 0


def count_tensor_bytes(root, visited):
    """Sum the tensor storages that `root` references. `visited` holds the objects of earlier calls, to skip them."""
    total, stack = 0, [root]
    while stack:
        item = stack.pop()
        if id(item) in visited or isinstance(item, type | ModuleType | FunctionType):
            continue
        visited[id(item)] = item
        if isinstance(item, torch.Tensor):
            stack.append(item.untyped_storage())
        elif isinstance(item, torch.UntypedStorage):
            total += item.nbytes()
        else:
            stack += gc.get_referents(item)
    return total


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target(write_model(tmp_path_factory.mktemp("target"), num_hidden_layers=LAYER_COUNT))


@pytest.mark.parametrize("slot_count", [1, 64])
@pytest.mark.parametrize(
    "case",
    [
        *("medusa-original", "medusa-heads_only", "redrafter-rnn", "redrafter-summed", "eagle-first", "eagle-third"),
        *("eagle-speculators", "dflash-original", "draft_model", "recall", "eagle_and_recall"),
    ],
)
def test_plan_matches_the_allocated_bytes(target, tiny, tmp_path, case, slot_count):
    """The torch back end allocates each tensor separately and without padding, so the bytes can be counted exactly."""
    if case == "draft_model":
        overrides = ["mode=external", f"drafter.path={tiny}"]
    elif case == "recall":
        overrides = ["mode=recall", "drafter.memory=request"]
    elif case == "eagle_and_recall":
        overrides = write_head(tmp_path, target, "eagle-third")[0][1:]
    else:
        overrides = write_head(tmp_path, target, case)[0]
    settings = "runtime.backend=torch", f"runtime.max_batch={slot_count}", "tree=dynamic", "cache.keep_mb=1"
    job = make_job(target.directory, *overrides, *settings)
    usage = job.memory_planner.estimate_usage(job.plan)
    pipeline = job.build_pipeline()
    pipeline.generate_all(Request(token_ids=random_tokens(5, seed), max_new_tokens=4) for seed in range(2))

    runner, visited = pipeline.engine.runner, {}
    expected_weight_bytes = count_model_bytes(job.target.spec, torch.float32, UNQUANTIZED)
    assert count_tensor_bytes(job.model, visited) == pytest.approx(expected_weight_bytes, rel=0.02)
    assert count_tensor_bytes([group.pool for group in runner.cache.groups], visited) == usage.cache
    batch_bytes = count_tensor_bytes(runner.batch, visited)
    # A draft model concatenates the logits of a level that takes several passes, and frees the copies afterwards.
    transient_bytes = 2 * 640 * VOCABULARY * 4 if (case, slot_count) == ("draft_model", 64) else 0
    assert count_tensor_bytes(job.stages.drafter, visited) + transient_bytes == pytest.approx(usage.drafter, rel=0.1)
    assert batch_bytes + count_tensor_bytes(pipeline, visited) == pytest.approx(usage.buffers, rel=0.1)


def test_head_buffers_do_not_grow_with_the_expanded_tree(target, tmp_path):
    head_overrides, _ = write_head(tmp_path, target, "dflash-original")
    settings = "runtime.backend=torch", "runtime.max_batch=64", "tree=dynamic", "tree.max_nodes=47", "tree.max_depth=47"
    pipeline = make_pipeline(target.directory, "mode=auto", head_overrides[1], *settings)
    assert pipeline.stages.tree.expanded_node_count == 471
    assert get_draft_head(pipeline).workspace.max_rows == 64 * 5  # one block per slot


def test_auto_drops_a_preset_head_that_does_not_fit(target, tmp_path, monkeypatch):
    write_head(tmp_path, target, "eagle-third")
    monkeypatch.setitem(catalog.PRESETS, target.directory.name, {"eagle": str(tmp_path)})
    recall_job = make_job(target.directory, "mode=recall", "cache.max_length=256", "cache.reuse=false")
    required_bytes = count_model_bytes(recall_job.target.spec, torch.float32, UNQUANTIZED) + get_total_bytes(recall_job)
    for free_bytes, expected_name in (2 * required_bytes, "eagle+recall"), (required_bytes + 1000, "recall"):
        set_free_memory(monkeypatch, free_bytes)
        job = make_job(target.directory, "cache.max_length=256", "cache.reuse=false")
        assert (job.plan.capacity, job.stages.drafter.name) == (256, expected_name)


@needs_triton
def test_triton_workspace_bounds_cover_the_partial_sums():
    from specpipe_kernels.triton_ops.linear import count_splits
    from specpipe_kernels.triton_ops.workspace import count_attention_bytes, count_split_k_bytes

    assert count_attention_bytes(4096, 32, 128) == 1024 * 32 * 16 * (128 + 2) * 4
    for output_count, input_count in (4096, 14336), (6144, 4096), (2048, 8192), (16000, 4096):
        partial_bytes = 4 * 64 * output_count * count_splits(output_count, input_count)
        assert partial_bytes <= count_split_k_bytes(64) <= 2 * partial_bytes


@pytest.mark.parametrize("backend_name", ["numba", "torch"])
def test_expected_weight_bytes_match_the_loaded_matrices(tmp_path, backend_name):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 64, "num_attention_heads": 8}
    job = make_job(write_model(tmp_path, **sizes), "runtime.dtype=bfloat16", f"runtime.backend={backend_name}")
    model = job.model
    matrices = model.embedding, model.lm_head, *(matrix for layer in model.layers for matrix in layer.matrices)
    assert job.model_loader.weight_bytes == pytest.approx(sum(matrix.data.nbytes for matrix in matrices), rel=0.05)
