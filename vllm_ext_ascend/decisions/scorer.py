"""The one scorer behind every route and `Decider`. Its caller runs the engine."""

import hashlib
import math
import uuid
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cachetools import LRUCache
from vllm.config import VllmConfig
from vllm.exceptions import GenerationError
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions import tails
from vllm_ext_ascend.decisions.catalog import Catalog
from vllm_ext_ascend.decisions.continuations import Continuation, Reader
from vllm_ext_ascend.decisions.methods import ByFittedHead, Method, Term
from vllm_ext_ascend.decisions.questions import (
    MAX_TOTAL_OPTIONS,
    MAX_TOTAL_TOKENS,
    Answer,
    Question,
    Refusal,
)
from vllm_ext_ascend.decisions.reads import Read, Steps, Tokens, resumes_soundly
from vllm_ext_ascend.decisions.reloads import weights_version
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import spec
from vllm_ext_ascend.logs import logger

_KEPT_PRIORS = 2**16
_PROBE_TOKENS = 12  # Fewer than a block holds.


class Planned(NamedTuple):
    method: Method
    terms: list[Term]


Plan = list[Planned]  # The questions about one state.


@dataclass(frozen=True)
class Scores:
    answers: list[list[Answer]]  # By state and question.
    input_tokens: int
    cached_tokens: int


class Scorer:
    def __init__(self, config: VllmConfig, chat: Chat) -> None:
        self.methods = Catalog(config, chat)
        self._tokenizer, self._room = chat.tokenizer, config.model_config.max_model_len - 1
        self._config = config
        self._priors: LRUCache = LRUCache(_KEPT_PRIORS)
        self._checked: dict[Method, object] = {}  # The weights that each fitted head last fitted.
        compact, cache = spec.resolved(config.model_config), config.cache_config
        rows = compact["token_ids"] if compact else range(config.model_config.get_vocab_size())
        self._probed = tuple(rows[:: 1 + len(rows) // MAX_LOGPROB_TOKEN_IDS])
        self._reader = Reader(
            block_size=cache.block_size if cache.enable_prefix_caching else None,
            blocks=cache.num_gpu_blocks or 1,
            resumes=tails.available(config),
            # With room for an adapter on the head, vLLM's prompt logprobs take other rows'
            # adapters, and on a CPU stop the engine.
            scores_paths=not spec.lora_adapts_head(config),
            classes={name: len(head.classes) for name, head in self.methods.heads.items()},
        )

    def start(self) -> Steps[None]:
        """Check the fitted heads, and the engine's copying of blocks."""
        yield from self._check_heads(self.methods.heads.values())
        if not self._reader.resumes:
            return
        # New each time, so that no block holds it by chance.
        text = self._tokenizer.encode(f"{uuid.uuid4()} is", add_special_tokens=False)
        prompt = tuple(text[-min(_PROBE_TOKENS, self._room) :])
        if len(prompt) < 2 or not (yield from resumes_soundly(prompt, self._probed)):
            logger.warning(
                "This engine does not copy cache blocks; decisions share whole ones only"
            )
            self._reader = replace(self._reader, resumes=False)

    def _check_heads(self, methods: Iterable[Method]) -> Steps[None]:
        version = weights_version(self._config)
        heads = dict.fromkeys(each for each in methods if isinstance(each, ByFittedHead))
        unchecked = [head for head in heads if self._checked.get(head) is not version]
        yield from self.methods.check_heads(unchecked)
        self._checked.update(dict.fromkeys(unchecked, version))

    def plan(
        self, state: str, questions: Sequence[Question], method: str | None = None, lora: Any = None
    ) -> Plan:
        """Tokenize, and refuse what passes a limit as early as that shows."""
        plan = [Planned(self.methods.choose(q.name, method, lora), []) for q in questions]
        self._check_sizes(state, questions, plan)
        total = 0
        for question, (chosen, terms) in zip(questions, plan, strict=True):
            reads = set()
            for term in chosen.terms(state, question):
                terms.append(term)
                prompt, tokens, _ = term.continuation
                if not prompt or not tokens:
                    raise Refusal("the state or an option has no tokens; give it some text")
                # Options that differ only in their last token share a request.
                if (id(prompt), tokens[:-1]) not in reads:
                    reads.add((id(prompt), tokens[:-1]))
                    requests = 1 if self._reader.scores_paths else len(tokens)
                    total += requests * self._fitting(len(prompt) + len(tokens) - 1)
                    _check_total(total)
        return plan

    def crowds_the_cache(self, plan: Plan) -> bool:
        """Whether a few such plans at once would evict the blocks that each goes on from."""
        paths = sum(len(term.continuation.tokens) > 1 for each in plan for term in each.terms)
        return self._reader.resumes and paths > self._reader.blocks // 4

    def score(
        self, plans: Sequence[Plan], lora: Any = None, salt: str | None = None
    ) -> Steps[Scores]:
        try:
            yield from self._check_heads(question.method for plan in plans for question in plan)
        except InputError as error:
            raise Refusal(f"since the weights were reloaded, {error}") from error
        terms = [term for plan in plans for question in plan for term in question.terms]
        # An entry holds its adapter, so no other adapter can take the same id. One that is read
        # again for each request may have changed.
        reread = getattr(lora, "load_inplace", False)
        source = object() if reread else weights_version(self._config), id(lora), salt
        keys = {t.continuation: (_digest(t.continuation), source) for t in terms if t.prior}
        known = {c: self._priors[key][0] for c, key in keys.items() if key in self._priors}
        computed = 0
        if starts := {prompt: read for plan in plans for prompt, read in self._starts(plan)}:
            readings = yield list(dict.fromkeys(starts.values()))
            computed = sum(reading.computed_tokens for reading in readings)
        needed = [term.continuation for term in terms if term.continuation not in known]
        found, more = yield from self._reader.log_probabilities(needed, starts)
        known |= found
        answers = [[Answer(q.method.name, _softmax(q.terms, known)) for q in p] for p in plans]
        self._priors.update({key: (known[c], lora) for c, key in keys.items()})
        tokens = sum(_input_tokens(question.terms) for plan in plans for question in plan)
        return Scores(answers, tokens, max(0, tokens - computed - more))

    def _starts(self, plan: Plan) -> Iterator[tuple[Tokens, Read]]:
        # A fitted head's prompt may have nothing in common with a chat's.
        alike: defaultdict[tuple[str, Tokens], list[Continuation]] = defaultdict(list)
        for method, terms in plan:
            for term in terms:
                if not term.prior:
                    alike[method.name, term.continuation.prompt[:2]].append(term.continuation)
        for asked in alike.values():
            prompts = {continuation.prompt for continuation in asked}
            alone = len(prompts) == 1 and all(len(each.tokens) == 1 for each in asked)
            if not alone and (read := self._reader.shared_start(prompts)):
                yield from ((prompt, read) for prompt in prompts)

    def _check_sizes(self, state: str, questions: Sequence[Question], plan: Plan) -> None:
        counts = [len(question.names) for question in questions]
        for count, (method, _) in zip(counts, plan, strict=True):
            if count > (most := method.most_options):
                raise Refusal(f"a question takes at most {most} options, not {count}", "options")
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
    prompt, tokens, _ = continuation
    return hashlib.sha256(array("q", [len(prompt), *prompt, *tokens])).digest()


def _input_tokens(terms: Iterable[Term]) -> int:
    """Count each prompt once, and the options' tokens that are read after it."""
    asked = [term.continuation for term in terms if not term.prior]
    prompts = {id(each.prompt): len(each.prompt) for each in asked}
    return sum(prompts.values()) + sum(len(each.tokens) - 1 for each in asked)


def _softmax(terms: Sequence[Term], known: dict[Continuation, float]) -> list[float]:
    scores = [0.0] * (1 + max(term.option for term in terms))
    for term in terms:
        scores[term.option] += term.weight * known[term.continuation]
    if any(map(math.isnan, scores)) or not math.isfinite(top := max(scores)):
        raise GenerationError("the model's logits are not finite; try a wider --dtype")
    weights = [math.exp(score - top) for score in scores]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
