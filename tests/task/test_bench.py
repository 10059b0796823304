"""`task=bench`: repeats, repeated prompts and request rates."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from specpipe.core.request import Request
from specpipe.output.results import ResultStore
from specpipe.prompts import Conversation
from specpipe.task.arrivals import ArrivalRunner, draw_arrival_times, run_with_arrivals
from specpipe.task.baseline import BaselineRunner
from support import make_pipeline, read_lines, write_lines
from synthetic_runs import read_report_rows

BENCH = "task=bench", "prompts=p.jsonl", "max_new_tokens=24", "output_dir=out"
PROMPTS = [{"prompt": "A prompt that is long enough for the prefix cache. " * 2}, {"turns": ["One", "Two"]}]


def read_work(path="out/results.jsonl", **fields):
    """Return what each request that has `fields` computed. Any state left from an earlier request changes it."""
    keys = "token_ids", "rounds", "drafted", "accepted", "cached_tokens"
    return [[result[key] for key in keys] for result in read_lines(path) if fields.items() <= result.items()]


def make_samples(*records):
    conversations = (
        Conversation("", Request(id=index, prompt=prompt), later_turns)
        for index, (prompt, *later_turns) in enumerate(records)
    )
    return [(conversation, 0) for conversation in conversations]


@pytest.mark.parametrize("mode", ["recall", "suffix", "lookahead"])
def test_each_repeat_starts_from_the_initial_state(command, flat_cost_curve, mode):
    write_lines("p.jsonl", PROMPTS)
    assert command(*BENCH, f"mode={mode}", "task.repeats=2", flat_cost_curve)[0] == 0
    for path in "out/results.jsonl", "out/baseline.jsonl":
        assert len(read_work(path)) == 6
        assert read_work(path, repeat=1) == read_work(path, repeat=0)


def test_greedy_samples_and_duplicate_prompts_are_not_replayed(command):
    duplicate = {"messages": [{"role": "user", "content": PROMPTS[0]["prompt"]}]}
    write_lines("p.jsonl", [PROMPTS[0], duplicate])
    assert command(*BENCH, "mode=suffix", "tree=chain", "n=2")[0] == 0
    first, *others = read_work()
    assert others == [first] * 3
    assert [result["duplicate_of"] for result in read_lines("out/results.jsonl")] == [None, None, 0, 0]


def test_sampled_answers_of_one_prompt_share_a_pass(command):
    write_lines("p.jsonl", PROMPTS[:1])
    assert command(*BENCH, "tree=chain", "n=2", "logits=sample")[0] == 0
    assert [result["cached_tokens"] > 0 for result in read_lines("out/results.jsonl")] == [False, True]


def test_resume_adds_repeats_that_ignore_the_saved_state(command):
    write_lines("p.jsonl", PROMPTS)
    arguments = *BENCH, "mode=suffix", "tree=chain", "drafter.save_memory=state.safetensors"
    command(*arguments)
    first_repeat, state = Path("out/results.jsonl").read_text(), Path("state.safetensors").read_bytes()
    assert command(*arguments, "task.repeats=2", "task.objective=ttft")[0] == 0
    assert Path("out/results.jsonl").read_text().startswith(first_repeat)
    assert read_work(repeat=1) == read_work(repeat=0)
    assert Path("state.safetensors").read_bytes() == state
    assert "contains 2 repeats, more than task.repeats=1" in command(*arguments)[2]
    overrides = "drafter.load_memory=state.safetensors", "task.repeats=2", "output_dir=other"
    assert "would overwrite drafter.load_memory" in command(*arguments, *overrides)[2]


@pytest.mark.parametrize("override", ["task.repeats=0", "task.request_rate=0", "task.objective=speed"])
def test_invalid_task_setting_is_rejected(command, override):
    code, _, err = command("task=bench", override)
    assert (code, override.partition("=")[0] in err) == (1, True)


def test_sweep_without_decode_steps_is_ranked_only_by_a_measured_objective(command):
    code, out, _ = command("-m", "task=bench", "prompt=a", "max_new_tokens=1", "mode=none,suffix", "output_dir=s")
    assert (code, "are tied" in out) == (0, True)
    code, out, _ = command("task=report", "task.objective=tpot", "output_dir=s")
    assert (code, "no mean TPOT" in out, "there is no winner" in out) == (0, True, True)


def test_baseline_extrapolation_allows_for_slower_late_steps(tiny, monkeypatch):
    pipeline, samples = make_pipeline(tiny, "mode=none", "max_new_tokens=80"), make_samples(["Hi"])
    slowdown = SimpleNamespace(factor=1)

    def add_decode_time(self, seconds, stage_seconds):
        if "score" in stage_seconds:
            self.result.decode_seconds += slowdown.factor * self.result.rounds

    monkeypatch.setattr("specpipe.api.generation.Generation.add_decode_time", add_decode_time)
    BaselineRunner(pipeline, whole := ResultStore()).run(samples)
    slowdown.factor = 3
    BaselineRunner(pipeline, extrapolated := ResultStore(), cached_results=whole.results).run(samples)
    (result,) = extrapolated.results.values()
    assert (result.timed_rounds, result.decode_seconds) == (19, pytest.approx(3 * sum(range(80))))


def test_arrivals_are_a_seeded_poisson_process():
    times = draw_arrival_times(1, 4.0, 2000)
    assert stats.kstest(np.diff(times), stats.expon(scale=1 / 4).cdf).pvalue > 0.01
    assert draw_arrival_times(1, 8.0, 5) == pytest.approx(np.array(times[:5]) / 2)
    assert draw_arrival_times(2, 4.0, 5) != times[:5]


def test_latency_includes_queueing_and_excludes_other_runners(tiny, monkeypatch):
    """Each step takes one second, so a request takes 1 s to its first token and 4 s in all."""
    clock = SimpleNamespace(seconds=100.0)

    def collect_after_one_second(self, pending):
        clock.seconds += 1
        return collect_outputs(self, pending)

    pipelines = [make_pipeline(tiny, "mode=none", "max_new_tokens=4", "runtime.max_batch=1") for _ in range(2)]
    collect_outputs = type(pipelines[0].engine.runner).collect_outputs
    monkeypatch.setattr(type(pipelines[0].engine.runner), "collect_outputs", collect_after_one_second)
    monkeypatch.setattr("time.perf_counter", lambda: clock.seconds)
    samples = make_samples(["a"], ["b"], ["c", "d"])
    runners = [ArrivalRunner(pipeline, ResultStore()) for pipeline in pipelines]
    list(run_with_arrivals([(runner, samples) for runner in runners], [0, 1.5, 1000]))
    for runner in runners:
        assert [
            (result.arrival_seconds, result.queue_seconds, result.first_token_seconds, result.total_seconds)
            for result in runner.result_store.results.values()
        ] == [(0, 0, 1, 4), (1.5, 2.5, 1, 4), (1000, 0, 1, 4), (1004, 0, 1, 4)]


def test_request_rate_sweep_is_charted_and_restarts_an_incomplete_repeat(command):
    write_lines("p.jsonl", [*PROMPTS, {"prompt": "Three"}])
    arguments = "-m", *BENCH, "tree=chain", "task.repeats=2", "task.request_rate=0.01,1e5"
    code, out, _ = command(*arguments)
    assert (code, "Latency against throughput" in out) == (0, True)
    assert "Mean latency against throughput" in Path("out/report.html").read_text()
    assert [(row["rank"], row["identical"]) for row in read_report_rows("out")] == [("1", "8")] * 2
    assert json.loads(Path("out/1/metrics.json").read_text())["max_batch"] == 3
    before = read_lines("out/1/results.jsonl")
    write_lines("out/1/results.jsonl", before[:-1])
    assert command(*arguments)[0] == 0
    after = read_lines("out/1/results.jsonl")
    assert (after[:4], len(after)) == (before[:4], 8)
    assert not any(result in before for result in after[4:])
