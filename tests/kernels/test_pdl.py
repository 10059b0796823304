"""Programmatic dependent launch changes no bit. Without a GPU, tests/interpreter.py checks its ordering rules."""

import pytest
import torch

from specpipe import Request
from support import GPU, make_job, needs_gpu, random_tokens, tokens_of, write_model

EAGLE = "mode=eagle drafter.path=random:eagle tree=dynamic tree.max_depth=4 tree.max_nodes=30"


@needs_gpu
@pytest.mark.skipif(GPU and torch.cuda.get_device_capability() < (9, 0), reason="PDL needs compute capability 9.0")
@pytest.mark.parametrize(
    "setting", ["mode=none", f"{EAGLE} verifier=scripted", "mode=recall tree=dynamic runtime.max_batch=6"]
)
def test_pdl_gives_the_same_kv_cache_under_contention(tmp_path, monkeypatch, setting):
    """Every layer's keys and values depend on every bit before them. A second stream perturbs the kernels' timing."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 64, "num_attention_heads": 32}
    sizes |= {"num_key_value_heads": 8, "num_hidden_layers": 3, "max_position_embeddings": 4096}
    job = make_job(
        write_model(tmp_path, **sizes, initializer_range=0.02),
        *f"{setting} runtime.backend=triton runtime.dtype=bfloat16 cache=contiguous".split(),
    )
    requests = [
        Request(token_ids=random_tokens(90 + 410 * i, seed=i), logits={"temperature": 1.0}, seed=i) for i in range(6)
    ]
    noise, noise_stream, outcomes = torch.empty(1 << 24, device=job.model.backend.device), torch.cuda.Stream(), []
    for use_pdl in False, True:
        monkeypatch.setattr("specpipe_kernels.triton_ops.launch.Kernel.use_pdl", use_pdl)
        pipeline = job.build_pipeline(job.build_stages())
        streams = [pipeline.stream(request, max_new_tokens=600) for request in requests]
        while not all(stream.finished for stream in streams):
            with torch.cuda.stream(noise_stream):
                noise[: len(noise) >> len(streams[-1].result.token_ids) % 8].normal_()
            pipeline.step()
        outcomes.append((tokens_of(stream.result for stream in streams), pipeline.engine.runner.cache.groups[0].parts))
    (expected_tokens, expected_pools), (tokens, pools) = outcomes
    assert tokens == expected_tokens
    assert all(torch.equal(*pair) for pair in zip(pools, expected_pools, strict=True))
