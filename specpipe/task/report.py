"""`task=report`: ranks the runs under `output_dir`."""

import sys
from pathlib import Path

from ..config.job import Job
from ..output.objectives import ObjectiveName
from ..report.writer import write_report
from .base import Task


class Report(Task):
    """`trace` is the id of the prompt whose traced rounds are printed."""

    locks_output_dir = False  # it replaces only its own files, atomically

    def __init__(self, trace: int | str | None = None, objective: ObjectiveName | None = None) -> None:
        self.trace = None if trace is None else str(trace)
        self.objective_name = objective

    def run(self, job: Job, output_dir: Path) -> None:
        write_report(output_dir, sys.stdout, self.trace, self.objective_name)
