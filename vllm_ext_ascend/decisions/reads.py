"""Get the log-probabilities of given continuations from an engine, through its prefix cache."""

from collections import defaultdict
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from vllm.exceptions import GenerationError
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, RequestOutputKind, SamplingParams

Tokens: TypeAlias = tuple[int, ...]
T = TypeVar("T")
# Yields the reads that can run together, and is sent their readings.
Steps: TypeAlias = Generator[list["Read"], list["Reading"], T]


class Continuation(NamedTuple):
    prompt: Tokens
    tokens: Tokens


@dataclass(frozen=True)
class Reading:
    following: dict[int, float]  # By the token that could come next.
    # For the last tokens of the read's `path`; the others lay in the cache, and have none.
    path: list[float]
    computed_tokens: int


@dataclass(frozen=True)
class Read:
    """One engine request: it scores `path` after `prompt`, and then each of `following`."""

    prompt: Tokens
    path: Tokens = ()
    following: Tokens = ()
    top: int | None = None  # Ask for this many top tokens, among which are `following`.
    scores_path: bool = True

    @property
    def token_ids(self) -> list[int]:
        return [*self.prompt, *self.path]

    def params(self) -> SamplingParams:
        options: dict[str, Any] = {}
        if self.path and self.scores_path:
            options |= {"prompt_logprobs": 0, "skip_reading_prefix_cache": False}
            if hasattr(SamplingParams, "prompt_logprob_start"):  # 0.35 uses the cache up to it.
                options["prompt_logprob_start"] = len(self.prompt) - 1
        # At temperature 0 the processed --logprobs-modes equal the raw ones.
        return SamplingParams(
            max_tokens=1,
            temperature=0,
            logprobs=self.top,
            logprob_token_ids=None if self.top else list(self.following) or None,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **options,
        )

    def reading(self, output: Any) -> Reading:
        steps = output.outputs[0].logprobs
        step = steps[0] if steps else {}
        if not step.keys() >= set(self.following):
            raise GenerationError("the engine ended the request without scoring it")
        computed = len(self.prompt) + len(self.path) - (output.num_cached_tokens or 0)
        path: list[float] = []
        # Rows of cached tokens are missing or were never written, so count from the end.
        for back in range(1, min(len(self.path) + 1, computed, len(output.prompt_logprobs or ()))):
            if (found := (output.prompt_logprobs[-back] or {}).get(self.path[-back])) is None:
                break
            path.append(found.logprob)
        following = {token: step[token].logprob for token in self.following}
        return Reading(following, path[::-1], computed)


def shared_start(prompts: Collection[Tokens], block_size: int) -> list[Read]:
    """Return the read, if any, that puts the whole blocks that the prompts share into the cache.

    Requests that start together cannot share a recurrent state, and vLLM 0.30 computes logits
    for every uncached token of one that scores a path.
    """
    first, last = min(prompts), max(prompts)
    shared = next(
        (i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first)
    )
    whole = (shared - 1) // block_size * block_size
    # The last token of a request is always computed, with the rest of its block.
    return [Read(first[: whole + 1])] if whole > 0 else []


def log_probabilities(
    continuations: Iterable[Continuation], top: int | None = None, scores_paths: bool = True
) -> Steps[tuple[dict[Continuation, float], int]]:
    """Return each continuation's log-probability, and how many tokens the engine computed.

    `top` is the size of a head that can be read whole. Where the cache hid the start of a
    continuation, that part is asked for again, and then is the end of a request. Without
    `scores_paths` every token is asked for in that way.
    """
    totals, computed = dict.fromkeys(sorted(continuations), 0.0), 0
    unknown = {continuation: len(continuation.tokens) for continuation in totals}
    while unknown:
        groups = defaultdict(list)
        for continuation, count in unknown.items():
            groups[continuation.prompt, continuation.tokens[: count - 1]].append(continuation)
        reads, members = [], []
        for (prompt, path), group in groups.items():
            whole = top if len(group) > MAX_LOGPROB_TOKEN_IDS else None
            size = whole or MAX_LOGPROB_TOKEN_IDS
            for start in range(0, len(group), size):
                members.append(group[start : start + size])
                following = sorted({member.tokens[len(path)] for member in members[-1]})
                reads.append(Read(prompt, path, tuple(following), whole, scores_paths))
        unknown = {}
        for read, group, reading in zip(reads, members, (yield reads), strict=True):
            computed += reading.computed_tokens
            for member in group:
                last = reading.following[member.tokens[len(read.path)]]
                totals[member] += sum(reading.path) + last
                if hidden := len(read.path) - len(reading.path):
                    unknown[member] = hidden
    return totals, computed
