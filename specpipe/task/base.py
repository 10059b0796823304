"""The base class of tasks."""

from abc import ABC, abstractmethod
from pathlib import Path

from ..config.job import Job


class Task(ABC):
    locks_output_dir = True  # False for a task that can run while another one writes there

    @abstractmethod
    def run(self, job: Job, output_dir: Path) -> float | None:
        """Return the decode throughput in tokens per second, or None if the task measures none."""
