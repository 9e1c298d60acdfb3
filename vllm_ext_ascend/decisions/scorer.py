"""The one scorer behind every route and `Decider`. Its caller runs the engine."""

import hashlib
import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache
from vllm.config import VllmConfig
from vllm.exceptions import GenerationError
from vllm.renderers.hf import resolve_chat_template

from vllm_ext_ascend.decisions.methods import ByFittedHead, ByLabels, ByText, Method, Term
from vllm_ext_ascend.decisions.prompt import option_labels
from vllm_ext_ascend.decisions.questions import (
    MAX_OPTIONS,
    MAX_TOTAL_OPTIONS,
    MAX_TOTAL_TOKENS,
    Question,
    Refusal,
)
from vllm_ext_ascend.decisions.reads import (
    Continuation,
    Read,
    Steps,
    log_probabilities,
    shared_start,
)
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import spec

_KEPT_PRIORS = 2**16
# The terms of each question about one state.
Plan = list[list[Term]]


@dataclass(frozen=True)
class Scores:
    probabilities: list[list[list[float]]]  # By state, question and option.
    input_tokens: int
    cached_tokens: int


class Scorer:
    def __init__(
        self, config: VllmConfig, tokenizer: Any, template: str | None, variables: dict[str, Any]
    ) -> None:
        if not hasattr(tokenizer, "get_chat_template"):
            raise InputError("decisions need a Hugging Face tokenizer; pass --tokenizer-mode hf")
        model, self._cache_config = config.model_config, config.cache_config
        self._tokenizer, self._room = tokenizer, model.max_model_len - 1
        self._priors: LRUCache = LRUCache(_KEPT_PRIORS)
        # With room for an adapter on the head, vLLM's prompt logprobs take other rows' adapters,
        # and on a CPU stop the engine.
        self._scores_paths = not spec.lora_adapts_head(config)
        self.head = head = spec.resolved(model)
        self.classes = (head and head["classes"]) or []
        self.methods: dict[str, Method] = {}
        self._no_text = "this model has a compact head; serve it with its full head"
        if head and head["prompt"]:
            classes = dict(zip(self.classes, head["token_ids"], strict=True))
            self.methods["labels"] = ByFittedHead(tokenizer, head["prompt"], classes)
            return
        template = resolve_chat_template(tokenizer, template, None, model_config=model)
        rows = (head["token_ids"], head["labels"]) if head else (None, None)
        labels = option_labels(tokenizer, *rows)
        self.methods["labels"] = ByLabels(tokenizer, template, variables, labels)
        if head is None and model.logprobs_mode.endswith("logits"):
            self._no_text = f"--logprobs-mode is {model.logprobs_mode}; drop that"
        elif head is None:
            self.methods["text"] = ByText(tokenizer, template, variables)

    @property
    def default_method(self) -> str:
        return "text" if "text" in self.methods else "labels"

    def plan(self, state: str, questions: Sequence[Question], method: str | None = None) -> Plan:
        """Tokenize, and refuse what passes a limit as early as that shows."""
        method = method or self.default_method
        if method == "text" and method not in self.methods:
            raise Refusal(f"the method text cannot work: {self._no_text}, or use labels", "method")
        if method not in self.methods:
            raise Refusal(f"method must be labels or text, not {method!r}", "method")
        self._check_sizes(state, questions)
        plan: Plan = []
        total = 0
        for question in questions:
            plan.append([])
            reads = set()
            for term in self.methods[method].terms(state, question):
                plan[-1].append(term)
                prompt, tokens = term.continuation
                if not prompt or not tokens:
                    raise Refusal("the state or an option has no tokens; give it some text")
                # Options that differ only in their last token share a request.
                if (id(prompt), tokens[:-1]) not in reads:
                    reads.add((id(prompt), tokens[:-1]))
                    requests = 1 if self._scores_paths else len(tokens)
                    total += requests * self._fitting(len(prompt) + len(tokens) - 1)
                    _check_total(total)
        return plan

    def score(
        self, plans: Sequence[Plan], lora: Any = None, salt: str | None = None
    ) -> Steps[Scores]:
        terms = [term for plan in plans for question in plan for term in question]
        # An entry holds its adapter, so no other adapter can take the same id.
        keys = {t.continuation: (_digest(t.continuation), id(lora), salt) for t in terms if t.prior}
        known = {c: self._priors[key][0] for c, key in keys.items() if key in self._priors}
        computed = 0
        if starts := [read for plan in plans for read in self._starts(plan)]:
            computed = sum(reading.computed_tokens for reading in (yield starts))
        needed = {term.continuation for term in terms} - known.keys()
        top = len(self.classes) or None
        found, more = yield from log_probabilities(needed, top, self._scores_paths)
        known |= found
        probabilities = [[_softmax(question, known) for question in plan] for plan in plans]
        self._priors.update({key: (known[c], lora) for c, key in keys.items()})
        tokens = sum(_input_tokens(question) for plan in plans for question in plan)
        return Scores(probabilities, tokens, max(0, tokens - computed - more))

    def _starts(self, plan: Plan) -> list[Read]:
        asked = [term.continuation for question in plan for term in question if not term.prior]
        prompts = {prompt for prompt, _ in asked}
        alone = len(prompts) == 1 and all(len(tokens) == 1 for _, tokens in asked)
        if alone or not self._cache_config.enable_prefix_caching:
            return []
        return shared_start(prompts, self._cache_config.block_size)

    def _check_sizes(self, state: str, questions: Sequence[Question]) -> None:
        counts = [len(question.names) for question in questions]
        if max(counts) > (most := max(MAX_OPTIONS, len(self.classes))):
            raise Refusal(f"a question takes at most {most} options, not {max(counts)}", "options")
        if sum(counts) > MAX_TOTAL_OPTIONS:
            raise Refusal(
                f"the questions have {sum(counts)} options in all, but the limit is "
                f"{MAX_TOTAL_OPTIONS}; ask them in several requests",
                "questions",
            )
        if len(questions) * len(state) > MAX_TOTAL_TOKENS:
            tokens = self._tokenizer.encode(state, add_special_tokens=False)
            _check_total(len(questions) * self._fitting(len(tokens)))

    def _fitting(self, tokens: int) -> int:
        if tokens > self._room:
            raise Refusal(
                f"the prompt has {tokens} tokens, but the context leaves room for {self._room}; "
                "shorten it or raise --max-model-len"
            )
        return tokens


def _check_total(tokens: int) -> None:
    if tokens > MAX_TOTAL_TOKENS:
        raise Refusal(
            f"the prompts have over {MAX_TOTAL_TOKENS} tokens in all, counting the state in each; "
            "ask fewer questions or options at a time"
        )


def _digest(continuation: Continuation) -> bytes:
    prompt, tokens = continuation
    return hashlib.sha256(array("q", [len(prompt), *prompt, *tokens])).digest()


def _input_tokens(terms: Iterable[Term]) -> int:
    """Count each prompt once, and the options' tokens that are read after it."""
    asked = [term.continuation for term in terms if not term.prior]
    prompts = {id(prompt): len(prompt) for prompt, _ in asked}
    return sum(prompts.values()) + sum(len(tokens) - 1 for _, tokens in asked)


def _softmax(terms: Sequence[Term], known: dict[Continuation, float]) -> list[float]:
    scores = [0.0] * (1 + max(term.option for term in terms))
    for term in terms:
        scores[term.option] += term.weight * known[term.continuation]
    if any(map(math.isnan, scores)) or not math.isfinite(top := max(scores)):
        raise GenerationError("the model's logits are not finite; try a wider --dtype")
    weights = [math.exp(score - top) for score in scores]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
