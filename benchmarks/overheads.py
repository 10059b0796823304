"""The per-round overhead of drafters and the logits chain, and throughput at very high and zero acceptance.

python benchmarks/overheads.py [drafters] [chain] [edit] [random]
"""

import colorsys
import inspect
import random
import sys
from pathlib import Path

from specpipe import Result
from specpipe.api.pipeline import Pipeline
from specpipe.config.compose import compose
from specpipe.config.job import Job

TABLE_MODES = ("recall", "token_recycling", "suffix", "prompt_lookup", "ngram_mod")
SOURCE = Path(__file__).parents[1] / "specpipe"
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.05}
FULL_CHAIN = SAMPLING | {
    **{"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "logit_bias": {500: -2.0}},
    **{"bad_words": ["delve", "in conclusion"], "min_new_tokens": 100, "ignore_eos": True},
    "repetition_ngram": {"size": 16, "threshold": 4},
}
PERSON = {"name": "string", "age": "integer", "city": "string", "occupation": "string", "is_married": "boolean"}
SCHEMA = {
    "type": "array",
    "minItems": 4,
    "items": {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in PERSON.items()},
        "required": list(PERSON),
        "additionalProperties": False,
    },
}
BASE_JOB = Job(compose(["max_new_tokens=100", "seed=0", "cache.reuse=false"]))


def build_pipeline(mode: str) -> Pipeline:
    """Build a pipeline for `mode` that shares the weights of `BASE_JOB`."""
    job = Job(compose([f"mode={mode}"]))
    return BASE_JOB.build_pipeline(job.stages)


def format_stage_time(result: Result, *stages: str) -> str:
    seconds = sum(result.stage_seconds[stage] for stage in stages)
    return f"{1e3 * seconds / result.rounds:.2f} ms, {100 * seconds / result.decode_seconds:.1f}% of a round"


def compute_throughput(*results: Result) -> float:
    return sum(len(result.token_ids) - 1 for result in results) / sum(result.decode_seconds for result in results)


def measure_drafters() -> None:
    code = "\n".join(path.read_text() for path in sorted(SOURCE.rglob("*.py")))
    long_prompt = BASE_JOB.target.tokenizer.encode_fragment(code)[:8000]
    for mode in "recall", "suffix", "ngram_mod":  # the other two are presets of these
        pipeline = build_pipeline(mode)
        short, long = pipeline.generate("Explain how tides work."), pipeline.generate(token_ids=long_prompt)
        print(
            f"{mode}: {format_stage_time(short, 'draft', 'learn')}; "
            f"at 8,000 tokens {format_stage_time(long, 'draft', 'learn')}"
        )


def measure_logits_chain() -> None:
    pipeline, prompt = build_pipeline("auto"), "Invent four people and describe them as JSON."
    for name, logits in (
        ("greedy", {}),
        ("sampling", SAMPLING),
        ("full chain", FULL_CHAIN),
        ("schema", {"json_schema": SCHEMA}),
    ):
        pipeline.generate("Hi", logits=logits, max_new_tokens=100)  # compiles what this setting needs
        pipeline.forget()
        result = pipeline.generate(prompt, logits=logits)
        print(
            f"{name}: verify {format_stage_time(result, 'verify')}; draft {format_stage_time(result, 'draft')}; "
            f"{compute_throughput(result):.1f} tokens/s"
        )


def measure_code_edit() -> None:
    source = "\n".join(inspect.getsource(colorsys).splitlines()[26:126])
    prompt = f"Rename ONE_THIRD to THIRD in this file, and return the whole file.\n\n```python\n{source}\n```"
    pipelines = [build_pipeline(mode) for mode in ("none", "auto")]
    # Prefill the start of the output; otherwise a model this small describes the file instead.
    tokens = pipelines[0].create_generation(prompt).request.prompt + BASE_JOB.target.tokenizer.encode_fragment(
        "```python\n"
    )
    baseline, auto = (pipeline.generate(token_ids=tokens, max_new_tokens=1500) for pipeline in pipelines)
    print(
        f"edit: {compute_throughput(baseline):.1f} and {compute_throughput(auto):.1f} tokens/s, "
        f"{compute_throughput(auto) / compute_throughput(baseline):.2f}x, ",
        end="",
    )
    print(f"{len(auto.token_ids)} tokens in {auto.rounds} rounds, identical: {baseline.token_ids == auto.token_ids}")


def measure_random_tokens() -> None:
    """Random prompts at a temperature that makes the output random too: no draft can be right."""
    pipelines = {mode: build_pipeline(mode) for mode in ("none", *TABLE_MODES, "external")}
    results: dict[str, list[Result]] = {mode: [] for mode in pipelines}
    for seed in range(6):
        prompt = random.Random(seed).choices(range(100, BASE_JOB.target.spec.vocab_size), k=32)
        for mode, pipeline in pipelines.items():
            results[mode].append(
                pipeline.generate(token_ids=prompt, seed=seed, logits={"temperature": 5.0, "ignore_eos": True})
            )
    print(
        "random:",
        ", ".join(
            f"{mode} {compute_throughput(*mode_results) / compute_throughput(*results['none']):.3f}x"
            for mode, mode_results in results.items()
        ),
    )


if __name__ == "__main__":
    measurements = {
        "drafters": measure_drafters,
        "chain": measure_logits_chain,
        "edit": measure_code_edit,
        "random": measure_random_tokens,
    }
    for name in sys.argv[1:] or measurements:
        measurements[name]()
