"""Start-up times against `import torch`, and decode speed with cached weights against freshly packed ones.

python benchmarks/startup.py first|warm|decode [--repeats N] [--baseline CHECKOUT] [OVERRIDE ...]

The model is downloaded before anything is timed. The cases of a comparison alternate, so drift affects all alike.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
PROMPT = "What's 2+2, and why?"
ONE_TOKEN = f"prompt={PROMPT}", "max_new_tokens=1"
COMMAND = sys.executable, str(ROOT / "run.py")
IMPORT_TORCH = sys.executable, "-c", "import torch"
PYTHON_API = f"import specpipe, sys; specpipe.load(*sys.argv[1:]).generate({PROMPT!r}, max_new_tokens=1)"
DOWNLOAD = """
import sys
from specpipe.config.compose import compose
from specpipe.model.info import ModelInfo
model_info = ModelInfo(**compose(sys.argv[1:])["model"])
model_info.tokenizer, model_info.tensor_prefix
"""
DECODE_SERVER = """
import json, sys, specpipe
pipeline = specpipe.load(*sys.argv[1:])
for line in sys.stdin:
    result = pipeline.generate(line, max_new_tokens=48)
    print(json.dumps([result.token_ids, result.decode_seconds]), flush=True)
"""
CONFIG_ERRORS = "max_tokens=1", "mode=eagel", "max_new_tokens=many", "logits.top_p=2", "tree.max_nodes=-1"
DECODE_PROMPT_COUNT = 12


def make_environment(checkout: Path = ROOT, **variables: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "kernels")])} | variables


def time_command(command: tuple[str, ...], expected_code: int = 0, **variables: str) -> float:
    """Wall-clock seconds from launch to exit."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        process = subprocess.run(
            command, cwd=directory, env=make_environment(**variables), capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
    if process.returncode != expected_code:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}, expected {expected_code}:\n{process.stderr}")
    return seconds


def print_times(times: dict[str, list[float]]) -> None:
    for name, seconds in times.items():
        ratio = median(value / torch for value, torch in zip(seconds, times["import torch"], strict=True))
        print(f"{name:24} {median(seconds):6.2f} s ({min(seconds):.2f} to {max(seconds):.2f})  {ratio:5.2f} x")


def measure_first_start(overrides: list[str], repeats: int) -> None:
    times: dict[str, list[float]] = {"import torch": [], "first start": []}
    for _ in range(repeats):
        times["import torch"].append(time_command(IMPORT_TORCH))
        with tempfile.TemporaryDirectory() as cache_directory:
            command = *COMMAND, *ONE_TOKEN, *overrides
            times["first start"].append(time_command(command, SPECPIPE_CACHE=cache_directory))
    print_times(times)


def measure_warm_start(overrides: list[str], repeats: int) -> None:
    cases = {
        "import torch": (IMPORT_TORCH, 0),
        "one token": ((*COMMAND, *ONE_TOKEN, *overrides), 0),
        "one token from Python": ((sys.executable, "-c", PYTHON_API, *overrides), 0),
        "sweep of two jobs": ((*COMMAND, "-m", *ONE_TOKEN, *overrides, "seed=1,2"), 0),
        "--help": ((*COMMAND, "--help"), 0),
        **{override: ((*COMMAND, "prompt=Hi", override), 1) for override in CONFIG_ERRORS},
    }
    time_command(*cases["one token"])  # fills the cache
    rounds = [{name: time_command(*case) for name, case in cases.items()} for _ in range(repeats)]
    print_times({name: [times[name] for times in rounds] for name in cases})


def measure_decode(overrides: list[str], repeats: int, baseline: Path | None) -> None:
    """Each repeat launches new processes, since speed depends on the physical pages that a process gets."""
    environments = {"cached": make_environment(), "packed": make_environment(SPECPIPE_CACHE_LIMIT_GB="0")}
    environments |= {"baseline": make_environment(baseline.resolve())} if baseline else {}
    lines = (ROOT / "specpipe" / "prompts" / "bench.jsonl").read_text().splitlines()[:DECODE_PROMPT_COUNT]
    prompts = [json.loads(line)["prompt"][:200].replace("\n", " ") for line in lines]
    speeds: dict[str, list[float]] = {name: [] for name in environments}
    time_command((*COMMAND, *ONE_TOKEN, *overrides))
    for _ in range(repeats):
        with ExitStack() as stack:
            command = [sys.executable, "-P", "-c", DECODE_SERVER, *overrides]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            servers = {}
            for name, environment in environments.items():
                servers[name] = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
                request_decode(servers[name], PROMPT)
            for index, prompt in enumerate(prompts):
                names = list(servers)[index % len(servers) :] + list(servers)[: index % len(servers)]
                outputs = {name: request_decode(servers[name], prompt) for name in names}
                for name, (token_ids, seconds) in outputs.items():
                    if token_ids != outputs["cached"][0]:
                        sys.exit(f"{name} and cached generated different tokens for {prompt!r}")
                    speeds[name].append((len(token_ids) - 1) / seconds)
    for name, values in speeds.items():
        ratio = median(cached / value for cached, value in zip(speeds["cached"], values, strict=True))
        print(f"{name:9} {median(values):6.1f} tokens/s; cached is {ratio:.3f} times as fast")


def request_decode(server: subprocess.Popen[str], prompt: str) -> tuple[list[int], float]:
    print(prompt, file=server.stdin, flush=True)
    token_ids, seconds = json.loads(server.stdout.readline())
    time.sleep(0.05)  # its idle threads spin for a moment
    return token_ids, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=["first", "warm", "decode"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--baseline", type=Path, help="for decode: another checkout to compare with")
    arguments = parser.parse_intermixed_args()
    time_command((sys.executable, "-c", DOWNLOAD, *arguments.overrides))
    if arguments.measurement == "decode":
        measure_decode(arguments.overrides, arguments.repeats, arguments.baseline)
    else:
        measure = measure_first_start if arguments.measurement == "first" else measure_warm_start
        measure(arguments.overrides, arguments.repeats)


if __name__ == "__main__":
    main()
