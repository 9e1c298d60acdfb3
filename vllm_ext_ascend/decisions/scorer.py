"""The one scorer behind every route and `Decider`. Its caller runs the engine."""

import hashlib
import uuid
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cachetools import LRUCache
from vllm.config import VllmConfig
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.decisions import tails
from vllm_ext_ascend.decisions.catalog import Catalog
from vllm_ext_ascend.decisions.continuations import Continuation, RequestPlanner
from vllm_ext_ascend.decisions.engine_requests import EngineRequest, Steps, Tokens, resumes_soundly
from vllm_ext_ascend.decisions.methods import ByFittedHead, Method, Term
from vllm_ext_ascend.decisions.questions import (
    MAX_TOTAL_OPTIONS,
    MAX_TOTAL_TOKENS,
    Answer,
    Question,
    Refusal,
)
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import spec
from vllm_ext_ascend.logs import logger

_KEPT_PRIORS = 2**16
_PROBE_TOKENS = 12  # Fewer than a block holds.


class Planned(NamedTuple):
    method: Method
    question: Question
    terms: list[Term]


Plan = list[Planned]  # The questions about one state.


@dataclass(frozen=True)
class Scores:
    answers: list[list[Answer]]  # By state and question.
    input_tokens: int
    cached_tokens: int


class Scorer:
    def __init__(self, config: VllmConfig, chat: Chat) -> None:
        self.methods, self.config, self.chat = Catalog(config, chat), config, chat
        self._tokenizer, self._room = chat.tokenizer, config.model_config.max_model_len - 1
        self._priors: LRUCache = LRUCache(_KEPT_PRIORS)
        compact, cache = spec.resolved(config.model_config), config.cache_config
        rows = compact["token_ids"] if compact else range(config.model_config.get_vocab_size())
        self._probed = tuple(rows[:: 1 + len(rows) // MAX_LOGPROB_TOKEN_IDS])
        self._planner = RequestPlanner(
            block_size=cache.block_size if cache.enable_prefix_caching else None,
            blocks=cache.num_gpu_blocks or 1,
            resumes=tails.available(config),
            # With room for an adapter on the head, vLLM's prompt logprobs take other rows'
            # adapters, and on a CPU stop the engine.
            scores_paths=not spec.lora_adapts_head(config),
            classes=self.methods.heads.sizes,
        )

    def start(self) -> Steps[None]:
        """Load the fitted heads, and check the engine's copying of blocks."""
        yield from self.methods.heads.start()
        if not self._planner.resumes:
            return
        # New each time, so that no block holds it by chance.
        text = self._tokenizer.encode(f"{uuid.uuid4()} is", add_special_tokens=False)
        prompt = tuple(text[-min(_PROBE_TOKENS, self._room) :])
        if len(prompt) < 2 or not (yield from resumes_soundly(prompt, self._probed)):
            logger.warning(
                "This engine does not copy cache blocks; decisions share whole ones only"
            )
            self._planner = replace(self._planner, resumes=False)

    def warm_up(self) -> Steps[None]:
        """Have vLLM compile what logprobs need, for one row and for more, on a few tokens."""
        prompt, following = self._probed[:1], self._probed[:2]
        yield [EngineRequest(prompt, (), following)]
        paths = "text" in self.methods.general and self._planner.scores_paths
        path = (prompt * 2)[: self._room - 1] if paths else ()
        yield [EngineRequest(prompt, path, following)] * 4

    def plan(
        self, state: str, questions: Sequence[Question], method: str | None = None, lora: Any = None
    ) -> Plan:
        """Tokenize, and refuse what passes a limit as early as that shows."""
        # Once for each name, since a fitted head can be replaced at any moment.
        by_name = {q.name: self.methods.choose(q.name, method, lora) for q in questions}
        plan = [Planned(by_name[q.name], _with_options(q, by_name[q.name]), []) for q in questions]
        self._check_sizes(state, plan)
        total = 0
        for chosen, question, terms in plan:
            counted = set()
            for term in chosen.terms(state, question):
                terms.append(term)
                prompt, tokens, _ = term.continuation
                if not prompt or not tokens:
                    raise Refusal("the state or an option has no tokens; give it some text")
                # Options that differ only in their last token share a request.
                if (id(prompt), tokens[:-1]) not in counted:
                    counted.add((id(prompt), tokens[:-1]))
                    requests = 1 if self._planner.scores_paths else len(tokens)
                    total += requests * self.within_context(len(prompt) + len(tokens) - 1)
                    _check_total(total)
        return plan

    def crowds_the_cache(self, plan: Plan) -> bool:
        """Whether a few such plans at once would evict the blocks that each goes on from."""
        paths = sum(len(term.continuation.tokens) > 1 for each in plan for term in each.terms)
        return self._planner.resumes and paths > self._planner.blocks // 4

    def score(self, plans: Sequence[Plan], salt: str | None = None) -> Steps[Scores]:
        """`salt` is the requests' `cache_salt`, which stands for the weights and the adapter."""
        methods = {question.method for plan in plans for question in plan}
        try:
            yield from self.methods.heads.check(m for m in methods if isinstance(m, ByFittedHead))
        except InputError as error:
            raise Refusal(f"since the weights were reloaded, {error}") from error
        terms = [term for plan in plans for question in plan for term in question.terms]
        keys = {t.continuation: (_digest(t.continuation), salt) for t in terms if t.prior}
        known = {c: self._priors[key] for c, key in keys.items() if key in self._priors}
        computed = 0
        if starts := {prompt: request for plan in plans for prompt, request in self._starts(plan)}:
            results = yield list(dict.fromkeys(starts.values()))
            computed = sum(result.computed_tokens for result in results)
        needed = [term.continuation for term in terms if term.continuation not in known]
        found, more = yield from self._planner.log_probabilities(needed, starts)
        known |= found
        answers = [[q.method.answer(q.question, _scores(q.terms, known)) for q in p] for p in plans]
        self._priors.update({key: known[c] for c, key in keys.items()})
        tokens = sum(_input_tokens(question.terms) for plan in plans for question in plan)
        return Scores(answers, tokens, max(0, tokens - computed - more))

    def _starts(self, plan: Plan) -> Iterator[tuple[Tokens, EngineRequest]]:
        # A fitted head's prompt may have nothing in common with a chat's.
        alike: defaultdict[tuple[str, Tokens], list[Continuation]] = defaultdict(list)
        for method, _, terms in plan:
            for term in terms:
                if not term.prior:
                    alike[method.name, term.continuation.prompt[:2]].append(term.continuation)
        for asked in alike.values():
            prompts = {continuation.prompt for continuation in asked}
            alone = len(prompts) == 1 and all(len(each.tokens) == 1 for each in asked)
            if not alone and (request := self._planner.shared_start(prompts)):
                yield from ((prompt, request) for prompt in prompts)

    def _check_sizes(self, state: str, plan: Plan) -> None:
        counts = [len(each.question.names) for each in plan]
        for count, (method, *_) in zip(counts, plan, strict=True):
            if count > (most := method.most_options):
                raise Refusal(f"a question takes at most {most} options, not {count}", "options")
        if sum(counts) > MAX_TOTAL_OPTIONS:
            raise Refusal(
                f"the questions have {sum(counts)} options in all, but the limit is "
                f"{MAX_TOTAL_OPTIONS}; ask them in several requests",
                "questions",
            )
        if len(plan) * len(state) > MAX_TOTAL_TOKENS:
            tokens = self._tokenizer.encode(state, add_special_tokens=False)
            _check_total(len(plan) * self.within_context(len(tokens)))

    def within_context(self, tokens: int) -> int:
        if tokens > self._room:
            raise Refusal(
                f"the prompt has {tokens} tokens, but the context leaves room for {self._room}; "
                "shorten it or raise --max-model-len"
            )
        return tokens


def _with_options(question: Question, method: Method) -> Question:
    if question.names:
        return question
    if not isinstance(method, ByFittedHead):
        raise Refusal(
            f"the question {(question.name or '')[:80]!r} has no options, and no fitted head has "
            "that name; give its options, or a name that GET /v1/heads lists",
            "questions",
        )
    return replace(question, names=list(method.classes), texts=list(method.classes))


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


def _scores(terms: Sequence[Term], known: dict[Continuation, float]) -> list[float]:
    scores = [0.0] * (1 + max(term.option for term in terms))
    for term in terms:
        scores[term.option] += term.weight * known[term.continuation]
    return scores
