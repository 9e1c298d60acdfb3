"""Give every route, online and offline, WeMM's input format. All of them tokenize here."""

from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.renderers import ChatParams, TokenizeParams
from vllm.renderers.hf import HfRenderer
from vllm.transformers_utils.repo_utils import get_hf_file_bytes
from vllm.utils.async_utils import make_async

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.models.wemm import TEMPLATE_FILE
from vllm_ext_ascend.models.wemm.prompt import WeMMPrompt

# Of the input that this thread is rendering.
INSTRUCTION: ContextVar[object] = ContextVar("instruction", default=None)


class WeMMRenderer(HfRenderer):
    def __init__(self, config: VllmConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        model = config.model_config
        template = get_hf_file_bytes(TEMPLATE_FILE, model.model, model.revision)
        if template is None:
            raise InputError(f"{model.model} has no {TEMPLATE_FILE}; copy it from WeMM's release")
        self._template = template.decode("utf-8-sig")
        self._prompt = WeMMPrompt(self.tokenizer, self._template)
        self._tokenize_in_thread = make_async(self.tokenize_prompt, executor=self._executor)

    def _with_template(self, params: ChatParams) -> ChatParams:
        if params.chat_template and params.chat_template.strip() != self._template.strip():
            raise InputError(f"WeMM's vectors need its {TEMPLATE_FILE}; drop the other template")
        return replace(params, chat_template=self._template)

    def render_messages(self, messages: list[Any], params: ChatParams) -> Any:
        return super().render_messages(messages, self._with_template(params))

    async def render_messages_async(self, messages: list[Any], params: ChatParams) -> Any:
        return await super().render_messages_async(messages, self._with_template(params))

    def tokenize_prompt(self, prompt: dict[str, Any], params: TokenizeParams) -> dict[str, Any]:
        if params.needs_detokenization:  # The /detokenize route, which embeds nothing.
            return super().tokenize_prompt(prompt, params)
        if "prompt_embeds" in prompt or params.pad_prompt_tokens is not None:
            raise InputError("WeMM takes neither prompt_embeds nor padding; send text or media")
        limit = params.truncate_prompt_tokens
        if limit is None:  # Only a check: it refuses hopeless lengths before tokenizing them.
            params.apply_pre_tokenization(self.tokenizer, {"prompt": prompt.get("prompt") or ""})
        elif limit < 0:
            limit = params.max_input_tokens
        ids = prompt.get("prompt_token_ids")
        turn = self._prompt.as_turn(prompt["prompt"] if ids is None else self._prompt.text_of(ids))
        keep_end = (params.truncation_side or self.tokenizer.truncation_side) == "left"
        has_media = bool(prompt.get("multi_modal_data"))
        ids = self._prompt.encode(turn, has_media, limit, keep_end, INSTRUCTION.get())
        framed = {**prompt, "prompt": turn, "prompt_token_ids": ids}
        return params.apply_post_tokenization(self.tokenizer, framed)

    async def tokenize_prompt_async(self, prompt: dict[str, Any], params: TokenizeParams) -> Any:
        return await self._tokenize_in_thread(prompt, params)
