"""Decisions on vLLM's `/metrics`, apart from the requests that users send to its own routes."""

import functools
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import Counter, Histogram

from vllm_ext_ascend.decisions.questions import Answer

# Starts the id of each engine request that a decision makes. Clients can choose ids too.
INNER_PREFIX = f"decision-{secrets.token_hex(4)}-"
# Files come and go, so the names that they bring as labels are limited.
_MOST_HEADS, _MOST_CLASSES, _OTHER = 128, 4096, "(other)"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_PROBABILITIES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_COUNTERS = {
    "decisions": ("Questions that were answered.", "method", "head", "class"),
    "decisions_below_threshold": ("Answers that missed their fitted head's threshold.", "head"),
    "decision_engine_requests": ("Engine requests that decisions made.",),
    "decision_prompt_tokens": ("Prompt tokens of those requests.",),
    "decision_cached_tokens": ("Those of the prompt tokens that the prefix cache held.",),
    "head_files": ("Files of fitted heads that were served, refused or removed.", "outcome"),
}
_HISTOGRAMS = {
    "decision_seconds": ("How long the request of each answered question took.", _SECONDS),
    "decision_confidence": ("The highest probability of each answer.", _PROBABILITIES),
}


class DecisionMetrics:
    def __init__(self, model: str) -> None:
        self._model = model
        self._heads: set[object] = {""}
        self._classes: set[object] = set()
        for outcome in ("served", "refused", "removed"):  # So that a rate sees the first one.
            self._series("head_files", outcome)

    def decided(self, answers: Iterable[Answer], seconds: float) -> None:
        for answer in answers:
            head, name, top = answer.head or "", "", max(answer.probabilities)
            head = head if _admit(self._heads, head, _MOST_HEADS) else _OTHER
            # Other methods' options are the client's own text.
            if (chosen := answer.chosen_class) is not None:
                name = chosen if _admit(self._classes, (head, chosen), _MOST_CLASSES) else _OTHER
            self._series("decisions", answer.method, head, name).inc()
            self._series("decision_seconds", answer.method, head).observe(seconds)
            self._series("decision_confidence", answer.method, head).observe(top)
            if answer.clears_threshold is not None:
                self._series("decisions_below_threshold", head).inc(not answer.clears_threshold)

    def ran(self, tokens: int, computed: int) -> None:
        self._series("decision_engine_requests").inc()
        self._series("decision_prompt_tokens").inc(tokens)
        self._series("decision_cached_tokens").inc(tokens - computed)

    def head_file(self, outcome: str) -> None:
        self._series("head_files", outcome).inc()

    def _series(self, name: str, *labels: str) -> Any:
        # A file's name need not be valid UTF-8, and one such label would break the whole page.
        valid = (label.encode(errors="replace").decode() for label in labels)
        return _metric(name).labels(self._model, *valid)


@functools.cache
def _metric(name: str) -> Any:
    full = f"vllm:ext_ascend_{name}"
    if name in _HISTOGRAMS:
        text, buckets = _HISTOGRAMS[name]
        return Histogram(full, text, ["model_name", "method", "head"], buckets=buckets)
    text, *labels = _COUNTERS[name]
    return Counter(full, text, ["model_name", *labels])


def _admit(seen: set[object], value: object, most: int) -> bool:
    if len(seen) < most:
        seen.add(value)
    return value in seen


def after_output(
    original: Callable[..., None],
    processor: Any,
    req_state: Any,
    engine_core_output: Any,
    engine_core_timestamp: float | None,
    iteration_stats: Any,
) -> None:
    stats = _stats_for(req_state, iteration_stats)
    original(processor, req_state, engine_core_output, engine_core_timestamp, stats)


def after_finished(
    original: Callable[..., None],
    processor: Any,
    req_state: Any,
    finish_reason: Any,
    iteration_stats: Any,
) -> None:
    original(processor, req_state, finish_reason, _stats_for(req_state, iteration_stats))


def _stats_for(request: Any, stats: Any) -> Any:
    """An inner request gets statistics that nobody reads, so its trace still has its times."""
    inner = stats is not None and request.external_req_id.startswith(INNER_PREFIX)
    return type(stats)() if inner else stats
