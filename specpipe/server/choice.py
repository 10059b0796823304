"""One choice of a reply. A reply without streaming takes one update, after the generation has finished."""

from typing import Any

from ..api.generation import Generation
from ..model.tokenizer import Tokenizer
from .errors import ApiError
from .fields import Call
from .logprobs import LogprobsFormatter, list_output_tokens, list_prompt_tokens
from .message_parser import MessageParser


class Choice:
    def __init__(
        self, call: Call, index: int, generation: Generation, tokenizer: Tokenizer, parser: MessageParser, echo: str
    ) -> None:
        self._call, self._index, self.generation, self._parser, self._echo = call, index, generation, parser, echo
        self._formatter = LogprobsFormatter(tokenizer)
        self._text_length = self.token_count = 0  # of the updates so far
        self._has_started = self.is_complete = False

    def take_update(self) -> dict[str, Any] | None:
        """Return the choice's part of the next chunk, or None if it has nothing new."""
        call, generation, result = self._call, self.generation, self.generation.result
        is_final = generation.finished  # read before `progress`, which is then final too
        text_length, token_count = generation.progress
        if self.is_complete or not (is_final or token_count > self.token_count):
            return None
        if is_final and result.finish_reason in ("error", "cancelled"):
            is_engine_error = generation.error or result.finish_reason == "cancelled"
            raise ApiError(500, "the engine failed") if is_engine_error else ApiError(400, str(result.finish_detail))
        if call.is_prompt_only:
            text_length = token_count = 0
        text, span = result.text[self._text_length : text_length], slice(self.token_count, token_count)
        update: dict[str, Any] = {"index": self._index}
        if call.is_chat:
            update["delta" if call.fields.stream else "message"] = self._build_message(text, is_final)
        else:
            update["text"] = text if self._has_started else self._echo + text
        if not call.fields.parallel_tool_calls and self._parser.call_count:
            is_final = True
            generation.cancel()
        update |= {"logprobs": self._format_logprobs(span), "finish_reason": self._get_reason() if is_final else None}
        if call.fields.return_token_ids:
            update["token_ids"] = result.token_ids[span]
        if not self._has_started:
            update |= self._describe_prompt()
        self._text_length, self.token_count, self._has_started = text_length, token_count, True
        self.is_complete = is_final
        return update

    def _build_message(self, text: str, is_final: bool) -> dict[str, Any]:
        delta, fields = self._parser.parse_text(text, is_final), self._call.fields
        message: dict[str, Any] = {} if self._has_started else {"role": "assistant"}
        message["content"] = delta.content or (None if delta.tool_calls or delta.reasoning else "")
        if delta.reasoning:  # the names of llama.cpp and of vLLM
            message |= {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning}
        if calls := delta.tool_calls[: None if fields.parallel_tool_calls else 1]:
            message["tool_calls"] = calls
            for call in () if fields.stream else calls:
                del call["index"]
        return message

    def _get_reason(self) -> str:
        is_cut_off = self.generation.result.finish_reason != "stop" or self._call.is_prompt_only
        if self._parser.call_count and not (is_cut_off and self._call.fields.parallel_tool_calls):
            return "tool_calls"
        return "length" if is_cut_off else "stop"

    def _format_logprobs(self, span: slice) -> dict[str, Any] | None:
        generation, result = self.generation, self.generation.result
        if result.logprobs is None:
            return None
        tokens = list_output_tokens(result, span)
        if self._call.is_chat:
            return self._formatter.format_for_chat(tokens)
        if self._call.fields.echo and result.prompt_logprobs is not None and not self._has_started:
            tokens = list_prompt_tokens(result, generation.request.prompt) + tokens
        return self._formatter.format_for_completions(tokens)

    def _describe_prompt(self) -> dict[str, Any]:
        fields, prompt, description = self._call.fields, self.generation.request.prompt, dict[str, Any]()
        if fields.return_token_ids:
            description["prompt_token_ids"] = prompt
        if fields.prompt_logprobs is not None:
            tokens = list_prompt_tokens(self.generation.result, prompt)
            description["prompt_logprobs"] = self._formatter.format_prompt_logprobs(tokens)
        return description
