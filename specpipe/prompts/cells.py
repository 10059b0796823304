"""Converts the text cells of a table's row to the types of their columns."""

import csv
import json
import re
from dataclasses import dataclass
from typing import Any

from ..config.text_values import parse_text_list
from ..core.errors import UserError, prefix_errors
from .json_values import parse_json
from .keys import CHAT_LOG_KEYS, FALLBACK_ID_KEYS, ID_KEYS, OPTION_KEYS, SYSTEM_KEYS

_LIST_COLUMNS = ("stop", "bad_words", "logits.bad_words")
_ID_COLUMNS = frozenset((*ID_KEYS, *FALLBACK_ID_KEYS))
_LABEL_COLUMNS = _ID_COLUMNS | {"category", "url", "method", "reasoning_effort"}
_TEXT_COLUMNS = {*SYSTEM_KEYS, "prediction", "logits.regex", "logits.grammar"}
_JSON_COLUMNS = OPTION_KEYS | {*CHAT_LOG_KEYS, "messages", "turns", "token_ids", "history", "body"}


@dataclass(slots=True)
class TableRow:
    names: list[str]  # normalized
    cells: list[str]  # as saved; fewer than `names` if the row is short

    def get_cells(self) -> dict[str, str]:
        return {
            name: self.cells[index] if index < len(self.cells) else "" for index, name in enumerate(self.names) if name
        }


def convert_cells(cells: dict[str, str]) -> dict[str, Any]:
    """A blank cell is an absent key, except that whitespace can be a stop string."""
    return {
        name: _convert_cell(name, cell)
        for name, cell in cells.items()
        if cell.strip() or (cell and name in _LIST_COLUMNS)
    }


def _convert_cell(name: str, cell: str) -> Any:
    """An invalid cell stays a string, which the schema then rejects."""
    if name in _LABEL_COLUMNS:
        number = name in _ID_COLUMNS and re.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0)?", cell.strip())
        return int(number[1]) if number else cell.strip()
    if name in _LIST_COLUMNS:
        return _convert_list(name, cell)
    if name in _TEXT_COLUMNS or not (name in _JSON_COLUMNS or name.startswith("logits.")):
        return cell
    cell = cell.strip()
    if number := re.fullmatch(r"(-?[0-9]{1,15})\.00?", cell):  # as pandas writes integers; "1.000" may be 1000
        return int(number[1])
    with prefix_errors(name):
        try:
            return parse_json(cell.lower() if cell.lower() in ("true", "false") else cell)
        except json.JSONDecodeError:
            return cell


def _convert_list(name: str, cell: str) -> Any:
    is_list = cell.strip().startswith("[") and cell.strip().endswith("]")
    try:
        items = parse_text_list(cell.strip() if is_list else cell)
    except (csv.Error, RecursionError, ValueError):
        raise UserError(f"{name}: should be a string or a list of strings, got {cell!r:.80}") from None
    return items[0] if name == "stop" and not is_list else items
