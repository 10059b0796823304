"""The `task` group: one entry point for each `task=` option, and the sweep callback.

The task classes import torch, so they are imported on first access: Hydra imports `task.sweep` before validation.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .base import Task
    from .bench import Bench
    from .chat import Chat
    from .describe import Describe
    from .export import Export
    from .generate import Generate
    from .report import Report
    from .serve import Serve
    from .train import Train
    from .tune import Tune

__all__ = ["Bench", "Chat", "Describe", "Export", "Generate", "Report", "Serve", "Task", "Train", "Tune"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".base" if name == "Task" else f".{name.lower()}", __name__), name)
