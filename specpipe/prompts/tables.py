"""Splits a CSV or TSV file into rows of text cells, and refuses a header or a quote that has two readings."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..core.errors import UserError
from .cells import TableRow
from .keys import KNOWN_KEYS, normalize_key
from .limits import MAX_COLUMN_COUNT, MAX_RECORD_CHARACTERS, MAX_TABLE_LINE_COUNT, validate_record_size

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 10  # a title may precede the header, which must be within this many lines that are not blank
_MAX_HEADER_CHARACTERS = 2**16
_QUOTE_HINT = 'enclose the cell in quotes and double each quote in it, as in """a"" b"'


@dataclass(frozen=True)
class _Header:
    line_index: int
    line: str
    delimiter: str
    names: list[str]
    known_count: int

    @property
    def name_count(self) -> int:
        return sum(map(bool, self.names))

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each delimiter, as in `id, prompt`. Such spaces are then not part of any cell."""
        return 0 < self.line.count(self.delimiter + " ") == self.line.rstrip(self.delimiter).count(self.delimiter)


def iterate_table_rows(
    path: Path, text: str, default_delimiter: str, prompt_keys: Collection[str]
) -> Iterator[tuple[str, TableRow]]:
    if (line_count := text.count("\n")) > MAX_TABLE_LINE_COUNT:
        raise UserError(f"{path} has {line_count} lines; the limit for a table is {MAX_TABLE_LINE_COUNT}")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    header = _find_header(path, text, default_delimiter, prompt_keys)
    row_lines: list[str] = []  # the physical lines of the current row

    def iterate_physical_lines() -> Iterator[str]:
        row_size = 0
        for match in islice(re.finditer(r".*\n|.+", text), header.line_index + 1, None):
            row_size = (row_size if row_lines else 0) + len(line := match[0])
            validate_record_size(row_size)
            row_lines.append(line)
            yield line

    names, line_number = header.names, header.line_index + 1
    reader = csv.reader(
        iterate_physical_lines(), delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True
    )
    try:
        _validate_names(names)
        line_number += 1
        has_unnamed_columns, header_line = "" in names[1:], header.line.strip()
        for cells in reader:
            if any(map(str.strip, cells)):
                if len(cells) > len(names) or has_unnamed_columns:
                    _validate_unnamed_cells(cells, header)
                if row_lines[0].strip("\ufeff \r\n") == header_line:
                    raise UserError("this is either a second header or a row; delete it, or use JSONL")
                if '"' in row_lines[0] and not header_line.endswith('"'):  # a quoted header implies a quoting writer
                    if len(row_lines) > 1:
                        _validate_multiline_row(row_lines, cells, header, f"{path}, line {line_number}")
                    elif header.delimiter == "\t":
                        _validate_tsv_quotes(row_lines[0])
                yield f"line {line_number}", TableRow(names, cells)
            line_number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise UserError(f"{path}, line {line_number}: {_describe_csv_error(error, row_lines)}") from None
    except UserError as error:
        raise UserError(f"{path}, line {line_number}: {error}") from None


def _find_header(path: Path, text: str, default_delimiter: str, prompt_keys: Collection[str]) -> _Header:
    """Return the first line that names a prompt column, unless it is a one-cell title above a wider header."""
    lines = enumerate(io.StringIO(text[: MAX_HEADER_LINE * _MAX_HEADER_CHARACTERS]))
    content_lines = ((index, line.rstrip("\r\n")) for index, line in lines if re.search(r'[^\s,;|"]', line))
    first_lines = list(islice(content_lines, MAX_HEADER_LINE))
    header, header_rank = None, 0
    for rank, (index, line) in enumerate(first_lines):
        has_title = header is None or header.name_count == 1
        delimiters = default_delimiter + DELIMITERS if header is None or has_title else header.delimiter
        if not (candidate := _parse_header(index, line, delimiters, prompt_keys)):
            continue
        if header is None or (has_title and candidate.known_count > 1 and rank == header_rank + 1):
            header, header_rank = candidate, rank
        elif _is_alternative_header(candidate, header, is_adjacent=rank == header_rank + 1):
            raise UserError(
                f"{path}: the header is either line {header.line_index + 1} ({header.line!r:.80}) or line "
                f"{index + 1} ({line!r:.80}); delete the other one, or use JSONL"
            )
        if '"' in line and header is not candidate:
            break
    if header is None:
        raise UserError(f"{path} needs a header with one of the columns {', '.join(prompt_keys)}, or prompt_template")
    if header_rank:
        log.warning("%s: line %d is the header; ignoring the title above it", path, header.line_index + 1)
    return header


def _parse_header(index: int, line: str, delimiters: str, prompt_keys: Collection[str]) -> _Header | None:
    """Split `line` at the delimiter that gives the most known column names, and then the most columns."""
    headers, line = [], line.replace("\r", " ")
    for delimiter in delimiters:
        names = list(map(normalize_key, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))
        if any(name in prompt_keys for name in names):
            known_count = sum(name in KNOWN_KEYS or name in prompt_keys for name in names)
            headers.append(_Header(index, line, delimiter, names, known_count))
    return max(headers, key=lambda header: (header.known_count, len(header.names)), default=None)


def _is_alternative_header(line: _Header, header: _Header, is_adjacent: bool) -> bool:
    """A row may contain a column's name as a value, such as the category "question"."""
    if header.name_count == 1 < line.name_count:
        return True
    return (
        is_adjacent
        and "prompt" not in header.names
        and ("prompt" in line.names or line.known_count > header.known_count)
    )


def _validate_names(names: list[str]) -> None:
    if len(names) > MAX_COLUMN_COUNT:
        raise UserError(f"the header has {len(names)} columns; the limit is {MAX_COLUMN_COUNT}")
    name, occurrence_count = Counter(filter(None, names)).most_common(1)[0]
    if occurrence_count > 1:
        raise UserError(f"the column {name:.80} appears twice")


def _validate_unnamed_cells(cells: list[str], header: _Header) -> None:
    """Only the first column, where pandas and R write a row index, may have values and no name."""
    hint = f"quote text that contains {header.delimiter!r}"
    if len(cells) > len(header.names):
        raise UserError(f"more cells than the header has; {hint}")
    for index, cell in enumerate(cells):
        if index and not header.names[index] and cell.strip():
            raise UserError(f"{cell!r:.80} is in column {index + 1}, which has no name; name it, or {hint}")


def _validate_multiline_row(lines: list[str], cells: list[str], header: _Header, location: str) -> None:
    """Refuse a quoted cell whose lines are also rows: two stray quotes would merge the rows between them."""
    if len(header.names) == 1 and header.delimiter == "\t":
        log.warning("%s: a quote makes %d lines one prompt", location, len(lines))
    if not any("\n" in cell and header.delimiter in cell for cell in cells):
        return
    rows = [line.rstrip("\r\n").split(header.delimiter) for line in lines if line.strip()]
    if len(rows) > 1 and _are_table_rows(rows, header):
        raise UserError(
            f"the quote in {lines[0].rstrip()!r:.80} either opens a cell of {len(lines)} lines or is text in the "
            f"first of {len(rows)} rows; for one cell use JSONL, and for text {_QUOTE_HINT}"
        )


def _are_table_rows(rows: list[list[str]], header: _Header) -> bool:
    is_rectangular = all(len(row) == len(header.names) for row in rows)
    if len(header.names) == 1 or any(len(row) == 1 for row in rows):
        return False
    if header.delimiter == "\t" and all(len(row) <= len(header.names) and row[0].strip() for row in rows):
        return True
    # Prose has commas, so a column must also look like ids or labels: its cells differ at most in their numbers.
    columns = islice(zip(*rows, strict=False), None if is_rectangular else 1)
    return any(column[0].strip() and len({re.sub("[0-9]+", "0", cell) for cell in column}) == 1 for column in columns)


def _validate_tsv_quotes(line: str) -> None:
    """Some TSV writers quote and others never do. None that leaves the header unquoted quotes plain text."""
    for cell in line.rstrip("\r\n").split("\t"):
        if re.fullmatch(r'"[^\s",;]([^",;]*[^\s",;])?"', cell):
            raise UserError(
                f"the quotes of {cell:.80} either enclose the cell or are text; remove them, or {_QUOTE_HINT}"
            )


def _describe_csv_error(error: csv.Error, lines: list[str]) -> str:
    line = f"{lines[0].rstrip()!r:.80}"
    if "unexpected end" in str(error):
        return f"unexpected end of the file: a quote in {line} is never closed; if it is text, {_QUOTE_HINT}"
    if "expected after" in str(error):
        return f"a quote opens a cell in {line}, and text follows its closing quote; if it is text, {_QUOTE_HINT}"
    return f"{line} has a carriage return outside quotes" if "new-line" in str(error) else str(error)
