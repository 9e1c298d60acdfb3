"""Cut a corpus into windows of tokens."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.quantizer.sampling import draw

WINDOW = 512
# Characters drawn for each token that is wanted. That is many times enough, for an even spread.
_SPREAD = 80
CHAT_MESSAGES = 3  # And a reply.


def first_windows(
    passages: Iterable[str], tokenizer: Any, tokens: int, length: int = WINDOW
) -> list[list[int]]:
    """Return the first `tokens` tokens. Each window begins as the tokenizer begins a text."""
    start = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
    texts = (text if text[-1:].isspace() else f"{text}\n" for text in passages)
    ids = itertools.chain.from_iterable(
        tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        for text in texts
    )
    windows = []
    while (size := min(length, tokens)) > 1:
        window = start + list(itertools.islice(ids, size - len(start)))
        if len(window) < 2:
            break
        windows.append(window)
        tokens -= size
    if not windows:
        raise InputError("the corpus holds fewer than two tokens; give more text")
    return windows


def drawn_windows(corpus: Corpus, tokenizer: Any, tokens: int, length: int) -> list[list[int]]:
    """Return `tokens` tokens, or all that there are, as windows from all over the corpus."""
    length = min(length, tokens)
    files = (tqdm(f, f.path.name, unit=" passages", leave=False, delay=5) for f in corpus.files)
    windows = first_windows(draw(files, _SPREAD * tokens), tokenizer, sys.maxsize, length)
    sizes = [min(length, left) for left in range(tokens, 1, -length)][: len(windows)]
    return [windows[n * len(windows) // len(sizes)][:size] for n, size in enumerate(sizes)]


def spread_windows(
    corpus: Corpus,
    tokenizer: Any,
    tokens: int,
    length: int = WINDOW,
    marks: Sequence[list[int]] | None = None,
) -> list[list[int]]:
    """Return about `tokens` tokens, as evenly spaced windows.

    Given the `marks` around a chat's messages, each fourth window is a conversation.
    """
    length = min(length, tokens)
    windows = drawn_windows(corpus, tokenizer, tokens - tokens % length, length)
    if marks:
        windows[3::4] = [_as_chat(window, marks) for window in windows[3::4]]
    return windows


def _as_chat(window: list[int], marks: Sequence[list[int]]) -> list[int]:
    """Deal a window's tokens out as a conversation, so that the template's are calibrated too."""
    room = len(window) - sum(map(len, marks))
    if room < len(window) // 4:
        return window
    text, ids = iter(window[-room:]), []
    for mark, size in zip(marks, (room // 8, room // 4, room // 8, room), strict=True):
        ids += [*mark, *itertools.islice(text, size)]
    return ids
