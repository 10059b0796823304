"""Keys that say which runs can be compared, from their config.json records."""

import json
from typing import Any

from ..output.directory import get_request_rate

METHOD_KEYS = ("drafter", "tree", "verifier", "task", "trace", "seed")  # they do not change the baseline's speed
ENGINE_KEYS = ("runtime", "cache")  # they change how the work runs
PROMPT_SOURCE_KEYS = ("prompt", "prediction", "prompts", "prompt_template", "limit", "max_turns")  # in prompts_sha256


def get_workload_key(record: dict[str, Any]) -> str:
    """Equal for runs of one task with the same model, requests, generation settings and request rate."""
    config, inputs = record.get("config", {}), record.get("inputs", {})
    ignored_keys = {*METHOD_KEYS, *ENGINE_KEYS, *PROMPT_SOURCE_KEYS}
    digests = {key: value for key, value in inputs.items() if key.partition(".")[0] not in ignored_keys}
    if "model.path" in digests:
        ignored_keys.add("model")
    settings = {key: value for key, value in config.items() if key not in ignored_keys}
    task = config.get("task", {}).get("_target_")
    return _dump_key([task, settings, digests, get_request_rate(record)])


def get_control_key(record: dict[str, Any], hardware_name: str | None) -> str:
    """Equal for benchmarks whose baselines differ only by the machine's drift."""
    config = record.get("config", {})
    return _dump_key([get_workload_key(record), [config.get(key) for key in ENGINE_KEYS], hardware_name])


def _dump_key(value: Any) -> str:
    """1 and 1.0 are the same setting."""
    normalized = json.loads(json.dumps(value), parse_float=lambda text: _simplify_number(float(text)))
    return json.dumps(normalized, sort_keys=True)


def _simplify_number(number: float) -> float:
    return int(number) if number.is_integer() else number
