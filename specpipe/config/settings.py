"""The schema of a composed config, and the validation that needs no import of torch."""

from typing import Any

from ..core.errors import convert_validation_errors
from ..core.logits_settings import LogitsSettings
from ..core.request import Options, SampleCount
from ..core.runtime_settings import RuntimeSettings
from ..core.schema import BoundedPositive, Schema, Seed, Text
from .signatures import read_constructor_schema

STAGE_GROUPS = ("drafter", "tree", "verifier", "cache")
PART_GROUPS = (*STAGE_GROUPS, "task")


class ModelSettings(Schema):
    path: str
    revision: str | None = None


class Settings(Options):
    model: ModelSettings
    runtime: RuntimeSettings
    logits: LogitsSettings
    task: dict[str, Any]
    drafter: dict[str, Any]
    tree: dict[str, Any]
    verifier: dict[str, Any]
    cache: dict[str, Any]
    prompt: Text | None
    prediction: Text | None
    prompts: str | None
    prompt_template: Text | None
    limit: BoundedPositive | None
    max_turns: BoundedPositive | None
    n: SampleCount
    seed: Seed | None
    output_dir: str


def validate_settings(composed: dict[str, Any], groups: tuple[str, ...] = PART_GROUPS) -> Settings:
    """Reject unknown keys and values of the wrong type or range. No `_target_` is imported."""
    logits = composed.get("logits")
    if isinstance(logits, dict) and isinstance(logits.get("custom"), dict):
        logits = logits | {"custom": dict.fromkeys(logits["custom"], print)}  # any callable: only the names matter
    with convert_validation_errors():
        settings = Settings.model_validate(composed | {"logits": logits})
    for group in groups:
        _validate_part(group, composed[group])
    return settings


def _validate_part(group: str, node: Any) -> None:
    if not isinstance(node, dict) or not (schema := read_constructor_schema(str(node.get("_target_")))):
        return
    with convert_validation_errors(group):
        schema.validate_python({key: value for key, value in node.items() if key != "_target_"})
    if isinstance(sources := node.get("sources"), dict):
        for name, source in sources.items():
            _validate_part(f"{group}.sources.{name}", source)
