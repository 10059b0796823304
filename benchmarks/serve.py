"""Time HTTP servers under one streaming client, with a fixed number of concurrent requests.

The servers take turns on groups of prompts, and no server sees a prompt twice. `--python` adds specpipe without HTTP.
"""

import http.client
import json
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from comparison import COOLDOWN_SECONDS, build_argument_parser, load_prompt_encoder, print_row, read_first_turns
from engines import ReferenceEngine, list_shared_overrides

import specpipe


class Answer(NamedTuple):
    token_count: int
    first_token_seconds: float


def start_specpipe(overrides: list[str], stack: ExitStack) -> str:
    """Return the server's host and port."""
    command = [sys.executable, str(Path(__file__).parents[1] / "run.py"), "task=serve", "task.port=0", *overrides]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    for line in process.stderr:
        if match := re.search("http://(.*)/v1", line):
            return match[1]
        print(line, end="", file=sys.stderr)
    raise SystemExit(f"specpipe did not start with {overrides}")


def request_answer(address: str, max_tokens: int, prompt: list[int]) -> Answer:
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    start, first_token_seconds, token_count = time.perf_counter(), None, None
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                first_token_seconds = first_token_seconds or time.perf_counter() - start
                token_count = (json.loads(line[6:]).get("usage") or {}).get("completion_tokens", token_count)
    if token_count is None:
        raise SystemExit(f"the server at {address} sent no usage")
    return Answer(token_count, first_token_seconds)


def run_over_http(address: str, max_tokens: int, prompts: list[list[int]], concurrency: int) -> list[Answer]:
    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(partial(request_answer, address, max_tokens), prompts))


def run_in_python(pipeline, max_tokens: int, prompts: list[list[int]], _concurrency: int) -> list[Answer]:
    results = pipeline.generate_all([specpipe.Request(token_ids=ids) for ids in prompts], max_new_tokens=max_tokens)
    return [Answer(len(result.token_ids), result.first_token_seconds) for result in results]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--python", action="append", default=[], metavar="OVERRIDES", help="time generate_all too")
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--group", type=int, default=1, help="prompts per client in each turn of a server")
    parser.add_argument("--longest", type=int, help="maximum prompt length in tokens")
    parser.add_argument("--every", type=int, default=1, help="use every Nth prompt")
    arguments = parser.parse_args()
    encode, concurrency, max_tokens = (
        load_prompt_encoder(arguments.model),
        arguments.concurrency,
        arguments.max_new_tokens,
    )
    prompts = [encode(text) for text, _ in read_first_turns(arguments.prompts)[:: arguments.every]]
    prompts = [prompt for prompt in prompts if len(prompt) <= (arguments.longest or len(prompt))]
    if not (group_count := len(prompts) // (concurrency * arguments.group)):
        raise SystemExit(f"fewer than {concurrency * arguments.group} prompts are left")
    shared, runners = list_shared_overrides(arguments.model, arguments.threads), {}
    with ExitStack() as stack:
        for overrides in arguments.specpipe:
            address = start_specpipe([*shared, *shlex.split(overrides)], stack)
            runners[f"specpipe {overrides}"] = partial(run_over_http, address, max_tokens)
        for overrides in arguments.python:
            pipeline = specpipe.load(*shared, f"runtime.max_batch={concurrency}", *shlex.split(overrides))
            runners[f"generate_all {overrides}"] = partial(run_in_python, pipeline, max_tokens)
        for flags in arguments.reference:
            max_length = max(map(len, prompts)) + max_tokens
            engine = ReferenceEngine(
                arguments.server, arguments.gguf, arguments.threads, concurrency, max_length, flags
            )
            stack.callback(engine.process.kill)
            runners[f"reference {flags}"] = partial(run_over_http, engine.url.removeprefix("http://"), max_tokens)
        names, answers, seconds = list(runners), {name: [] for name in runners}, dict.fromkeys(runners, 0.0)
        for run_group in runners.values():  # warm up on tokens that no prompt holds in this order
            run_group([list(range(200, 240))], 1)
        for index in range(group_count):
            group = prompts[index::group_count][: concurrency * arguments.group]  # a mix of the file's categories
            for name in names[index % len(names) :] + names[: index % len(names)]:
                time.sleep(COOLDOWN_SECONDS)
                start = time.perf_counter()
                answers[name] += runners[name](group, concurrency)
                seconds[name] += time.perf_counter() - start
    print_row(["engine", "requests", "output tokens/s", "median TTFT, s", "p99 TTFT, s"], is_heading=True)
    for name in names:
        token_counts, first_token_seconds = zip(*answers[name], strict=True)
        percentiles = (f"{value:.3f}" for value in np.percentile(first_token_seconds, [50, 99]))
        print_row([name, str(len(token_counts)), f"{sum(token_counts) / seconds[name]:.1f}", *percentiles])


if __name__ == "__main__":
    main()
