"""The memory plan against a process's peak memory, with a workload that fills the KV cache.

python benchmarks/memory.py [override ...]

With overrides it measures that config; without, each of CONFIGS in a process of its own. On a CPU the peak is resident
memory, and the prediction includes the imported libraries as measured before weights load. On a GPU the peak is that of
torch's allocator. Run it twice: the first start also compiles kernels and packs weights.
"""

import random
import resource
import subprocess
import sys

import psutil
import torch

from specpipe import Request
from specpipe.config.compose import compose
from specpipe.config.job import Job

MODEL = "model=smollm2-135m"
BATCHES = "runtime.max_batch=1 cache.max_length=512", "runtime.max_batch=64 cache.max_length=256"
CONFIGS = [f"{MODEL} {mode} {batch}" for mode in ("mode=none", "mode=eagle tree=chain") for batch in BATCHES]
CONFIGS += [f"model=smollm2-360m mode=dflash tree=chain {batch}" for batch in BATCHES]
NEW_TOKEN_COUNT = 4


def measure_config(overrides: list[str]) -> None:
    job = Job(compose(["cache=contiguous", f"max_new_tokens={NEW_TOKEN_COUNT}", *overrides]))
    plan, spec, rng = job.plan, job.target.spec, random.Random(0)
    usage = job.memory_planner.estimate_usage(plan)
    planned_bytes = job.model_loader.weight_bytes + usage.total_bytes
    job.config.runtime.load_backend(spec.stored_dtype)  # imports the back end
    library_bytes = psutil.Process().memory_info().rss
    pipeline = job.build_pipeline()
    # With `cache=contiguous`, every slot gets its own copy of the shared prompt.
    prompt = rng.choices(range(spec.vocab_size), k=plan.capacity - 4 * NEW_TOKEN_COUNT)
    pipeline.generate_all(Request(token_ids=prompt) for _ in range(plan.slot_count))
    if job.memory_budget.device.type == "cuda":
        peak_bytes, library_bytes = torch.cuda.max_memory_allocated(), 0
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    predicted_bytes = planned_bytes + library_bytes
    print(
        f"{' '.join(overrides)}: predicted {predicted_bytes / 1e6:,.0f} MB, peak {peak_bytes / 1e6:,.0f} MB "
        f"({predicted_bytes / peak_bytes - 1:+.1%}); libraries {library_bytes / 1e6:,.0f} MB;",
        ", ".join(f"{name} {size / 1e6:,.0f}" for name, size in usage._asdict().items()),
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_config(sys.argv[1:])
    else:
        for config in CONFIGS:
            subprocess.run([sys.executable, __file__, *config.split()], check=True)
