"""Shared by compare.py and matrix.py: engine options, prompt loading, and interleaved timing."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from engines import ReferenceEngine, Specpipe, Timing, Transformers
from transformers import AutoTokenizer

from specpipe.output.metrics import compute_ratio

COOLDOWN_SECONDS = 0.2  # lets the previous engine's threads stop spinning
Engines = dict[str, Specpipe | ReferenceEngine | Transformers]


def build_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("prompts", type=Path, help="JSONL with `turns` or `prompt`, and `category`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--specpipe", action="append", default=[], metavar="OVERRIDES")
    parser.add_argument("--reference", action="append", default=[], metavar="FLAGS", help="write --reference='-rtr'")
    parser.add_argument("--transformers", action="append", default=[], metavar="plain|lookup|ASSISTANT")
    parser.add_argument("--server", help="the reference engine's llama-server")
    parser.add_argument("--gguf", help="the same weights for the reference engine")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    return parser


def read_first_turns(path: Path) -> list[tuple[str, str]]:
    """Return the first turn and the category of each prompt."""
    lines = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    return [(line.get("prompt") or line["turns"][0], line.get("category", "all")) for line in lines]


def load_prompt_encoder(model: str) -> Callable[[str], list[int]]:
    """Return a function that tokenizes a user message, with the model's chat template if it has one."""
    tokenizer = AutoTokenizer.from_pretrained(model, model_max_length=sys.maxsize)
    if not tokenizer.chat_template:
        return tokenizer.encode
    options = {"add_generation_prompt": True, "return_dict": False}
    return lambda text: tokenizer.apply_chat_template([{"role": "user", "content": text}], **options)


def start_engines(arguments: argparse.Namespace, batch: int, max_prompt_length: int, stack: ExitStack) -> Engines:
    if arguments.reference and not (arguments.server and arguments.gguf):
        raise SystemExit("--reference needs --server and --gguf")
    engines: Engines = {}
    for overrides in arguments.specpipe:
        engines[f"specpipe {overrides}"] = Specpipe(arguments.model, arguments.threads, batch, overrides)
    for flags in (
        flags for flags in arguments.reference if batch == 1 or "--spec-type" not in flags
    ):  # llama-server exits otherwise
        max_length = max_prompt_length + arguments.max_new_tokens
        engines[f"reference {flags}"] = reference = ReferenceEngine(
            arguments.server, arguments.gguf, arguments.threads, batch, max_length, flags
        )
        stack.callback(reference.process.kill)
    for variant in arguments.transformers:
        engines[f"transformers {variant}"] = Transformers(arguments.model, arguments.threads, variant)
    for engine in engines.values():
        for temperature in 0, 1:  # warm up on tokens that no prompt holds in this order
            engine.generate([list(range(300, 340))], 4, temperature)
    return engines


def run_comparison(
    engines: Engines,
    prompts: list[list[int]],
    batch: int,
    max_new_tokens: int,
    temperature: float = 0,
    timings_file: TextIO | None = None,
) -> dict[str, list[Timing]]:
    """Run each batch on every engine, in rotating order. Each timing is appended to `timings_file`."""
    names, timings = list(engines), {name: [] for name in engines}
    for batch_index, start in enumerate(range(0, len(prompts), batch)):
        for name in names[batch_index % len(names) :] + names[: batch_index % len(names)]:
            time.sleep(COOLDOWN_SECONDS)
            timings[name] += engines[name].generate(prompts[start : start + batch], max_new_tokens, temperature)
            for index, timing in enumerate(timings[name][start:], start) if timings_file else ():
                print(json.dumps({"engine": name, "prompt": index} | timing._asdict()), file=timings_file, flush=True)
        print(f"[{start + batch}/{len(prompts)}]", file=sys.stderr)
    return timings


def compute_decode_throughput(timings: list[Timing]) -> float | None:
    return compute_ratio(
        sum(len(timing.token_ids) - 1 for timing in timings), sum(timing.decode_seconds for timing in timings)
    )


def compute_tokens_per_round(timings: list[Timing]) -> float | None:
    return compute_ratio(
        sum(len(timing.token_ids) - 1 for timing in timings), sum(timing.rounds or 0 for timing in timings)
    )


def print_row(cells: list[str], is_heading: bool = False) -> None:
    print("| " + " | ".join(cells) + " |" + ("\n" + "|---" * len(cells) + "|") * is_heading, flush=True)
