"""Output directories with chosen timings, for tests of the report."""

import csv
import json
from dataclasses import asdict
from pathlib import Path

from specpipe import Result
from support import write_lines


def make_result(request_id, seconds, **fields):
    """Return a result with 11 tokens in 10 rounds."""
    defaults = {"token_ids": [1] * 11, "rounds": 10, "stage_seconds": {"score": seconds}, "finish_reason": "length"}
    defaults |= {"turn": 0, "sample": 0, "category": None, "seed": 0, "prompt_tokens": 5, "decode_seconds": seconds}
    return Result(request_id, **defaults | fields)


def write_results(name, arguments, results, baseline=None, config=None, **record_fields):
    Path(name).mkdir(parents=True)
    record = {"format_version": 4, "seed": 0, "arguments": arguments, "requests": len(results), "config": config or {}}
    Path(name, "config.json").write_text(json.dumps(record | record_fields))
    write_lines(f"{name}/results.jsonl", map(asdict, results))
    if baseline:
        write_lines(f"{name}/baseline.jsonl", map(asdict, baseline))


def write_run(name, arguments, seconds, baseline_seconds, config=None, requests=2, **fields):
    results = [make_result(request_id, seconds, **fields) for request_id in range(2)]
    baseline = [make_result(request_id, baseline_seconds) for request_id in range(2)]
    write_results(name, arguments, results, baseline, config, requests=requests)


def read_report_rows(directory):
    with Path(directory, "report.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
