"""The schema of the `runtime` group. It does not import torch, so a config can be validated before that import."""

from typing import Annotated, Literal

from pydantic import Field

from .schema import Schema

WeightFormat = Literal["native", "int8"]  # the keys of `LINEAR_METHODS`, whose module imports torch


class RuntimeSettings(Schema):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    backend: Literal["auto", "torch", "numba", "triton"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32", "float64"] = "auto"
    weights: WeightFormat = "native"
    threads: Annotated[int, Field(ge=1, le=1024)] | Literal["auto"] = "auto"
    max_batch: Annotated[int, Field(ge=1, le=1024)] | Literal["auto"] = "auto"
