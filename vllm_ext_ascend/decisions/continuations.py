"""Get the log-probabilities of many continuations with as little work as the cache allows."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

from vllm_ext_ascend.decisions.engine_requests import EngineRequest, Steps, Tokens

# Sharing fewer tokens saves less than the step that it adds.
_WORTH_SHARING = 16
# A round takes a server two steps, since its first request arrives before the others.
_WORTH_A_ROUND = 2 * _WORTH_SHARING


class Continuation(NamedTuple):
    prompt: Tokens
    tokens: Tokens
    head: str | None = None  # The key of a fitted head beside the output layer.


@dataclass
class _Progress:
    tokens: Tokens
    scores: list[float | None]

    def gap(self) -> tuple[int, int]:
        """Return the first and the last place of the first run of unscored tokens."""
        first = self.scores.index(None)
        known = (i for i in range(first, len(self.scores)) if self.scores[i] is not None)
        return first, next(known, len(self.scores)) - 1


_Waiting: TypeAlias = dict[tuple[Tokens, str | None], list[_Progress]]  # By prompt and head.
_Paths: TypeAlias = Iterator[tuple[Tokens, list[_Progress]]]


@dataclass(frozen=True)
class RequestPlanner:
    """What an engine can do, and the requests that follow from that."""

    block_size: int | None  # None without a prefix cache.
    blocks: int  # That the cache holds.
    resumes: bool  # A request can go on from the very token at which another ended.
    scores_paths: bool  # A request can score the tokens of its own prompt.
    classes: Mapping[str | None, int]  # The size of each fitted head, by its key.

    def shared_start(self, prompts: Collection[Tokens]) -> EngineRequest | None:
        """Return the request, if any, that puts what the prompts share into the cache.

        Requests that start together cannot share a recurrent state or an unfilled block, and
        vLLM 0.30 computes logits for every uncached token of one that scores a path.
        """
        if self.block_size is None:
            return None
        # The last token of a request is always computed.
        start = _common(prompts)[: min(map(len, prompts)) - 1]
        if self.resumes:
            worth = len(prompts) > 1 and len(start) >= _WORTH_SHARING
            return EngineRequest(start, keeps=True) if worth else None
        whole = len(start) // self.block_size * self.block_size
        return EngineRequest(min(prompts)[: whole + 1]) if whole else None

    def log_probabilities(
        self, continuations: Iterable[Continuation], starts: Mapping[Tokens, EngineRequest]
    ) -> Steps[tuple[dict[Continuation, float], int]]:
        """Return each continuation's log-probability, and how many tokens the engine computed.

        `starts` has the `shared_start` that was read for a prompt. Where the cache hid some tokens
        of a path, a later round asks for them again, as the end of a request.
        """
        progress = {c: _Progress(c.tokens, [None] * len(c.tokens)) for c in continuations}
        waiting: _Waiting = defaultdict(list)
        for continuation, each in progress.items():
            waiting[continuation.prompt, continuation.head].append(each)
        computed = 0
        while asked := list(self._round(waiting, starts)):
            results = yield [request for request, _ in asked]
            for (request, members), result in zip(asked, results, strict=True):
                computed += result.computed_tokens
                end = len(request.path)
                for member in members:
                    last = result.following[member.tokens[end]]
                    member.scores[end - len(result.path) : end + 1] = [*result.path, last]
        return {c: sum(filter(None, each.scores)) for c, each in progress.items()}, computed

    def _round(
        self, waiting: _Waiting, starts: Mapping[Tokens, EngineRequest]
    ) -> Iterator[tuple[EngineRequest, list[_Progress]]]:
        """Finish some prompts before others begin, if they would evict each other's blocks."""
        room = self.blocks
        unfinished = {
            key: [each for each in group if None in each.scores] for key, group in waiting.items()
        }
        to_forks = sum(map(_shared_tokens, unfinished.values())) >= _WORTH_A_ROUND
        for (prompt, head), group in unfinished.items():
            if group:
                yield from self._requests(
                    prompt, head, self._paths(group, to_forks), starts.get(prompt)
                )
                room -= sum(len(each.tokens) > 1 for each in waiting[prompt, head])
                if self.resumes and room <= 0:
                    return

    def _requests(
        self, prompt: Tokens, head: str | None, paths: _Paths, start: EngineRequest | None
    ) -> Iterator[tuple[EngineRequest, list[_Progress]]]:
        for path, members in paths:
            first = min(member.gap()[0] for member in members)
            known = first if self.scores_paths else len(path)
            # The logits at a place score the token after it.
            ends = {len(start.prompt)} if start else set()
            if self.resumes and first:
                ends |= {len(prompt), len(prompt) + first - 1}
            cached = tuple(sorted((e for e in ends if e < len(prompt) + known), reverse=True))
            keeps = self.resumes and any(len(m.tokens) > len(path) + 1 for m in members)
            by_token = defaultdict(list)
            for member in members:
                by_token[member.tokens[len(path)]].append(member)
            tokens = sorted(by_token)
            whole = self.classes.get(head) if len(tokens) > MAX_LOGPROB_TOKEN_IDS else None
            size = whole or MAX_LOGPROB_TOKEN_IDS
            for place in range(0, len(tokens), size):
                following = tuple(tokens[place : place + size])
                request = EngineRequest(prompt, path, following, whole, known, head, cached, keeps)
                yield request, [member for token in following for member in by_token[token]]

    def _paths(self, group: list[_Progress], to_forks: bool) -> _Paths:
        """Yield each path to read next, with the continuations that go on from its end.

        `to_forks` walks the tree of the options one fork a round, so that no token is read twice.
        """
        branches = defaultdict(list)
        for member in group:
            first, last = member.gap()
            waits = self.resumes and (to_forks or not first or not self.scores_paths)
            branches[member.tokens[: first if waits else last]].append(member)
        for path, members in branches.items():
            if self.resumes and self.scores_paths and path:
                path = _common([member.tokens[: member.gap()[1]] for member in members])
            yield path, members


def _shared_tokens(group: Iterable[_Progress]) -> int:
    """Count the tokens that would be read again if each path were now read to its end."""
    paths = sorted({(each.tokens[:-1], each.gap()[0]) for each in group})
    return sum(
        max(0, len(_common([before, path])) - max(first, 1) + 1)
        for (before, _), (path, first) in itertools.pairwise(paths)
    )


def _common(sequences: Collection[Tokens]) -> Tokens:
    first, last = min(sequences), max(sequences)
    differences = (i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: next(differences, len(first))]
