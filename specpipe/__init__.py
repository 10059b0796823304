"""Speculative decoding with the same tokens as plain decoding.

pipeline = specpipe.load("mode=recall", "logits.temperature=0.7")
print(pipeline.generate("Why is the sky blue?").text)
"""

from typing import TYPE_CHECKING

from .core.errors import UserError
from .core.request import Request, Result

if TYPE_CHECKING:
    from fastapi import FastAPI

    from .api.pipeline import Pipeline

__version__ = "0.4.0"
__all__ = ["Request", "Result", "UserError", "create_app", "load"]


def load(*overrides: str) -> "Pipeline":
    """The pipeline that the command line would build from the same overrides."""
    from .config.compose import compose
    from .config.settings import STAGE_GROUPS, validate_settings

    validate_settings(composed := compose(overrides), STAGE_GROUPS)
    from .config.job import Job  # it imports torch, which a config error does without

    pipeline = Job(composed).build_pipeline()
    pipeline.use_engine_thread()
    return pipeline


def create_app(*overrides: str) -> "FastAPI":
    """The ASGI application of `task=serve` with these overrides, for another server such as Ray Serve."""
    from .config.compose import compose
    from .config.settings import validate_settings

    validate_settings(composed := compose(["task=serve", *overrides]))
    from .config.job import Job
    from .config.parts import build_part
    from .task import Serve

    return build_part("task", composed["task"], Serve).create_app(Job(composed))
