"""Launchers and Ray workers, in real processes. Ray's cluster is the tests' own, on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from servers import RunningServer
from support import ROOT, documented, make_pipeline, read_lines, write_lines

needs_ray = pytest.mark.skipif(
    sys.version_info >= (3, 15) and not find_spec("ray"), reason="Ray has no build for this Python"
)
COMMANDS = documented("docs/machines.md")
CLUSTER = """
import ray, sys
address = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=80e6, _temp_dir=sys.argv[1])
print(address.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
RUN_REPLICAS = """
import sys
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
serve.run(app)
print("ready", flush=True)
sys.stdin.read()
serve.shutdown()
"""
# Without a bootstrap file in its home, Ray asks cloud providers' metadata services where it is.
LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
}


@pytest.fixture(scope="module")
def cluster():
    """Yield the environment variables for the cluster's clients, and its head process."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # a short path, for Unix sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        environment, pipe = os.environ | LOOPBACK_ENVIRONMENT | {"HOME": home}, subprocess.PIPE
        arguments = [sys.executable, "-c", CLUSTER, home]
        with subprocess.Popen(arguments, env=environment, cwd=home, stdin=pipe, stdout=pipe, text=True) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield environment | {"RAY_ADDRESS": address}, psutil.Process(head.pid)


def start_cli(tiny, *arguments, environment=None):
    flags = [argument for argument in arguments if argument == "-m"]
    overrides = [f"model.path={tiny}", "runtime.device=cpu", *(argument for argument in arguments if argument != "-m")]
    with Path("out.txt").open("w") as out, Path("err.txt").open("w") as err:
        return subprocess.Popen(
            [sys.executable, ROOT / "run.py", *flags, *overrides], env=environment, stdout=out, stderr=err
        )


def read_outputs(directory):
    return sorted((r["id"], r["turn"], r["token_ids"]) for r in read_lines(Path(directory, "results.jsonl")))


def assert_sweep_runs(command, tiny, launcher, environment=None):
    """Run the documented command with a random seed and directory, a user's experiment, and a failing job."""
    (documented_arguments,) = (arguments for arguments in COMMANDS if f"hydra/launcher={launcher}" in arguments)
    Path("q.txt").write_text("Hello, ${you}\n")
    Path("mine.yaml").write_text("# @package _global_\nprompts: q.txt\nlogits:\n  temperature: 1.0\n")
    arguments = "experiment=mine.yaml", "tree=chain", "drafter.offset=3", "max_new_tokens=8", "runtime.backend=torch"
    code = start_cli(tiny, *documented_arguments, *arguments, environment=environment).wait()
    assert (code, "error: 1 of 2 jobs failed: 0" in Path("err.txt").read_text()) == (1, True)
    assert "Warning" not in Path("err.txt").read_text()
    assert "mode=suffix" in Path("out.txt").read_text().splitlines()[-1]
    (directory,) = Path("outputs").iterdir()
    seed = json.loads((directory / "sweep.json").read_text())["seed"]
    command("experiment=mine.yaml", f"seed={seed}", "output_dir=alone")
    assert read_outputs(directory / "1") == read_outputs("alone")


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_sweep_runs_under_launcher(command, tiny, launcher):
    assert_sweep_runs(command, tiny, launcher)


@needs_ray
def test_ray_runs_sweep_and_recovers_from_worker_failure(command, tiny, cluster):
    """One test, so that only one process starts a cluster."""
    environment, head = cluster
    assert len(COMMANDS) == 4
    assert_sweep_runs(command, tiny, "ray", environment)

    write_lines("questions.jsonl", [{"turns": [f"Question {number}", "More"]} for number in range(150)])
    arguments = "logits=sample", "seed=1", "max_new_tokens=40", "mode=none", "runtime.max_batch=2"
    results = Path("out/results.jsonl")
    _, text, _ = command("prompts=questions.jsonl", *arguments, "runtime.device=cpu", "output_dir=single")
    shutil.copytree("single", "out")  # the workers resume a run of a single process
    write_lines(results, read_lines(results)[2:7])
    with start_cli(tiny, *COMMANDS[-1], *arguments, environment=environment) as driver:
        while driver.poll() is None and not (results.exists() and results.read_text().count("\n") > 20):
            time.sleep(0.01)
        workers = [process for process in head.children(recursive=True) if process.name().startswith("ray::Worker")]
        max(workers, key=lambda process: process.cpu_times().user).kill()
    err = Path("err.txt").read_text()
    assert (driver.returncode, "a worker was lost" in err) == (0, True), err
    assert read_outputs("out") == read_outputs("single")
    assert Path("out.txt").read_bytes().decode() == text
    assert json.loads(Path("out/metrics.json").read_text())["workers"] == 2

    code = start_cli(tiny, "prompt=a", "task.workers=1", "runtime.dtype=float64", environment=environment).wait()
    assert (code, "only the torch back end" in Path("err.txt").read_text().splitlines()[-1]) == (1, True)


@needs_ray
def test_replicas_under_ray_serve_give_the_answers_of_one_process(cluster, tiny, tmp_path):
    program = re.search(r"```python\n# replicas.py\n(.*?)```", (ROOT / "docs" / "serving.md").read_text(), re.DOTALL)[1]
    overrides = f'"model.path={tiny}", "runtime.device=cpu", "task.served_model_name=tiny"'
    (tmp_path / "replicas.py").write_text(program.replace('"mode=auto"', overrides) + RUN_REPLICAS)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments, pipe = [sys.executable, "replicas.py", str(port)], subprocess.PIPE
    with subprocess.Popen(arguments, env=cluster[0], cwd=tmp_path, stdin=pipe, stdout=pipe, text=True) as process:
        assert "ready\n" in process.stdout
        server, expected = RunningServer(port), make_pipeline(tiny, "mode=none").generate("Hello", max_new_tokens=40)
        with ThreadPoolExecutor(16) as pool:
            replies = list(pool.map(lambda _: server.chat(), range(32)))
        assert {reply.choices[0].message.content for reply in replies} == {expected.text}
        assert sum(not reply.timings["cache_n"] for reply in replies) == 2  # the first request of each replica
        assert "".join(chunk.choices[0].delta.content for chunk in server.chat(stream=True)) == expected.text
        assert server.http.get("/v1/models", headers={"Host": "example.invalid"}).status_code == 403
