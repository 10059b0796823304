"""The command line and sweep that a job comes from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Origin(NamedTuple):
    arguments: Sequence[str] = ()  # the overrides that reproduce this job as a single run
    options: Mapping[str, str | None] = {}  # the selected option of each config group
    sweep_directory: Path | None = None  # None for a single run
    is_parallel: bool = False  # whether a launcher may run other jobs of the sweep at the same time
