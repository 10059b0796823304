"""Benchmark one model over context lengths, greedy and sampled decoding, and batch sizes 1 and 16.

Each row compares the first --specpipe with the fastest other engine and with the CPU's roofline for autoregressive
decode and for prefill. Short prompts come from the file, each used in one cell. Long ones concatenate its longest.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import cycle, islice

from comparison import (
    build_argument_parser,
    compute_decode_throughput,
    compute_tokens_per_round,
    load_prompt_encoder,
    print_row,
    read_first_turns,
    run_comparison,
    start_engines,
)
from engines import Timing
from limits import measure_roofline

from specpipe.output.metrics import compute_ratio, format_number, has_repetition_loop

SHORT_PROMPT_LENGTH, BATCH, TEMPERATURE = 100, 16, 0.8
QUESTION = "\n\nDescribe each of these texts in turn, in your own words."


def build_long_prompt(texts: Iterator[str], encode: Callable[[str], list[int]], length: int) -> list[int]:
    text = ""
    while len(encode(text)) < length:
        text += next(texts) + "\n\n"
    ids, suffix_length = encode(text + QUESTION), len(encode(QUESTION))
    return ids[: length - suffix_length] + ids[-suffix_length:]


def format_comparison(speeds: dict[str, float | None]) -> list[str]:
    specpipe_result, *others = (speed or 0 for speed in speeds.values())
    return [
        format_number(specpipe_result, 0),
        format_number(max(others), 0),
        format_number(compute_ratio(specpipe_result, max(others)), 2),
    ]


def format_cells(timings: dict[str, list[Timing]], prompt_tokens: int) -> list[str]:
    specpipe_result = next(iter(timings.values()))
    prefill_speeds = {
        name: compute_ratio(prompt_tokens, sum(timing.prefill_seconds for timing in engine_timings))
        for name, engine_timings in timings.items()
    }
    return [
        *format_comparison(
            {name: compute_decode_throughput(engine_timings) for name, engine_timings in timings.items()}
        ),
        *format_comparison(prefill_speeds),
        format_number(compute_tokens_per_round(specpipe_result), 2),
        f"{sum(has_repetition_loop(timing.token_ids) for timing in specpipe_result)} of {len(specpipe_result)}",
    ]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--contexts", type=int, nargs="*", default=[1000, 8000], help="besides the short one")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, BATCH], help="a batch gets short prompts only")
    parser.add_argument("--repeats", type=int, default=4, help="short prompts for a cell at batch 1")
    arguments = parser.parse_args()
    if not arguments.specpipe or len(arguments.specpipe + arguments.reference + arguments.transformers) < 2:
        parser.error("name one --specpipe and at least one more engine")
    encode, texts = load_prompt_encoder(arguments.model), [text for text, _ in read_first_turns(arguments.prompts)]
    texts = sorted(texts, key=lambda text: abs(len(encode(text)) - SHORT_PROMPT_LENGTH))
    short_prompts, long_texts = cycle(map(encode, texts)), cycle(reversed(texts))
    headings = (
        "decode",
        "reference",
        "ratio",
        "prompt",
        "reference",
        "ratio",
        "tokens per round",
        "loop",
        "decode limit",
        "prompt limit",
    )
    print_row(["context", "batch", "temperature", *headings], is_heading=True)
    for batch in arguments.batches:
        cases = [
            (SHORT_PROMPT_LENGTH, temperature, list(islice(short_prompts, max(batch, arguments.repeats))))
            for temperature in (0, TEMPERATURE)
        ]
        cases += [
            (length, 0, [build_long_prompt(long_texts, encode, length)]) for length in arguments.contexts if batch == 1
        ]
        with ExitStack() as stack:
            engines = start_engines(arguments, batch, max(len(ids) for *_, case in cases for ids in case), stack)
            for context, temperature, prompts in cases:
                timings = run_comparison(engines, prompts, batch, arguments.max_new_tokens, temperature)
                roofline = [
                    format_number(speed, 0)
                    for speed in measure_roofline(next(iter(engines.values())).pipeline.model, batch, context)
                ]
                print_row(
                    [
                        *map(str, (context, batch, temperature)),
                        *format_cells(timings, sum(map(len, prompts))),
                        *roofline,
                    ]
                )
        del engines


if __name__ == "__main__":
    main()
