"""Converts a native, Spec-Bench, OpenAI, ShareGPT or Alpaca record to requests."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from ..core.errors import UserError
from ..core.request import Request
from ..core.schema import Schema, Text
from .batch_lines import parse_batch_line
from .cells import TableRow, convert_cells
from .keys import (
    ANSWER_KEYS,
    CHAT_LOG_KEYS,
    CONTEXT_KEYS,
    FALLBACK_ID_KEYS,
    ID_KEYS,
    NATIVE_KEYS,
    OPENAI_KEYS,
    PROMPT_KEYS,
    REQUEST_KEYS,
    SYSTEM_KEYS,
    normalize_key,
)
from .messages import extract_turns, get_turn_text, parse_message, remove_final_answer
from .openai_settings import convert_settings, merge_fields, omit_nulls
from .template import PromptTemplate

_LABEL_KEYS = {*ID_KEYS, *FALLBACK_ID_KEYS, "category"}  # they keep their meaning when a template uses them
_INPUT_KEYS = CONTEXT_KEYS | set(PROMPT_KEYS)


class _Turns(Schema):
    turns: Annotated[list[Text], Field(min_length=1)]


class SkippedRecord(Exception):
    """A logged chat that cannot be replayed. The message gives the reason."""


@dataclass(slots=True)
class ParsedRecord:
    requests: list[Request]  # more than one only for a completions body with a list of prompts
    later_turns: list[str]
    sample_count: int | None
    fallback_ids: dict[str, int | str]  # by key; empty if the record has an id


@dataclass
class RecordParser:
    template: PromptTemplate | None = None
    max_turns: int | None = None
    continue_final_message: bool = False  # the run's default
    ignored_keys: set[str] = field(default_factory=set)
    removed_answer_count: int = 0

    def parse(self, record: Any, default_id: int) -> ParsedRecord:
        """Raises pydantic's ValidationError, UserError or SkippedRecord."""
        fields, rendered_prompt = self._read_fields(record)
        if rendered_prompt is None and isinstance(fields.get("body"), dict):
            prompts, sample_count = parse_batch_line(fields)
        else:
            prompts = [self._pop_prompt(fields) if rendered_prompt is None else {"prompt": rendered_prompt}]
            sample_count = None
        options, record_id = (
            self._pop_options(fields),
            next((fields.pop(key) for key in ID_KEYS if key in fields), None),
        )
        if rendered_prompt is None:
            _validate_no_unused_input(fields)
        later_turns: list[str] = []
        if "turns" in prompts[0]:
            prompts[0]["prompt"], *later_turns = _Turns(turns=prompts[0].pop("turns")).turns[: self.max_turns]
        if sample_count is not None:
            options = merge_fields(options, {"n": sample_count})
        sample_count = options.pop("n", None)
        requests = [
            self._build_request(merge_fields(options, prompt) | {"id": request_id})
            for prompt, request_id in zip(prompts, _list_ids(record_id, default_id, len(prompts)), strict=True)
        ]
        self.ignored_keys.update(fields.keys() - ANSWER_KEYS)
        return ParsedRecord(requests, later_turns, sample_count, _get_fallback_ids(fields) if record_id is None else {})

    def _read_fields(self, record: Any) -> tuple[dict[str, Any], str | None]:
        """Return the fields, without those that the template uses, and the template's text."""
        fields = record.get_cells() if isinstance(record, TableRow) else _normalize_record(record)
        prompt = None
        if self.template:
            prompt, template_keys = self.template.render(fields), set(self.template.keys) - _LABEL_KEYS
            fields = {key: value for key, value in fields.items() if key not in template_keys}
        return convert_cells(fields) if isinstance(record, TableRow) else fields, prompt

    def _pop_prompt(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return one of NATIVE_KEYS with its value, and for a logged chat also `system`."""
        keys = [key for key in PROMPT_KEYS if key in fields]
        if not keys or (len(keys) > 1 and keys[1] in NATIVE_KEYS):
            raise UserError(
                f"needs exactly one of {', '.join(PROMPT_KEYS)}, or prompt_template; "
                f"it has {', '.join(fields) or 'no keys':.200}"
            )
        value = fields.pop(key := keys[0])
        for duplicate_key in [other for other in keys[1:] if fields[other] == value and key != "instruction"]:
            del fields[duplicate_key]
        if key == "body":
            raise UserError("body should be an OpenAI request; to use it as text, set prompt_template={body}")
        if key == "turn_1":
            turns = {_get_turn_number(name): fields.pop(name) for name in list(fields) if _is_turn_key(name)}
            return {"turns": [text for _, text in sorted((turns | {1: value}).items())]}
        if key == "instruction" and isinstance(value, str):
            return {"turns": _pop_alpaca_turns(value, fields)}
        if key in CHAT_LOG_KEYS:
            return self._convert_chat_log(key, value, fields.get("continue_final_message", self.continue_final_message))
        if key == "token_ids" or not isinstance(value, list):
            return {key if key in NATIVE_KEYS else "prompt": value}
        if key == "turns":
            return {"turns": list(map(get_turn_text, value))}
        if key == "messages" or any(isinstance(item, dict) for item in value):
            return {"messages": list(map(parse_message, value))}
        if len(value) != 1:
            raise UserError(
                f"{key} is a list, so it is either separate prompts or the turns of one chat; "
                f"give each prompt its own record, or rename {key} to turns"
            )
        return {"prompt": value[0]}

    def _convert_chat_log(self, key: str, items: Any, is_continued: bool) -> dict[str, Any]:
        if not isinstance(items, list):
            raise UserError(f"{key} should be a list of messages; to use it as text, set prompt_template={{{key}}}")
        if is_continued:
            return {"messages": list(map(parse_message, items))}
        turns, system_messages = extract_turns(key, items, self.ignored_keys)
        if not turns:
            raise SkippedRecord("skipping a chat with no user message")
        if any(index > 0 for index, _ in system_messages):
            raise SkippedRecord(f"skipping a chat with a system message after its start; rename {key} to messages")
        return {"turns": turns} | ({"system": system_messages[0][1]} if system_messages else {})

    def _pop_options(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the fields of `Request` other than the prompt and the id, and `n`."""
        options: dict[str, Any] = {}
        settings, logits = {}, {}
        for key in list(fields):
            if key in OPENAI_KEYS:
                settings[key] = fields.pop(key)
            elif key in SYSTEM_KEYS:
                options = merge_fields(options, {"system": fields.pop(key)})
            elif key.startswith("logits."):
                logits[key.removeprefix("logits.")] = fields.pop(key)
            elif key in REQUEST_KEYS and key not in NATIVE_KEYS and key != "id":
                options = merge_fields(options, {key: fields.pop(key)})
        if logits:
            options = merge_fields(options, {"logits": logits})
        if isinstance(options.get("tools"), str):  # ShareGPT and xLAM encode the list as text
            options |= convert_cells({"tools": options.pop("tools")})
        if settings:
            settings["tools"] = options.pop("tools", None)
            options = merge_fields(options, convert_settings(settings))
        return options

    def _build_request(self, fields: dict[str, Any]) -> Request:
        request = Request.model_validate(fields)
        if not (messages := request.messages):
            return request
        if request.system and messages[0].role == "system" and messages[0].text != request.system:
            raise UserError("the record has both system and a different system message; remove one")
        if messages[-1].role != "assistant" or fields.get("continue_final_message", self.continue_final_message):
            return request
        self.removed_answer_count += 1
        return request.model_copy(update={"messages": remove_final_answer(messages)})


def _normalize_record(record: Any) -> dict[str, Any]:
    if isinstance(record, str):
        return {"prompt": record}
    if isinstance(record, list) and all(isinstance(item, dict) for item in record):
        return {"messages": record}
    if not isinstance(record, dict):
        raise UserError('should be an object, such as {"prompt": "..."}, or {"turns": [...]} for several turns')
    fields = {normalize_key(name): value for name, value in record.items() if value is not None}
    if len(fields) < len(record):
        for name, value in omit_nulls(record).items():
            merge_fields({normalize_key(name): value}, {normalize_key(name): fields[normalize_key(name)]})
    if "text" in fields and fields.get("role") in ("system", "assistant", "tool"):
        raise UserError(
            f"a record with role={fields['role']} and text is either a prompt or a message of a chat; "
            "remove role, or put the chat under messages, with content for text"
        )
    return fields


def _list_ids(record_id: Any, default_id: int, prompt_count: int) -> list[Any]:
    if record_id is None:
        return list(range(default_id, default_id + prompt_count))
    return [record_id] if prompt_count == 1 else [f"{record_id}/{index}" for index in range(prompt_count)]


def _get_fallback_ids(fields: dict[str, Any]) -> dict[str, int | str]:
    return {
        key: value
        for key, value in fields.items()
        if key in FALLBACK_ID_KEYS and (type(value) is int or (isinstance(value, str) and value.isprintable()))
    }


def _is_turn_key(key: str) -> bool:
    return key.startswith("turn_") and key[5:].isdecimal() and len(key) <= len("turn_999999")


def _get_turn_number(key: str) -> int:
    return int(key.removeprefix("turn_"))


def _pop_alpaca_turns(instruction: str, fields: dict[str, Any]) -> list[Any]:
    input_key = "input" if fields.get("input", "") != "" else "context"
    if type(input_text := fields.pop(input_key, "")) not in (str, int):
        raise UserError(f"{input_key} should be text, got {input_text!r:.80}; to use it as JSON, set prompt_template")
    history = fields.pop("history", [])
    if not (isinstance(history, list) and all(isinstance(turn, list) and 0 < len(turn) <= 2 for turn in history)):
        raise UserError("history should be a list of [instruction, answer]")
    parts = [part for part in (instruction, str(input_text)) if part]
    if isinstance(text := fields.get("text"), str) and "output" in fields and all(part in text for part in parts):
        del fields["text"]  # Alpaca's rendering of the same instruction with its answer
    return [*(turn[0] for turn in history), "\n\n".join(parts)]


def _validate_no_unused_input(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if (key in _INPUT_KEYS or _is_turn_key(key)) and value not in ("", [], {}):
            raise UserError(
                f"{key} would not be sent to the model, and it is either a part of the prompt or metadata; "
                "set prompt_template to the fields that form the prompt, such as '{context}\\n\\n{question}'"
            )
