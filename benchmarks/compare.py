"""Time specpipe, the CPU reference engine and transformers on the same prompts, interleaved by prompt or batch.

Each engine option may be given several times. "Same" counts outputs equal to those of the first
engine of the same kind. docs/benchmarks.md has the commands behind the published results.
"""

from contextlib import ExitStack
from pathlib import Path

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

from specpipe.output.metrics import format_number, has_repetition_loop

MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


def print_report(timings: dict[str, list[Timing]], prompt_tokens: int, groups: list[str]) -> None:
    names = list(dict.fromkeys(groups))
    print_row(["engine", "decode", "prompt", "end to end", "tokens per round", "same", "loop", *names], is_heading=True)
    for name, engine_timings in timings.items():
        first = next(timings[other] for other in timings if other.split()[0] == name.split()[0])
        tokens, prefill = (
            sum(len(timing.token_ids) for timing in engine_timings),
            sum(timing.prefill_seconds for timing in engine_timings),
        )
        identical_count = sum(a.token_ids == b.token_ids for a, b in zip(engine_timings, first, strict=True))
        cells = [
            name,
            format_number(compute_decode_throughput(engine_timings)),
            format_number(prompt_tokens / prefill, 0),
            format_number(tokens / (prefill + sum(timing.decode_seconds for timing in engine_timings))),
            format_number(compute_tokens_per_round(engine_timings), 2),
            f"{identical_count}/{len(engine_timings)}",
            "n/a"
            if name.startswith("reference")
            else str(sum(has_repetition_loop(timing.token_ids) for timing in engine_timings)),
            *(
                format_number(
                    compute_decode_throughput(
                        [
                            timing
                            for timing, prompt_group in zip(engine_timings, groups, strict=True)
                            if prompt_group == group
                        ]
                    )
                )
                for group in names
            ),
        ]
        print_row(cells)


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--batch", type=int, default=1, help="batch size; an incomplete last batch is dropped")
    parser.add_argument("--longest", type=int, help="maximum prompt length in tokens")
    parser.add_argument("--every", type=int, default=1, help="use every Nth prompt")
    parser.add_argument("--output", type=Path, help="JSONL of every timing, written incrementally")
    arguments = parser.parse_args()
    encode, batch = load_prompt_encoder(arguments.model), arguments.batch
    lines = [(encode(text), category) for text, category in read_first_turns(arguments.prompts)[:: arguments.every]]
    lines = [line for line in lines if len(line[0]) <= (arguments.longest or len(line[0]))]
    if not (lines := lines[: len(lines) - len(lines) % batch]):
        raise SystemExit(f"fewer than {batch} prompts are left")
    prompts, groups = [ids for ids, _ in lines], ["mt_bench" if name in MT_BENCH else name for _, name in lines]
    with ExitStack() as stack:
        engines = start_engines(arguments, batch, max(map(len, prompts)), stack)
        timings_file = stack.enter_context(arguments.output.open("w")) if arguments.output else None
        timings = run_comparison(engines, prompts, batch, arguments.max_new_tokens, timings_file=timings_file)
    print_report(timings, sum(map(len, prompts)), groups)


if __name__ == "__main__":
    main()
