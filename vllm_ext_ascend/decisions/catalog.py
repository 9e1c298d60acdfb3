"""The methods that an engine offers, and which of them answers a question."""

from collections.abc import Iterable
from typing import Any, get_args

import torch
from vllm.config import VllmConfig

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions.methods import ByFittedHead, ByLabels, ByText, Method
from vllm_ext_ascend.decisions.prompt import option_labels
from vllm_ext_ascend.decisions.questions import MethodName, Refusal
from vllm_ext_ascend.decisions.reads import Steps, hidden_states
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import spec


class Catalog:
    def __init__(self, config: VllmConfig, chat: Chat) -> None:
        if chat.tokenizer is None:
            raise InputError("decisions need a tokenizer; drop --skip-tokenizer-init")
        self._config, model = config, config.model_config
        compact = spec.resolved(model)
        # By name. Under None is the one that has taken the output layer's place.
        paths: dict[str | None, Any] = {n: h["file"] for n, h in (spec.beside(model) or {}).items()}
        if compact and compact["classes"]:
            paths[None] = compact["file"]
        self.heads = {
            name: ByFittedHead(chat.tokenizer, path, spec.read_for(model, path), name)
            for name, path in paths.items()
        }
        self.general: dict[str, Method] = {}  # Those that take any question.
        self._why_not = "this model has a compact head; serve it with its full head, or use labels"
        if None in self.heads:
            self.general["labels"] = self.heads[None]
            return
        rows = (compact["token_ids"], compact["labels"]) if compact else (None, None)
        try:
            self.general["labels"] = ByLabels(chat, option_labels(chat.tokenizer, *rows))
        except InputError as error:
            self._why_not = f"{error}; start the server with --chat-template"
            if not self.heads:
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
        """Return the head that has the question's name, or else the request's method."""
        method = method or self.default
        if method not in get_args(MethodName):
            raise Refusal(f"method must be labels or text, not {method!r}", "method")
        chosen = (self.heads.get(name) if name else None) or self.general.get(method)
        if chosen is None:
            raise Refusal(f"the method {method} cannot work: {self._why_not}", "method")
        if lora and isinstance(chosen, ByFittedHead) and chosen.fingerprint:
            raise Refusal(
                "the head was fitted without this LoRA adapter; ask the base model", "model"
            )
        return chosen

    def check_heads(self, heads: Iterable[ByFittedHead]) -> Steps[None]:
        """Refuse a head that was fitted on another checkpoint."""
        model, cache = self._config.model_config, self._config.cache_config
        quantized = model.quantization is not None or "fp8" in cache.cache_dtype
        states: dict[str, torch.Tensor] = {}
        for head in heads:
            if (expected := head.fingerprint) is None:
                continue
            if (longest := max(map(len, expected.probes))) >= model.max_model_len:
                raise InputError(
                    f"checking {head.path} needs --max-model-len {longest + 1} or more"
                )
            if (key := repr(expected.probes)) not in states:
                states[key] = yield from hidden_states(expected.probes, expected.states.shape[1])
            expected.check(head.path, states[key], quantized)
