"""Find what a model's chat writes around its messages, without showing it a user's text."""

import contextlib
import importlib.util
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from vllm_ext_ascend import isolation
from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.logs import logger

# Most chats are written as text. Some, such as Mistral's, only ever exist as tokens.
Piece: TypeAlias = str | list[int]
# Takes the messages and the template's variables.
Write: TypeAlias = Callable[[list[dict[str, str]], dict[str, Any]], Piece]
_MESSAGE = "ExtAscendMessage"
_NO_THINKING = {"enable_thinking": False, "thinking": False}


class Chat:
    def __init__(self, tokenizer: Any, write: Write) -> None:
        self.tokenizer, self._write = tokenizer, write

    @classmethod
    def of_renderer(
        cls,
        renderer: Any,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        content_format: str = "auto",
    ) -> "Chat":
        """Return the chat as vLLM's renderer writes it for a server with these options."""
        from vllm.renderers import ChatParams
        from vllm.utils.mistral import is_mistral_tokenizer

        fixed = {**(variables or {}), "tokenize": is_mistral_tokenizer(renderer.tokenizer)}

        def write(messages: list[dict[str, str]], more: dict[str, Any]) -> Piece:
            params = ChatParams(template, content_format, fixed | more)
            _, prompt = renderer.render_messages(messages, params)
            return prompt["prompt_token_ids"] if "prompt_token_ids" in prompt else prompt["prompt"]

        return cls(renderer.tokenizer, write)

    @classmethod
    def of_template(cls, tokenizer: Any) -> "Chat":
        def write(messages: list[dict[str, str]], variables: dict[str, Any]) -> Piece:
            return tokenizer.apply_chat_template(messages, tokenize=False, **variables)

        return cls(tokenizer, write)

    def pieces(self, messages: int = 1) -> list[Piece]:
        """Return what stands around an odd number of messages, up to the reply's first word."""
        pieces = self._split(self._render([_MESSAGE] * messages), messages)
        # Some replies open with more than the generation prompt, such as a channel's name.
        with contextlib.suppress(InputError):  # A chat need not write one that ends in a reply.
            opening = self._split(self._render([_MESSAGE] * (messages + 1)), messages + 1)[-2]
            if opening[: len(pieces[-1])] == pieces[-1]:
                pieces[-1] = opening
        if isinstance(last := pieces[-1], str) and last.rstrip().endswith("<think>"):
            pieces[-1] = f"{last}</think>\n\n"  # A template with no switch for thinking.
        return pieces

    def marks(self, messages: int = 1) -> list[list[int]]:
        """Return the `pieces` as tokens."""
        return [self._encode(p) if isinstance(p, str) else p for p in self.pieces(messages)]

    def strips_messages(self) -> bool:
        padded = f" {_MESSAGE}\t"
        written = self._render([padded])
        return isinstance(written, str) and padded not in written

    def _render(self, contents: list[str]) -> Piece:
        turns = zip(itertools.cycle(("user", "assistant")), contents)
        messages = [{"role": role, "content": content} for role, content in turns]
        variables = _NO_THINKING | {"add_generation_prompt": len(messages) % 2 == 1}
        try:
            return self._write(messages, variables)
        except Exception as error:  # A template may raise anything.
            raise InputError(f"the model cannot chat ({first_line(error)})") from error

    def _split(self, written: Piece, messages: int) -> list[Piece]:
        pieces: list[Piece] = []
        if isinstance(written, str):
            pieces += written.split(_MESSAGE)
        else:
            message = self._encode(_MESSAGE)
            size = len(message)
            starts = [i for i in range(len(written)) if written[i : i + size] == message]
            spans = zip([-size, *starts], [*starts, len(written)], strict=True)
            pieces += [written[start + size : end] for start, end in spans]
        if len(pieces) != messages + 1:
            raise InputError("the model cannot chat (its template does not show a message once)")
        return pieces

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def checkpoint_marks(folder: Path, tokenizer: Any, messages: int = 1) -> list[list[int]] | None:
    """Return the `marks` of a model that no engine holds, or None if it cannot chat."""
    if tokenizer.chat_template:  # Then vLLM's renderer would run just this.
        with contextlib.suppress(InputError):
            return Chat.of_template(tokenizer).marks(messages)
    if importlib.util.find_spec("vllm") is None:
        logger.warning(f"{folder} has no usable chat template, and vLLM is not here to write one")
        return None
    try:  # Apart, as vLLM registers its own classes of config with Transformers.
        return isolation.call(f"{__name__}:_rendered_marks", str(folder), messages)
    except isolation.CallError as cause:
        logger.warning(f"vLLM writes no chat for {folder}, so it is read as plain text: {cause}")
        return None


def _rendered_marks(folder: str, messages: int) -> list[list[int]]:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.renderers import renderer_from_config

    # Set afterwards, or vLLM would ask whether this machine can run the model.
    config = VllmConfig()
    config.model_config = ModelConfig(folder, hf_overrides={"quantization_config": None})
    return Chat.of_renderer(renderer_from_config(config)).marks(messages)
