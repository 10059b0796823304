"""Splits a prompts file into records, in the format that its extension selects."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from ..core.errors import UserError
from .json_files import JsonLine, iterate_json_records
from .json_values import parse_json
from .keys import ID_KEYS, has_any_key
from .limits import MAX_PROMPT_COUNT, MAX_RECORD_CHARACTERS, validate_record_size
from .source import iterate_lines, read_source
from .tables import DELIMITERS, MAX_HEADER_LINE, iterate_table_rows

Records = Iterator[tuple[str, Any]]  # each record with its location, such as "line 3"


def read_records(path: Path, prompt_keys: Collection[str], limit: int | None) -> Records:
    """`prompt_keys` identify a record or a header. With a `limit`, the file is parsed only as far as it is read."""
    text, suffix = read_source(path), Path(path.name.lower().removesuffix(".gz")).suffix
    records: Records
    if suffix in (".csv", ".tsv"):
        records = iterate_table_rows(path, text, "\t" if suffix == ".tsv" else ",", prompt_keys)
    elif suffix == ".txt" and not _starts_with_json_record(text, prompt_keys):
        records = _iterate_text_lines(path, text, prompt_keys)
    else:
        records = iterate_json_records(path, text, suffix in (".jsonl", ".ndjson", ".txt"), prompt_keys)
    if limit is None or limit > MAX_PROMPT_COUNT:
        if len(counted := list(islice(records, MAX_PROMPT_COUNT + 1))) > MAX_PROMPT_COUNT:
            raise UserError(f"{path} exceeds the limit of {MAX_PROMPT_COUNT} records; split it, or set limit")
        records = iter(counted)
    for location, record in records:
        yield location, record.parse(f"{path}, {location}") if isinstance(record, JsonLine) else record


def _starts_with_json_record(text: str, prompt_keys: Collection[str]) -> bool:
    record = _parse_optional_json(next(iterate_lines(text), (0, ""))[1])
    return isinstance(record, dict) and has_any_key(record, prompt_keys)


def _parse_optional_json(text: str) -> Any:
    with suppress(json.JSONDecodeError, UserError):
        return parse_json(text) if len(text) <= MAX_RECORD_CHARACTERS else None
    return None


def _iterate_text_lines(path: Path, text: str, prompt_keys: Collection[str]) -> Records:
    first_lines = [(number, line[:4096]) for number, line in islice(iterate_lines(text), MAX_HEADER_LINE)]
    if number := _find_table_line(first_lines, prompt_keys):
        raise UserError(
            f"{path}, line {number}: this is either a prompt or the start of a table; "
            "name a table .csv or .tsv, or give the prompts as JSON strings in a .jsonl file"
        )
    if isinstance(document := _parse_optional_json(text), list | dict) and document:
        raise UserError(
            f"{path} is either one JSON document or a prompt on each line; "
            "name a document .json, or give the prompts as JSON strings in a .jsonl file"
        )
    for number, line in iterate_lines(text):
        try:
            validate_record_size(len(line))
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
        yield f"line {number}", line


def _find_table_line(lines: list[tuple[int, str]], prompt_keys: Collection[str]) -> int | None:
    """Return the number of a line that reads as a table's header, or as the first of its numbered rows."""
    if len(lines) < 2:
        return None
    if has_any_key([lines[0][1].strip('"')], prompt_keys) or all(re.match(r"\d+\t", line) for _, line in lines):
        return lines[0][0]
    for (number, line), (_, next_line) in pairwise(lines):
        for delimiter in DELIMITERS:
            cells = [cell.strip(' "') for cell in line.strip().split(delimiter)]
            is_header = len(cells) > 1 and has_any_key(cells, {*prompt_keys, *ID_KEYS})
            if is_header and delimiter in next_line and all(re.fullmatch(r"[\w .#()-]{0,32}", cell) for cell in cells):
                return number
    return None
