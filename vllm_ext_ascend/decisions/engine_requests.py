"""One engine request that reads log-probabilities, and generates nothing of use."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from vllm.exceptions import GenerationError
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, RequestOutputKind, SamplingParams

from vllm_ext_ascend.decisions import tails
from vllm_ext_ascend.head.requests import HEAD_ARGUMENT, HIDDEN_STATE, PASS, PASS_ARGUMENT

Tokens: TypeAlias = tuple[int, ...]
T = TypeVar("T")
# Yields requests that can run together and is sent their `Logprobs`, or yields a call.
Steps: TypeAlias = Generator["list[EngineRequest] | WorkerCall", Any, T]
# Rounding moves scores by less than this share of what the loss of their whole context does.
_ROUNDING = 0.15


class WorkerCall(NamedTuple):
    """A method that every worker runs, between two steps of the engine."""

    method: str
    args: tuple


@dataclass(frozen=True)
class Logprobs:
    following: dict[int, float]  # By the token that could come next.
    # For the last tokens of the request's `path`; the others lay in the cache, and have none.
    path: list[float]
    computed_tokens: int


@dataclass(frozen=True)
class EngineRequest:
    """It scores `path` after `prompt`, and then each of `following`."""

    prompt: Tokens
    path: Tokens = ()
    following: Tokens = ()
    top: int | None = None  # Ask for this many top tokens, among which are `following`.
    known: int = 0  # How many of the first tokens of `path` need no score.
    head: str | None = None  # The key of a fitted head beside the output layer.
    cached: tuple[int, ...] = ()  # Where earlier requests ended within this one, longest first.
    keeps: bool = False  # Later requests go on from its last token.

    @property
    def token_ids(self) -> list[int]:
        return [*self.prompt, *self.path]

    @property
    def cost(self) -> int:
        """The tokens that the engine is expected to compute."""
        return len(self.prompt) + len(self.path) - max(self.cached, default=0)

    def params(self) -> SamplingParams:
        options: dict[str, Any] = {}
        if len(self.path) > self.known:
            options |= {"prompt_logprobs": 0, "skip_reading_prefix_cache": False}
            if hasattr(SamplingParams, "prompt_logprob_start"):  # 0.35 uses the cache up to it.
                options["prompt_logprob_start"] = len(self.prompt) + self.known - 1
        extra = {
            HEAD_ARGUMENT: self.head,
            PASS_ARGUMENT: None if self.head is None else PASS,
            tails.RESUME: list(self.cached) or None,
            tails.KEEP: self.keeps or None,
        }
        # At temperature 0 the processed --logprobs-modes equal the raw ones.
        return SamplingParams(
            max_tokens=1,
            temperature=0,
            logprobs=self.top,
            logprob_token_ids=None if self.top else list(self.following) or None,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            extra_args={key: value for key, value in extra.items() if value is not None} or None,
            **options,
        )

    def logprobs(self, output: Any) -> Logprobs:
        steps = output.outputs[0].logprobs
        step = steps[0] if steps else {}
        if not step.keys() >= set(self.following):
            raise GenerationError("the engine ended the request without scoring it")
        computed = len(self.prompt) + len(self.path) - (output.num_cached_tokens or 0)
        path: list[float] = []
        # Rows of cached tokens are missing or were never written, so count from the end.
        rows = min(len(self.path) - self.known + 1, computed, len(output.prompt_logprobs or ()))
        for back in range(1, rows):
            if (found := (output.prompt_logprobs[-back] or {}).get(self.path[-back])) is None:
                break
            path.append(found.logprob)
        following = {token: step[token].logprob for token in self.following}
        return Logprobs(following, path[::-1], computed)


def hidden_states(prompts: Sequence[Sequence[int]], width: int) -> Steps[torch.Tensor]:
    """Return the first `width` values that the output layer gets after each prompt."""
    tokens = tuple(range(width + 1))
    top = len(tokens) if len(tokens) > MAX_LOGPROB_TOKEN_IDS else None
    results = yield [
        EngineRequest(tuple(ids), (), tokens, top, head=HIDDEN_STATE) for ids in prompts
    ]
    shifted = torch.tensor([list(result.following.values()) for result in results])
    return shifted[:, 1:] - shifted[:, :1]


def resumes_soundly(prompt: Tokens, tokens: Tokens) -> Steps[bool]:
    """Whether a request can go on within a cached block, and scores `tokens` as a fresh one does.

    The device's runner must copy that block, and would not say so if it did not.
    """
    yield [EngineRequest(prompt[:-1], keeps=True)]
    results = yield [EngineRequest(prompt, (), tokens, cached=(len(prompt) - 1,))]
    results += yield [EngineRequest(prompt, (), tokens), EngineRequest(prompt[-1:], (), tokens)]
    resumed, fresh, blind = (torch.tensor([*each.following.values()]) for each in results)
    same = (resumed - fresh).norm() <= _ROUNDING * (blind - fresh).norm()
    return results[0].computed_tokens == 1 and bool(same)


def advance(steps: Steps[T], results: Any) -> tuple[bool, Any]:
    """Return whether the steps are done, and their result or else their next step."""
    try:
        return False, steps.send(results)
    except StopIteration as done:
        return True, done.value


def waves(
    requests: Sequence[EngineRequest], most_requests: int, most_tokens: int
) -> Iterator[list[EngineRequest]]:
    """Cut the requests into runs within both limits. One that is too long by itself goes alone."""
    wave: list[EngineRequest] = []
    tokens = 0
    for request in requests:
        if wave and (len(wave) == most_requests or tokens + request.cost > most_tokens):
            yield wave
            wave, tokens = [], 0
        wave.append(request)
        tokens += request.cost
    if wave:
        yield wave
