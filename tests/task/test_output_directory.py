"""The command line on an output directory that is in use, partly finished or on a full disk."""

import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from specpipe.api.pipeline import Pipeline
from specpipe.core.directory_lock import lock_directory
from specpipe.core.errors import UserError
from specpipe.output.inputs import JobInputs
from specpipe.task.workers import Worker
from support import limit_file_size, make_job, read_lines, write_lines

PROMPTS = [{"prompt": "One"}, {"turns": ["Two", "Three"]}, {"prompt": "Four"}, {"prompt": "Five"}]
ARGUMENTS = "prompts=p.jsonl", "output_dir=out", "mode=none", "runtime.backend=torch"


@pytest.fixture(autouse=True)
def prompts_file(command):
    write_lines("p.jsonl", PROMPTS)


@pytest.mark.parametrize("argument", ["task=generate", "task=bench", "task=tune", "task=train", "-m"])
def test_second_writer_is_rejected(command, argument):
    with lock_directory(Path("out")):
        code, out, err = command(*ARGUMENTS, argument)
        assert [path.name for path in Path("out").iterdir()] == [".output_dir.lock"]
    assert (code, out) == (1, "")
    assert "out is in use by another run" in err


def test_sweep_holds_locks_until_it_ends(command, monkeypatch):
    step, locked_paths = Pipeline.step, set()

    def probe_locks_and_step(self):
        for path in "out", "out/0":
            with pytest.raises(UserError, match="in use"), lock_directory(Path(path)):
                pass
            locked_paths.add(path)
        step(self)

    monkeypatch.setattr(Pipeline, "step", probe_locks_and_step)
    assert command("-m", *ARGUMENTS, "limit=1")[0] == 0
    assert (locked_paths, list(Path("out").rglob(".*"))) == ({"out", "out/0"}, [])
    with lock_directory(Path("out")):
        assert command("task=report", "output_dir=out")[0] == 0


@pytest.mark.parametrize("max_batch", [1, 3])
def test_resume_retries_failed_request_and_prints_whole_output(command, max_batch):
    arguments = *ARGUMENTS, f"runtime.max_batch={max_batch}"
    _, expected_output, _ = command(*arguments)
    results = {(line["id"], line["turn"]): line for line in read_lines("out/results.jsonl")}
    failed = results[0, 0] | {"finish_reason": "error", "finish_detail": "timeout", "text": "", "token_ids": []}
    write_lines("out/results.jsonl", [results[2, 0], failed, results[1, 0]])
    assert command(*arguments)[:2] == (0, expected_output)
    resumed = read_lines("out/results.jsonl")
    assert (resumed[:2], len(resumed)) == ([results[2, 0], results[1, 0]], 5)
    write_lines("out/results.jsonl", [line for line in resumed if line != results[1, 0]])  # keeps only its next turn
    for _ in range(2):
        assert command(*arguments)[:2] == (0, expected_output)


def test_full_disk_names_path_and_run_resumes(command):
    arguments = *ARGUMENTS, "n=4"
    _, expected_output, _ = command(*arguments, "output_dir=expected")
    with limit_file_size(Path("expected/results.jsonl").stat().st_size // 2):
        code, _, err = command(*arguments)
    assert (code, err.splitlines()[-1]) == (1, "error: cannot write out/results.jsonl: File too large")
    assert 0 < len(read_lines("out/results.jsonl")) == json.loads(Path("out/metrics.json").read_text())["requests"]
    assert list(Path("out").glob(".*")) == []
    assert command(*arguments)[:2] == (0, expected_output)


@pytest.mark.parametrize("task", ["generate", "bench"])
def test_failed_write_to_stdout_is_named(command, task):
    with open("/dev/full", "w") as device, redirect_stdout(device):
        code, _, err = command(*ARGUMENTS, f"task={task}")
    assert (code, err.splitlines()[-1]) == (1, "error: cannot write standard output: No space left on device")


@pytest.mark.parametrize("task", ["generate", "bench"])
def test_full_context_is_reported(command, task):
    write_lines("p.jsonl", [{"token_ids": [1], "max_new_tokens": 2}, {"token_ids": [1] * 247, "max_new_tokens": 200}])
    code, _, err = command(*ARGUMENTS, f"task={task}")
    assert code == 0
    assert "context was full before max_new_tokens in 1 of 2 requests: id 1 has 247 prompt tokens" in err
    assert "after 9 new tokens" in err


def test_worker_rejects_model_that_differs_from_drivers(tiny, tiny_with_eos):
    driver_digests = JobInputs(make_job(tiny_with_eos)).compute_digests()
    worker = Worker(make_job(tiny).composed, 0, ".", 1, driver_digests)
    with pytest.raises(UserError, match=r"model\.path \(config\.json.* differs from the driver's"):
        worker.process_samples([], [])


def test_shared_training_data_is_rejected_after_template_change(command, tiny):
    shutil.copytree(tiny, "model")
    training = "task=train mode=medusa task.minutes=null task.tokens=9 task.epochs=1 task.steps=1 task.install=false"
    arguments = *training.split(), "model.path=model", "prompts=p.jsonl", "runtime.backend=torch", "task.data_dir=data"
    assert command(*arguments)[0] == 0
    Path("model/chat_template.jinja").write_text("{{ messages[0].content }}")
    code, _, err = command(*arguments)
    assert (code, "a different chat_template.jinja; choose another task.data_dir" in err) == (1, True)
