"""Which runs are ranked together, and when one is declared the winner."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from specpipe import UserError
from specpipe.output.comparison import compare_with_baseline
from specpipe.output.jackknife import estimate_speeds
from specpipe.output.results import get_result_key
from specpipe.report.load import LoadCurve, build_load_curves
from specpipe.report.ranking import find_winner, rank_runs
from specpipe.report.runs import Run, read_runs
from specpipe.report.tables import build_ranking_tables
from specpipe.report.terminal import print_tables
from synthetic_runs import make_result, read_report_rows, write_results, write_run


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_speedup_interval(tested, baseline):
    runs = ({get_result_key(result): result for result in results} for results in (tested, baseline))
    return compare_with_baseline(*runs)["speedup_interval"]


def simulate_ranking(rng, time_factors, shares_baseline=True, prompt_count=12):
    """Prompts vary by 30% and timings by 3%. The machine drifts by 10% per job, and the speed-up by 15% of that."""
    baseline_seconds, speedups = rng.lognormal(0, 0.3, (2, prompt_count))
    runs = []
    for index, time_factor in enumerate(time_factors):
        drift, noise = rng.lognormal(0, 0.1), rng.lognormal(0, 0.03, (2, prompt_count))
        job_factor = time_factor * drift**0.85 * rng.lognormal(0, 0.007)
        seconds = baseline_seconds * noise * [job_factor / speedups, np.full(prompt_count, drift)]
        speeds, baseline_speeds = (
            estimate_speeds([make_result(*entry) for entry in enumerate(row.tolist())]) for row in seconds
        )
        control_key = "" if shares_baseline else str(index)
        runs.append(Run(str(index), [], {}, speeds=speeds, baseline_speeds=baseline_speeds, control_key=control_key))
    return rank_runs(runs).rankings[0]


@pytest.mark.parametrize(("job_count", "shares_baseline"), [(2, True), (2, False), (8, True)])
def test_equal_configs_have_a_winner_in_at_most_5_percent_of_sweeps(job_count, shares_baseline):
    rng, sweep_count = np.random.default_rng(0), 800 // job_count
    rankings = [simulate_ranking(rng, [1] * job_count, shares_baseline) for _ in range(sweep_count)]
    max_count = stats.binom.ppf(0.95, sweep_count, 0.05)
    assert sum(len(ranking.tied) < job_count - 1 for ranking in rankings) <= max_count


def test_config_that_is_10_percent_slower_loses_90_percent_of_sweeps():
    rng = np.random.default_rng(0)
    rankings = [simulate_ranking(rng, [1 / 0.9, 1], prompt_count=24) for _ in range(200)]
    assert sum(ranking.best.run.name == "1" and not ranking.tied for ranking in rankings) >= 180


@pytest.mark.parametrize("prompt_count", [3, 6, 30])
def test_speedup_interval_has_95_percent_coverage(prompt_count):
    rng, covered_count, trial_count = np.random.default_rng(0), 0, 600
    for _ in range(trial_count):
        seconds = rng.uniform(1, 2, prompt_count)
        baseline, tested = (
            estimate_speeds([make_result(*entry) for entry in enumerate(row.tolist())])["decode"]
            for row in (seconds, seconds * rng.normal(0.5, 0.08, prompt_count))
        )
        low, high = (tested - baseline).compute_interval()
        covered_count += low < 2 < high
    assert 0.92 < covered_count / trial_count < 0.98


def test_interval_equals_paired_t_test_for_small_differences():
    seconds = np.random.default_rng(0).normal(1, 1e-3, (2, 9))
    tested, baseline = ([make_result(*entry) for entry in enumerate(row.tolist())] for row in seconds)
    expected = stats.ttest_rel(*np.log(seconds[::-1])).confidence_interval()
    assert np.log(compute_speedup_interval(tested, baseline)) == pytest.approx(expected, abs=1e-5)
    assert compute_speedup_interval(tested[:1], baseline[:1]) is None


def test_repeats_and_duplicates_do_not_count_as_new_prompts():
    def add_copies(results):
        repeats = [make_result(result.id, result.decode_seconds, repeat=1) for result in results]
        duplicates = [make_result(10 + result.id, result.decode_seconds, duplicate_of=result.id) for result in results]
        return results + repeats + duplicates

    tested, baseline = ([make_result(*entry) for entry in enumerate(row)] for row in ([1, 2, 1.5], [2, 3, 4]))
    expected = compute_speedup_interval(tested, baseline)
    assert compute_speedup_interval(add_copies(tested), add_copies(baseline)) == pytest.approx(expected)


def test_ranking_corrects_drift_and_winner_is_lossless_and_complete(command):
    write_run("s/0", ["mode=a"], 0.5, 0.75)  # 22 tokens/s, while the machine was fast: 1.5x
    write_run("s/1", ["mode=b"], 0.4, 1.0)  # 2.5x
    write_run("s/2", ["mode=c"], 0.25, 1.0, lossy=True, token_ids=[2] * 11)
    write_run("s/3", ["mode=d"], 0.25, 1.25, requests=9)
    write_run("s/4", ["mode=e"], 8.0, 24.0, {"runtime": {"threads": 1}})  # 3x, on a much slower baseline
    Path("s/5").mkdir()
    Path("s/5/error.json").write_text(json.dumps({"arguments": ["mode=f"], "error": "no head", "skipped": True}))
    code, out, _ = command("task=report", "output_dir=s")
    rows = read_report_rows("s")
    assert [(row["mode"], row["rank"], row["verdict"], row["notes"]) for row in rows] == [
        ("c", "1", "excluded", "lossy; outputs differ"),
        ("b", "2", "winner", ""),
        ("a", "3", "slower", ""),
        ("e", "4", "slower", ""),
        ("d", "", "", "7 requests missing"),
        ("f", "", "", "skipped: no head"),
    ]
    assert float(rows[1]["ranked_tokens_per_second"]) == pytest.approx(2.5 * stats.gmean([11 / 0.75, 11, 11]), 1e-4)
    assert float(rows[2]["speed_vs_best"]) == pytest.approx(1.5 / 2.5)
    assert (code, out.splitlines()[-1]) == (0, "specpipe mode=b")
    assert (find_winner(Path("s")).directory, find_winner(Path("s")).tied_directories) == (Path("s/1"), [])


def test_tie_is_reported_without_a_winner(command):
    for index, seconds in enumerate([1.01, 1.0, 1.5]):
        write_run(f"s/{index}", [f"mode={index}"], seconds, 2)
    out = command("task=report", "output_dir=s")[1]
    assert ("jobs 1, 0 are tied" in out, "The winner" in out) == (True, False)
    assert [row["verdict"] for row in read_report_rows("s")] == ["tie", "tie", "slower"]
    assert find_winner(Path("s")).tied_directories == [Path("s/0")]


@pytest.mark.parametrize(
    ("config", "ranking_count"),
    [
        ({"max_new_tokens": 9}, 2),
        ({"prompts_sha256": "other"}, 2),
        ({"logits": {"temperature": 0.7}}, 2),
        ({"model": {"path": "other"}}, 2),
        ({"task": {"request_rate": 2}}, 2),
        ({"logits": {"temperature": 1.0}}, 1),
        ({"seed": 3, "prompts": "moved.jsonl", "task": {"repeats": 2}}, 1),
        ({"runtime": {"weights": "int8"}, "cache": {"reuse": False}, "tree": {"max_nodes": 2}}, 1),
    ],
)
def test_only_runs_of_the_same_work_are_ranked_together(config, ranking_count):
    write_run("s/0", ["key=a"], 1, 2, {"logits": {"temperature": 1}})
    write_run("s/1", ["key=b"], 1, 2, {"logits": {"temperature": 1}} | config)
    assert len(rank_runs(read_runs(Path("s"))).rankings) == ranking_count
    if ranking_count > 1:
        with pytest.raises(UserError, match="s/0 for key=a; s/1 for key=b"):
            find_winner(Path("s"))


def test_objective_selects_the_winner():
    def write_job(index, prefill_seconds, decode_seconds, config=None):
        results, baseline = (
            [make_result(request_id, decode, prefill_seconds=prefill) for request_id in range(2)]
            for prefill, decode in ((prefill_seconds, decode_seconds), (4, 1))
        )
        write_results(f"s/{index}", [], results, baseline, config)

    write_job(0, 4, 0.8)
    write_job(1, 6, 0.4)
    winners = {name: find_winner(Path("s"), name).directory.name for name in (None, "decode", "ttft", "tpot")}
    assert winners == {None: "0", "decode": "1", "ttft": "0", "tpot": "1"}
    write_job(2, 9, 0.2, {"task": {"objective": "tpot"}})
    assert find_winner(Path("s")).directory.name == "2"


def test_quantized_run_reports_agreement_with_native():
    outputs = {"int8": [[1, 2, 9, 4], [5, 6, 7]], "native": [[1, 2, 3, 4], [5, 6, 7]]}
    for name, rows in outputs.items():
        results = [make_result(request_id, 1, token_ids=tokens) for request_id, tokens in enumerate(rows)]
        write_results(f"s/{name}", [name], results, results, {"runtime": {"weights": name, "dtype": "bfloat16"}})
    write_results("s/running", ["running"], results, results, {"runtime": {"dtype": "auto"}})
    quantized, native, _ = read_runs(Path("s"))
    assert (quantized.identical_summary, native.identical_summary, native.notes) == ("2/2", "2/2", [])
    assert quantized.notes == ["83.3% of next tokens and 1/2 outputs agree with native bfloat16"]


@pytest.mark.parametrize(("format_version", "has_baseline"), [(3, True), (4, False)])
def test_answers_that_a_drafter_replayed_are_excluded(format_version, has_baseline):
    results, baseline = (
        [make_result(0, seconds, sample=sample, token_ids=list(range(20))) for sample, seconds in enumerate(times)]
        for times in ([1, 0.1, 0.1], [2, 2, 2])
    )
    write_results("s", [], results, has_baseline and baseline, format_version=format_version)
    (entry,) = rank_runs(read_runs(Path("s"))).entries
    assert (entry.value, entry.run.notes) == (pytest.approx(20), ["2 repeated answers excluded"])


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ([(1.5, 2), (1.1, 1.3)], "faster than the baseline at 1 to 2 requests/s"),
        (
            [(1.5, 2), (0.9, 1.2), (0.5, 0.9)],
            "faster than the baseline at 1 requests/s; no significant gain at 2 requests/s; "
            "slower than the baseline at 3 requests/s",
        ),
        ([(0.5, 0.9), (1.5, 2)], "slower than the baseline at 1 requests/s; faster than the baseline at 2 requests/s"),
        ([None], "no significant gain at 1 requests/s"),
    ],
)
def test_break_even_rate_follows_the_speedup_intervals(intervals, expected):
    runs = [
        Run("", [], {}, {"speedups": {"end_to_end": {"interval": interval}}}, request_rate=rate)
        for rate, interval in enumerate(intervals, 1)
    ]
    assert LoadCurve("a", runs, []).describe_break_even() == f"a: {expected}."


def make_arrivals(latency, gap, repeat_count=1):
    times = {"queue_seconds": 0.0, "first_token_seconds": latency / 2, "total_seconds": latency}
    return [
        make_result(index, latency, arrival_seconds=index * gap, repeat=repeat, **times)
        for repeat in range(repeat_count)
        for index in range(16)
    ]


@pytest.mark.parametrize(("gap", "repeat_count", "period_count"), [(0.1, 1, 1), (0.1, 4, 4), (9.0, 1, 16)])
def test_overlapping_requests_count_as_one_measurement(gap, repeat_count, period_count):
    _, high = compute_speedup_interval(*(make_arrivals(latency, gap, repeat_count) for latency in (1, 2)))
    assert np.log(high / 2) == pytest.approx(stats.norm.ppf(0.975) * 0.05 * (2 / period_count) ** 0.5)


def test_latency_curves_are_corrected_for_drift():
    for name, drift in ("a", 0.5), ("b", 2):
        results, baseline = (make_arrivals(drift * latency, 9.0) for latency in (1, 3))
        write_results(f"s/{name}", [f"mode={name}"], results, baseline, {"task": {"request_rate": 0.1}})
    curves = build_load_curves(read_runs(Path("s")))
    latencies = [point.latency_seconds for curve in curves for point in (*curve.points, *curve.baseline_points)]
    assert latencies == pytest.approx([1, 3, 1, 3])


def test_ranking_fits_an_80_column_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    write_run("s/0", ["mode=suffix"], 1, 2)
    write_run("s/1", ["mode=recall"], 1.6, 2, shared_cores=True)
    print_tables(build_ranking_tables(rank_runs(read_runs(Path("s")))), stream := Terminal())
    assert all(text in stream.getvalue() for text in ("mode=recall", "winner", "1.25x", "job 1: shared cores"))
