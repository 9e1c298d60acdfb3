"""The methods that an engine offers, and which of them answers a question."""

from typing import Any, get_args

from vllm.config import VllmConfig

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions.heads import FittedHeads
from vllm_ext_ascend.decisions.methods import ByFittedHead, ByLabels, ByText, Method
from vllm_ext_ascend.decisions.prompt import option_labels
from vllm_ext_ascend.decisions.questions import MethodName, Refusal
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import spec


class Catalog:
    def __init__(self, config: VllmConfig, chat: Chat) -> None:
        if chat.tokenizer is None:
            raise InputError("decisions need a tokenizer; drop --skip-tokenizer-init")
        model = config.model_config
        compact = spec.resolved(model)
        self.heads = FittedHeads(config, chat.tokenizer)
        self.general: dict[str, Method] = {}  # Those that take any question.
        self._why_not = (
            "this model has a compact head; serve it with its whole output layer, or use labels"
        )
        if self.heads.compact:
            self.general["labels"] = self.heads.compact
            return
        rows = (compact["token_ids"], compact["labels"]) if compact else (None, None)
        try:
            self.general["labels"] = ByLabels(chat, option_labels(chat.tokenizer, *rows))
        except InputError as error:
            self._why_not = f"{error}; start the server with --chat-template"
            if not spec.beside(model):
                raise InputError(self._why_not) from error
            return
        if compact is None and model.logprobs_mode.endswith("logits"):
            self._why_not = f"--logprobs-mode is {model.logprobs_mode}; drop that, or use labels"
        elif compact is None:
            self.general["text"] = ByText(chat)

    @property
    def default(self) -> str:
        return "text" if "text" in self.general else "labels"

    def choose(self, name: str | None, method: str | None, lora: Any = None) -> Method:
        """Return the fitted head that has the question's name, or else the request's method."""
        method = method or self.default
        if method not in get_args(MethodName):
            raise Refusal(f"method must be labels or text, not {method!r}", "method")
        chosen = (self.heads.find(name) if name else None) or self.general.get(method)
        if chosen is None:
            raise Refusal(f"the method {method} cannot work: {self._why_not}", "method")
        if lora and isinstance(chosen, ByFittedHead) and chosen.fingerprint:
            raise Refusal(
                "the head was fitted without this LoRA adapter; ask the base model", "model"
            )
        return chosen
