"""Mistral's own tokenizer, with the parts of Transformers' usual interface that it lacks."""

from typing import Any

from transformers import MistralCommonBackend


class MistralTokenizer(MistralCommonBackend):
    chat_template = None  # Its chats exist only as tokens, which vLLM's renderer writes.

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return {}

    def encode(self, text: Any, *args: Any, **options: Any) -> Any:
        options.pop("split_special_tokens", None)  # It never takes text for a control token.
        return super().encode(text, *args, **options)
