"""Whole servers on one GPU, beside stock vLLM's best, on random weights of published shapes."""

import sys
import traceback
from collections.abc import Iterator

from benchmarks.gpu import contests, servers
from benchmarks.results import Result

# The servers of one sitting run together and take turns. Each sitting fits a card of 80 GB.
SITTINGS = {
    "dense": (servers.DENSE, [contests.dense, contests.decisions]),
    "others": (servers.OTHERS, [contests.experts, contests.drafts, contests.embeddings]),
}


def results() -> Iterator[Result]:
    """A contest that fails is reported, and the others still run."""
    for sides, held in SITTINGS.values():
        with servers.started(sides) as url:
            for contest in held:
                try:
                    yield from contest(url)
                except Exception:
                    print(f"Left out: {contest.__name__}", traceback.format_exc(), file=sys.stderr)
