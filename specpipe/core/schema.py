"""Constrained types and the base model of typed settings."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

MAX_COUNT = 10**9  # of a setting with no smaller limit of its own; the sum of two fits in an int32

Positive = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
BoundedPositive = Annotated[int, Field(ge=1, le=MAX_COUNT)]
BoundedCount = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


def _validate_encodable(text: str) -> str:
    text.encode()  # a lone surrogate, from bytes that were not UTF-8, raises a ValueError
    return text


Text = Annotated[str, AfterValidator(_validate_encodable)]


def validate_json_value(value: Any) -> Any:
    """A chat template gets plain data only."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except TypeError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("the nesting is too deep") from None
    return value


JsonObject = Annotated[dict[str, Any], AfterValidator(validate_json_value)]


class Schema(BaseModel):
    """Rejects unknown keys, and does not coerce values to another type."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
