"""Draw passages from the whole of a corpus, in one pass and with bounded memory."""

import heapq
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

_RUN = 4  # So many neighbouring passages are drawn together, so that a window reads on.


def draw(files: Iterable[Iterable[str]], characters: int) -> list[str]:
    """Return about `characters` characters, or all that there are, a passage of each file in turn.

    Files give equal numbers of passages while they last, so a large one does not hide a small one.
    The same files always give the same passages.
    """
    chance = random.Random(0)

    def lots(file: Iterable[str]) -> Iterator[tuple[float, int, str]]:
        for place, passage in enumerate(file):
            if place % _RUN == 0:
                lot = chance.random()
            yield lot, place, passage

    turns = (
        (-turn, chance.random(), number, place, passage)
        for number, file in enumerate(files)
        for turn, (_, place, passage) in enumerate(_highest(lots(file), characters))
    )
    drawn = defaultdict(list)
    for number, _, passage in sorted(item[2:] for item in _highest(turns, characters)):
        drawn[number].append(passage)
    queues = map(enumerate, drawn.values())
    return [passage for _, passage in heapq.merge(*queues, key=lambda pair: pair[0])]


def _highest(items: Iterable[tuple[Any, ...]], characters: int) -> list[tuple[Any, ...]]:
    """Return the highest items, from the top, until the passages that end them fill the room."""
    heap: list[tuple[Any, ...]] = []
    for item in items:
        heapq.heappush(heap, item)
        characters -= len(item[-1])
        while characters + len(heap[0][-1]) <= 0:
            characters += len(heapq.heappop(heap)[-1])
    return sorted(heap, reverse=True)
