"""The limits on a prompts file, as docs/prompts.md states them."""

from ..core.errors import UserError

MAX_FILE_BYTES = 2**30
MAX_STREAM_BYTES = 2**28  # of a pipe, or of gzip data after decompression: their size is known only by reading
MAX_RECORD_CHARACTERS = 2**26
MAX_PROMPT_COUNT = 500_000
MAX_TABLE_LINE_COUNT = 10_000_000
MAX_COLUMN_COUNT = 1024


def validate_record_size(character_count: int) -> None:
    if character_count > MAX_RECORD_CHARACTERS:
        raise UserError(f"the record has {character_count} characters; the limit is {MAX_RECORD_CHARACTERS}")
