"""Reads and appends to results.jsonl and baseline.jsonl."""

import json
from dataclasses import asdict
from pathlib import Path

from ..core.errors import UserError
from ..core.files import append_text, read_text, replace_text
from ..core.request import Result

ResultKey = tuple[int | str, int, int, int]


def get_result_key(result: Result) -> ResultKey:
    return result.id, result.sample, result.turn, result.repeat


def read_results(path: Path) -> dict[ResultKey, Result]:
    """Skip cancelled results and an incomplete last line. The file may be missing, or still being written."""
    results = {}
    for line_number, line in enumerate(read_text(path).split("\n")[:-1] if path.exists() else (), 1):
        try:
            result = Result(**json.loads(line)) if line.strip() else None
        except (ValueError, TypeError):
            raise UserError(
                f"{path}, line {line_number}: not a result; remove it or choose another output_dir"
            ) from None
        if result and result.finish_reason != "cancelled":
            results[get_result_key(result)] = result
    return results


def read_finished_results(path: Path) -> dict[ResultKey, Result]:
    """As `read_results`, without the requests that failed and the turns that follow a failed or missing one."""
    results = {key: result for key, result in read_results(path).items() if result.finish_reason != "error"}
    for prompt_id, sample, turn, repeat in sorted(results, key=lambda key: key[2]):
        if turn and (prompt_id, sample, turn - 1, repeat) not in results:
            del results[prompt_id, sample, turn, repeat]
    return results


class ResultStore:
    """Keeps finished results in memory."""

    def __init__(self) -> None:
        self.results: dict[ResultKey, Result] = {}

    def add_result(self, result: Result) -> None:
        if result.finish_reason != "cancelled":
            self.results[get_result_key(result)] = result


class ResultsFile(ResultStore):
    """Appends each result as it finishes. Failed, cancelled and partly written ones are removed on resume."""

    def __init__(self, path: Path) -> None:
        self.path, self.results = path, read_finished_results(path)
        self._rewrite_file()

    def _rewrite_file(self) -> None:
        if self.path.exists():
            replace_text(self.path, "".join(map(_format_line, self.results.values())))

    def discard_repeat(self, repeat: int) -> None:
        self.results = {key: result for key, result in self.results.items() if result.repeat != repeat}
        self._rewrite_file()

    def add_result(self, result: Result) -> None:
        append_text(self.path, _format_line(result))
        super().add_result(result)


def _format_line(result: Result) -> str:
    return json.dumps(asdict(result)) + "\n"
