"""Find the text in a record: chat messages, ShareGPT, Alpaca, or a saved reply of an API."""

import json
from collections.abc import Iterator
from typing import Any

from vllm_ext_ascend.errors import InputError

# The columns that hold text, in the order of a conversation. A record gives all that it has.
COLUMNS = (
    *("system", "system_prompt", "instructions", "history", "request", "body"),
    *("messages", "conversations", "conversation", "instruction", "context", "input", "inputs"),
    *("prompt", "question", "query", "problem", "reasoning_content", "reasoning", "thinking"),
    *("text", "content", "message", "response", "responses"),
    *("completion", "completions", "output", "outputs", "answer", "solution", "choices"),
    *("chosen", "rejected", "tool_calls"),
)
# Within a column, these hold text too. Roles, ids, types, images and signatures do not.
_INNER = (
    *COLUMNS,
    *("human", "user", "assistant", "gpt", "value", "parts", "summary", "delta", "refusal"),
    *("thought", "reasoning_details", "candidates", "function_call"),
)
_CALLS = ("tool_calls", "function_call", "tool_use")
_NO_TEXT = ("type", "finish_reason", "error", "inline_data")


def texts(value: Any, key: str = "") -> Iterator[str]:
    """Yield the text within a column's value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from texts(item, key)
    elif isinstance(value, dict):
        if key in _CALLS or value.get("type") in _CALLS:
            yield json.dumps(value.get("function", value), ensure_ascii=False, default=str)
        elif inner := [name for name in _INNER if name in value]:
            # Servers give one reasoning under two names.
            yield from dict.fromkeys("\n".join(filter(None, texts(value[n], n))) for n in inner)
        elif value.keys() & {"role", "from"} and value.keys().isdisjoint(_NO_TEXT):
            keys = ", ".join(map(str, value))
            raise InputError(f"has a message without content, only {keys}; put its text there")
    elif isinstance(value, int | float) and value == value:  # NaN is pandas' empty cell.
        yield str(value)
