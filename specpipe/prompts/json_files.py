"""Splits JSON Lines, or one JSON document, into records."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

from ..core.errors import UserError, prefix_errors
from .json_values import parse_json, parse_json_at
from .keys import CONTEXT_KEYS, OPTION_KEYS, PROMPT_KEYS, has_any_key, normalize_key
from .limits import validate_record_size
from .source import iterate_lines

log = logging.getLogger(__name__)

_TEXT_COLUMNS = ("prompt", "instruction", "question", "text", "input")
_PROMPT_LIST_KEYS = ("prompts", "instructions", "questions", "texts", "inputs", "queries", "data", "items", "examples")
_LIST_START = re.compile(r"\s*\[\s*")
_LIST_SEPARATOR = re.compile(r"\s*(?:,\s*(?![\s\]])|(?P<end>\]\s*\Z))")


@dataclass(slots=True)
class JsonLine:
    """A line whose parsing is deferred, so that a file's records can be counted quickly."""

    text: str

    def parse(self, location: str) -> Any:
        try:
            validate_record_size(len(self.text))
            return parse_json(self.text)
        except json.JSONDecodeError as error:
            raise UserError(f"{location}: not JSON ({error.msg}); give one object on each line") from None
        except UserError as error:
            raise UserError(f"{location}: {error}") from None


def iterate_json_records(
    path: Path, text: str, expects_lines: bool, prompt_keys: Collection[str]
) -> Iterator[tuple[str, Any]]:
    if not (lines := list(islice(iterate_lines(text), 2))):
        return
    first_number, first_line = lines[0][0], lines[0][1].strip()
    if (expects_lines and first_line.startswith('{"')) or (len(lines) > 1 and _is_complete_value(first_line)):
        yield from ((f"line {number}", JsonLine(line)) for number, line in iterate_lines(text))
        return
    try:
        if first_line.startswith("["):
            yield from _number_items(_iterate_list(path, text), prompt_keys, f"line {first_number}")
            return
        with prefix_errors(str(path)):
            validate_record_size(len(text))
            document = parse_json(text)
            items = _unwrap_document(path, document, prompt_keys) if isinstance(document, dict) else [document]
        yield from _number_items(iter(items), prompt_keys, f"line {first_number}")
    except json.JSONDecodeError as error:
        hint = "" if first_line.startswith(("[", "{")) else "; a file of plain text needs a name that ends in .txt"
        raise UserError(f"{path}, line {error.lineno}: not JSON ({error.msg}){hint}") from None


def _is_complete_value(line: str) -> bool:
    try:
        validate_record_size(len(line))
        parse_json(line)
    except json.JSONDecodeError:
        return False
    except UserError:
        return not line.startswith("[")  # parsing the record reports the error, with its location
    return True


def _iterate_list(path: Path, text: str) -> Iterator[Any]:
    """Parse one item at a time, so that the size limit applies to each, and `limit` ends the parsing."""
    position = start.end() if (start := _LIST_START.match(text)) else 0
    if text.startswith("]", position) and not text[position + 1 :].strip():
        return
    for number in count(1):
        try:
            item, end = parse_json_at(text, position)
            validate_record_size(end - position)
        except UserError as error:
            raise UserError(f"{path}, item {number}: {error}") from None
        if not (separator := _LIST_SEPARATOR.match(text, end)):
            remainder = text[end:].lstrip()
            reason = {",": "Illegal trailing comma", "]": "Extra data"}.get(remainder[:1], "Expecting ',' or ']'")
            raise json.JSONDecodeError(reason, text, len(text) - len(remainder))
        yield item
        if separator["end"]:
            return
        position = separator.end()


def _number_items(items: Iterator[Any], prompt_keys: Collection[str], location: str) -> Iterator[tuple[str, Any]]:
    """A list of messages is one record, at `location`."""
    for number, item in enumerate(items, 1):
        if number == 1 and _is_message(item, prompt_keys):
            yield location, [item, *items]
        else:
            yield f"item {number}", item


def _is_message(item: Any, prompt_keys: Collection[str]) -> bool:
    return isinstance(item, dict) and has_any_key(item, ["role"]) and not has_any_key(item, prompt_keys)


def _unwrap_document(path: Path, document: dict[str, Any], prompt_keys: Collection[str]) -> Iterable[Any]:
    """Return the records of an object: it is a table of columns, one record, or a wrapper of one list."""
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    column_keys = _TEXT_COLUMNS if prompt_keys is PROMPT_KEYS else prompt_keys
    columns = {key: value for key, value in lists.items() if normalize_key(key) in column_keys}
    if any(all(isinstance(cell, str) for cell in column) for column in columns.values()):
        is_table = len(lists) == len(document) and len(set(map(len, lists.values()))) == 1
        if is_table and not has_any_key(document, ["stop", "stop_token_ids", "bad_words", "tools"]):
            return (dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))
    if has_any_key(document, prompt_keys) or len(lists) != 1:
        return [document]
    ((list_key, items),) = lists.items()
    other_keys = [key for key in document if key != list_key]
    if shared_keys := [key for key in other_keys if has_any_key([key], OPTION_KEYS | CONTEXT_KEYS)]:
        raise UserError(
            f"{shared_keys[0]!r:.80} is either metadata or a part of each record in {list_key!r:.80}; "
            "remove it, or set it in each record"
        )
    if other_keys and any(isinstance(item, str) for item in items) and not has_any_key([list_key], _PROMPT_LIST_KEYS):
        raise UserError(
            f"{list_key!r:.80} is either the list of prompts or a field of one record; "
            "rename it to prompts, or set prompt_template"
        )
    if other_keys:
        log.warning("%s: ignoring the keys %.200s", path, ", ".join(other_keys))
    return items
