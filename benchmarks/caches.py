"""TTFT with prefix caching, and the memory growth of a long Griffin generation.

python benchmarks/caches.py [prefix] [griffin]
"""

import random
import sys
import tempfile

import psutil
from transformers import RecurrentGemmaConfig, RecurrentGemmaForCausalLM

import specpipe
from specpipe.config.compose import compose
from specpipe.config.job import Job

WINDOW = 2048


def measure_prefix_caching() -> None:
    """Two requests share 2,000 tokens, and each adds 20 of its own."""
    for policy in "paged", "contiguous":
        pipeline, rng = specpipe.load(f"cache={policy}", "max_new_tokens=8"), random.Random(0)
        shared = rng.choices(range(100, 40_000), k=2000)
        cold, warm = (pipeline.generate(token_ids=shared + rng.choices(range(100, 900), k=20)) for _ in range(2))
        first, second = cold.first_token_seconds, warm.first_token_seconds
        print(f"{policy}: first token after {first:.2f} s, then {second:.3f} s: {first / second:.0f}x sooner")


def measure_griffin_memory() -> None:
    """Random weights, with RecurrentGemma-2B's layers, window and key size, so that its cache is as large."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 1, "vocab_size": 1000}
    config = RecurrentGemmaConfig(**sizes, attention_window_size=WINDOW, eos_token_id=None)
    with tempfile.TemporaryDirectory() as directory:
        RecurrentGemmaForCausalLM(config).bfloat16().save_pretrained(directory)
        for policy in "paged", "window", "contiguous":
            pipeline = Job(
                compose([f"model.path={directory}", f"cache={policy}", "logits=sample", "seed=0"])
            ).build_pipeline()
            stream, resident = pipeline.stream(token_ids=[1], max_new_tokens=11 * WINDOW), []
            for windows in 2, 10:
                while len(stream.result.token_ids) < windows * WINDOW:
                    pipeline.step()
                resident.append(psutil.Process().memory_info().rss / 1e6)
            print(f"{policy}: {resident[1] - resident[0]:+.1f} MB between 2 and 10 windows of output")


if __name__ == "__main__":
    measurements = {"prefix": measure_prefix_caching, "griffin": measure_griffin_memory}
    for name in sys.argv[1:] or measurements:
        measurements[name]()
