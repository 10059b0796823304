"""`mode=auto` against `mode=none` in continuous batches, alternating pass by pass so that drift hits both alike.

python benchmarks/batches.py PROMPTS.jsonl COUNT BATCH...
"""

import sys
from pathlib import Path

from comparison import read_first_turns

from specpipe.api.generation import Generation
from specpipe.config.compose import compose
from specpipe.config.job import Job
from specpipe.output.metrics import summarise_results


def count_output_tokens(generations: list[Generation]) -> int:
    return sum(len(generation.result.token_ids) for generation in generations)


def compare_modes(prompts: list[str], batch: int) -> None:
    settings = f"runtime.max_batch={batch}", "max_new_tokens=128"
    pipelines = [Job(compose([f"mode={mode}", *settings])).build_pipeline() for mode in ("none", "auto")]
    queues = {pipeline: [pipeline.stream(prompt) for prompt in prompts] for pipeline in pipelines}
    while busy := [pipeline for pipeline, queue in queues.items() if not all(entry.finished for entry in queue)]:
        min(busy, key=lambda pipeline: count_output_tokens(queues[pipeline])).step()
    results = [[generation.result for generation in queue] for queue in queues.values()]
    baseline, auto = (summarise_results(mode_results)["decode_tokens_per_second"] for mode_results in results)
    identical_count = sum(expected.token_ids == actual.token_ids for expected, actual in zip(*results, strict=True))
    print(
        f"batch {batch}: {baseline:.1f} and {auto:.1f} tokens/s, {auto / baseline:.3f}x, "
        f"identical {identical_count}/{len(prompts)}"
    )


if __name__ == "__main__":
    texts = [text for text, _ in read_first_turns(Path(sys.argv[1]))[: int(sys.argv[2])]]
    for size in sys.argv[3:]:
        compare_modes(texts, int(size))
