"""Reads `prompt` or the `prompts` file into conversations."""

from .conversation import Conversation, count_samples, read_conversations

__all__ = ["Conversation", "count_samples", "read_conversations"]
