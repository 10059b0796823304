"""The keys, or column names, that a record of a prompts file can have."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from ..core.request import Request
from .openai_settings import SETTING_KEYS

NATIVE_KEYS = ("prompt", "messages", "turns", "token_ids")
CHAT_LOG_KEYS = ("conversations", "conversation")
PROMPT_KEYS = (
    *NATIVE_KEYS,
    *CHAT_LOG_KEYS,
    "instruction",
    "question",
    "text",
    "input",
    "turn_1",
    "body",
)  # by priority
CONTEXT_KEYS = frozenset(  # data sets' names for text without which the prompt is incomplete
    {
        *("context", "contexts", "ctx", "ctxs", "passage", "passages", "paragraph", "paragraphs", "document"),
        *("documents", "article", "story", "background", "evidence", "table", "dialogue", "history", "premise"),
        *("hypothesis", "sentence", "choices", "options", "endings", "option_a", "choice_a", "query", "problem"),
        *("content", "inputs", "instructions", "questions", "prompts", "prefix", "suffix", "starter_code"),
        *("follow_up", "followup", "user_prompt", "user_message", "user_input", "input_text"),
    }
)
ANSWER_KEYS = frozenset({"reference", "output", "answer", "response", "completion"})  # ignored without a warning
ID_KEYS = ("id", "question_id", "custom_id")  # by priority
FALLBACK_ID_KEYS = (  # by priority; some data sets use these for labels that are not unique
    *("task_id", "prompt_id", "problem_id", "instance_id", "example_id", "sample_id", "request_id", "conversation_id"),
    *("query_id", "unique_id", "qid", "uid", "uuid", "_id"),
)
SYSTEM_KEYS = ("system", "system_prompt", "system_message")
REQUEST_KEYS = frozenset(Request.model_fields.keys() - {"turn", "sample"})
OPENAI_KEYS = SETTING_KEYS - REQUEST_KEYS
OPTION_KEYS = (REQUEST_KEYS | OPENAI_KEYS | set(SYSTEM_KEYS)) - {*NATIVE_KEYS, "id", "category"}
KNOWN_KEYS = OPTION_KEYS | ANSWER_KEYS | {*PROMPT_KEYS, *ID_KEYS, *FALLBACK_ID_KEYS, "category", "context"}


@lru_cache(maxsize=4096)
def normalize_key(name: str) -> str:
    key = re.sub(r"[\s-]+", "_", name.strip().lower())
    return f"turn_{int(turn[1])}" if (turn := re.fullmatch("turn_?([0-9]{1,6})", key)) else key


def has_any_key(names: Iterable[str], keys: Collection[str]) -> bool:
    return any(normalize_key(name) in keys for name in names)
