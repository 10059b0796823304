"""Checks and times the GPU path on random weights. It runs from a checkout, with no install and no network.

Each step is a process of its own, so a failure costs no other step. Logs and `results.jsonl` are written as it goes.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTEST = sys.executable, "-m", "pytest", "-v", "--tb=short"
OP_TESTS = [str(path) for path in sorted(ROOT.glob("tests/kernels/test_*_ops.py"))]
# They have no GPU test, and import packages that this script does not need.
IGNORED_TESTS = "server", "task/test_machines.py", "task/test_optuna.py"
CHECKS = {
    "tests": (
        *PYTEST,
        *(f"--ignore=tests/{name}" for name in IGNORED_TESTS),
        "-m",
        "gpu",
        "-k",
        "not test_targets",
        "-n",
        str(min(os.cpu_count() or 1, 16)),
        "--maxprocesses=16",
    ),
    "sanitizer": (
        *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),  # so that each tensor has bounds of its own
        *("compute-sanitizer", "--error-exitcode=1", *PYTEST, *OP_TESTS, "-n0", "-k", "triton and not -float"),
    ),
}
TIMINGS = "small", "large", "griffin", "transformers"


def run_step(name: str, command: tuple[str, ...], output_directory: Path, timeout: float) -> bool:
    """Return whether it succeeded."""
    log_path, start = output_directory / f"{name}.log", time.perf_counter()
    search_path = os.pathsep.join(filter(None, (str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}
    with log_path.open("w") as log:
        stdout = log if name in CHECKS else None
        command = "timeout", "--kill-after=5", str(timeout), *command
        status = subprocess.run(command, cwd=ROOT, env=environment, stdout=stdout, stderr=log).returncode
    outcome = f"FAILED with status {status}, see {log_path}" if status else "passed"
    print(f"{name}: {outcome} ({time.perf_counter() - start:.0f} s)", flush=True)
    return not status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to gpu_timings.py.")
    parser.add_argument("--steps", nargs="+", choices=(*CHECKS, *TIMINGS), default=(*CHECKS, *TIMINGS))
    parser.add_argument("--output-directory", type=Path, default=Path("outputs/gpu"))
    parser.add_argument("--timeout", type=float, default=300, help="of each step, in seconds")
    arguments, timing_options = parser.parse_known_args()
    output_directory = arguments.output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    timing = sys.executable, str(ROOT / "benchmarks/gpu_timings.py"), f"--results={output_directory}/results.jsonl"
    failed = [
        step
        for step in arguments.steps
        if not run_step(step, CHECKS.get(step, (*timing, step, *timing_options)), output_directory, arguments.timeout)
    ]
    if failed:
        raise SystemExit(f"failed steps: {', '.join(failed)}")


if __name__ == "__main__":
    main()
