"""Parses text values as users type them on the command line or in a spreadsheet cell."""

import csv
import json
import re
from contextlib import suppress
from typing import Any


def unescape_text(text: str) -> str:
    """Replace the escapes for a newline, a tab and a backslash."""
    return re.sub(r"\\([nt\\])", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], "\\"), text)


def parse_text_list(value: str) -> list[Any]:
    """Parse one string or a bracketed list. Nested JSON lists are token ids; all other items stay strings."""
    if not (value.startswith("[") and value.endswith("]")):
        return [unescape_text(value)]
    with suppress(ValueError, RecursionError):
        if all(isinstance(item, str | list) for item in json.loads(value, strict=False)):
            return list(json.loads(value, strict=False))
    quote = "'" if value[1] == "'" else '"'
    return [unescape_text(item) for item in next(csv.reader([value[1:-1]], quotechar=quote, skipinitialspace=True))]
