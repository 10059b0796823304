"""The presets with random weights, and the script that times them."""

import re
import subprocess
import sys

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from specpipe import UserError
from specpipe.model.info import ModelInfo
from specpipe.model.loader.random import CONFIGS
from support import FAMILIES, ROOT, make_job, make_pipeline, read_lines


@pytest.fixture
def small_presets(monkeypatch):
    for name, config in CONFIGS.items():
        sizes = FAMILIES[config["model_type"]] | {"vocab_size": 300, "max_position_embeddings": 2048}
        monkeypatch.setitem(CONFIGS, name, config | sizes)


@pytest.mark.parametrize(
    ("name", "billions"), [("llama-3.2-1b", 1.236), ("llama-3.1-8b", 8.03), ("recurrentgemma-2b", 2.68)]
)
def test_a_preset_has_the_size_of_the_real_model(name, billions):
    with torch.device("meta"):
        expected_count = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIGS[name])).num_parameters()
    assert ModelInfo(f"random:{name}").spec.parameter_count == pytest.approx(expected_count, rel=1e-3)
    assert expected_count == pytest.approx(billions * 1e9, rel=2e-3)


@pytest.mark.parametrize("mode", ["eagle", "medusa"])
@pytest.mark.parametrize("name", ["llama-3.2-1b", "recurrentgemma-2b"])
def test_a_preset_accepts_text_and_has_random_draft_heads(small_presets, name, mode):
    baseline, speculative = (
        make_pipeline(f"random:{name}", *overrides, "logits=sample", "seed=0").generate("Hi!", max_new_tokens=20)
        for overrides in (["mode=none"], [f"mode={mode}", "tree=chain"])
    )
    assert (speculative.token_ids, speculative.prompt_tokens, speculative.drafted > 0) == (baseline.token_ids, 3, True)
    assert len(set(baseline.token_ids)) > 5


def test_an_unknown_name_is_rejected_with_the_valid_names(tiny):
    with pytest.raises(UserError, match=r"random:llama-3\.1-8b"):
        ModelInfo("random:llama")
    with pytest.raises(UserError, match="random:medusa, random:eagle"):
        _ = make_job(tiny, "drafter.path=random:dflash").target


def test_running_out_of_memory_names_the_sizes_and_the_sweep_continues(command, monkeypatch, tmp_path):
    def allocate(plan, backend):
        if plan.slot_count > 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity")
        return plan.policy.cache_type(plan, backend)

    monkeypatch.setattr("specpipe.cache.CachePlan.allocate_cache", allocate)
    code, _, stderr = command("prompt=a", "runtime.max_batch=2")
    assert (code, "Traceback" in stderr) == (1, False)
    assert re.search(r"at a request for 2.50 GiB, with [\d.,]+ GB free. The weights take .* batch of 2", stderr)
    command("-m", "prompt=a", "runtime.max_batch=2,1", "output_dir=out")
    assert "ran out of memory" in yaml.safe_load((tmp_path / "out/0/error.json").read_text())["error"]
    assert (tmp_path / "out/1/metrics.json").exists()


@pytest.mark.slow
def test_the_gpu_script_continues_after_a_failed_step_and_stores_every_result(tiny_of, tmp_path):
    models = f"--small={tmp_path / 'missing'}", f"--large={tiny_of('llama')}", f"--griffin={tiny_of('recurrent_gemma')}"
    sizes = "--context=20", "--long-context=90", "--batch-context=20", "--batch-sizes=2", "--rounds=4"
    steps = "--steps", "transformers", "large", "griffin"
    command = sys.executable, ROOT / "benchmarks/gpu.py", "--device=cpu", f"--output-directory={tmp_path}"
    process = subprocess.run([*command, *models, *sizes, *steps], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "failed steps: transformers\n")
    failed, *results = read_lines(tmp_path / "results.jsonl")
    assert "missing" in failed["error"]
    assert len(results) == 2 + 11 + 2
    assert all(result["value"] > 0 and f"| {result['name']} |" in process.stdout for result in results)
