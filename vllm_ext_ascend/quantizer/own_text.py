"""Have a model write its own calibration text: conversations, prose and code, in many languages."""

import contextlib
import itertools
import math
import random
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from tqdm import tqdm
from transformers import cache_utils

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.quantizer.recipe import GIVE_TEXT, TURN_OFF
from vllm_ext_ascend.quantizer.skeleton import Skeleton
from vllm_ext_ascend.quantizer.source import Source

# A passage or a question begins with one of these, and the model writes the rest.
_OPENINGS = {
    "Chinese": ("中国", "我们", "在这", "根据", "今天", "如果", "随着", "请问", "这是", "为了"),
    "other": (
        *("Die Geschichte", "La ciudad de", "Dans le", "В этом году", "これは", "Il primo"),
        *("O governo", "오늘은", "في هذا", "यह एक", "Trong những", "Bu yıl"),
    ),
    # A keyword alone would be continued as prose.
    "code": (
        *("import os\nimport", "#!/usr/bin/env python\n", "```python\nclass", "```python\ndef"),
        *("#include <stdio.h>\n", "'use strict';\n\nconst", "import java.util.*;\n\npublic"),
    ),
    "prose": ("The", "In", "He was", "After the", "It is", "On", "A", "During the", "She"),
}
# What the windows are, in turn. None begins a question freely, and a passage at a random token.
_KINDS = (
    *(("chat", None), ("text", None), ("text", "Chinese"), ("text", "prose")),
    *(("chat", None), ("text", "code"), ("text", None), ("chat", "Chinese")),
    *(("chat", None), ("text", "other"), ("text", None), ("text", "prose")),
    *(("chat", None), ("text", "Chinese"), ("text", "code"), ("chat", "other")),
)
_LONGEST, _SHORTEST = 256, 128  # Tokens in a window.
_AT_ONCE = 64  # Windows.
_QUESTION = 40  # The most tokens in one.
_SPARE = 2**29  # Bytes for logits and activations.
# It yields each token of a window, and is sent the one that the model would write next.
_Script = Generator[int, int, None]


def why_it_cannot_write(source: Source) -> str | None:
    if source.family is None:
        return "Transformers does not have its model, and its own code is never run"
    model = source.family.model
    writes = model.can_generate() and not model.config.is_encoder_decoder
    if not writes or (source.folder / "modules.json").exists():
        return "it is no generative decoder"
    return None


@torch.no_grad()
def write(
    skeleton: Skeleton, tokenizer: Any, marks: Sequence[list[int]] | None, tokens: int
) -> list[list[int]]:
    """Return about `tokens` tokens, sampled at temperature 1 from fixed seeds.

    `marks` stand around a chat's messages. This is the one step that holds the whole model.
    """
    length = min(max(tokens // _AT_ONCE, _SHORTEST), _LONGEST, tokens)
    length = min(length, getattr(skeleton.family.text, "max_position_embeddings", length))
    count = tokens // length
    at_once = _fit_in_memory(skeleton, length, min(count, _AT_ONCE))
    skeleton.load_shared(head=True)
    for number in tqdm(range(len(skeleton.layers)), "Loading", unit="layer", delay=5):
        skeleton.load_layer(number)
    author = _Author(tokenizer, marks, length)
    windows: list[list[int]] = []
    title = f"Writing calibration text on {skeleton.device}"
    with tqdm(desc=title, total=count * length, unit=" tokens") as progress:
        for first in range(0, count, at_once):
            numbers = range(first, min(first + at_once, count))
            with skeleton.running("write its own text", GIVE_TEXT):
                steps = []
                for step in _sample(skeleton, author, numbers, length):
                    steps.append(step)
                    progress.update(len(step))
            windows += map(list, zip(*steps, strict=True))
    return windows


def _sample(
    skeleton: Skeleton, author: "_Author", numbers: range, length: int
) -> Iterator[list[int]]:
    """Yield each position's tokens. All windows advance together, so none needs padding."""
    chances = [random.Random(number) for number in numbers]
    scripts = list(map(author.script, numbers, chances))
    step = [next(script) for script in scripts]
    cache: dict[str, Any] = {}
    kinds = getattr(cache_utils, "DYNAMIC_LAYER_TYPE_MAPPING", {})
    if "moe" in kinds:  # Transformers has an empty cache for Nemotron-H's experts, not its MLPs.
        kinds.setdefault("mlp", kinds["moe"])
    for _ in range(length - 1):
        yield step
        ids = torch.tensor(step, device=skeleton.device)[:, None]
        output = skeleton.model(input_ids=ids, use_cache=True, **cache)
        cache = {key: output[key] for key in ("past_key_values", "cache_params") if key in output}
        if not cache:
            raise RuntimeError("it keeps no cache")
        sums = output.logits[:, -1, : author.vocabulary].float().softmax(-1).cumsum(-1).cpu()
        if not sums[:, -1].isfinite().all():
            raise RuntimeError("its logits overflow")
        lots = torch.tensor([[chance.random()] for chance in chances]) * sums[:, -1:]
        drawn = torch.searchsorted(sums, lots).flatten().tolist()
        step = [script.send(token) for script, token in zip(scripts, drawn, strict=True)]
    yield step


class _Author:
    """It writes the openings and a chat's marks, and lets the model write the rest."""

    def __init__(self, tokenizer: Any, marks: Sequence[list[int]] | None, length: int) -> None:
        self._tokenizer, self.vocabulary = tokenizer, len(tokenizer)
        added = tokenizer.added_tokens_decoder
        self._ends = {*tokenizer.all_special_ids, *(n for n in added if added[n].special)}
        self._start = [n for n in tokenizer.encode("")[:1] if n == tokenizer.bos_token_id]
        # Of a long system message only the end is kept.
        room = max(length // 4, 2)
        self._marks = [m if len(m) <= room else m[:1] + m[1 - room :] for m in marks or ()]
        self._reply = length // 2

    def script(self, number: int, chance: random.Random) -> _Script:
        form, language = _KINDS[number % len(_KINDS)]
        if form == "chat" and self._marks:
            return self._chat(language, chance)
        return self._text(language, chance)

    def _text(self, language: str | None, chance: random.Random) -> _Script:
        start = self._start
        while True:
            opening = self._opening(language, chance) or [chance.randrange(self.vocabulary)]
            yield from self._continued(start + opening, math.inf)
            start = self._encode("\n\n")

    def _chat(self, language: str | None, chance: random.Random) -> _Script:
        first, first_reply, question, reply = self._marks
        turns = itertools.chain([(first, first_reply)], itertools.repeat((question, reply)))
        for before, after in turns:
            yield from self._continued(before + self._opening(language, chance), _QUESTION)
            yield from self._continued(after, self._reply)

    def _continued(self, given: list[int], most: float) -> _Script:
        """Yield `given`, then the model's tokens until it ends the passage, `most` at most."""
        for token in given or self._encode("\n"):
            drawn = yield token
        while most > 0 and drawn not in self._ends:
            most, drawn = most - 1, (yield drawn)

    def _opening(self, language: str | None, chance: random.Random) -> list[int]:
        return self._encode(chance.choice(_OPENINGS[language])) if language else []

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _fit_in_memory(skeleton: Skeleton, length: int, wanted: int) -> int:
    """Return how many windows can be written at once. Hold 16 bits if 32 do not fit."""
    headers, text = skeleton.source.headers, skeleton.family.text
    weights = sum(math.prod(headers[n].shape) for part in skeleton.names.values() for n in part)
    # An upper bound on the cache, where each head has keys and values of its own.
    window = 2 * length * len(skeleton.layers) * text.hidden_size
    free = free_bytes(skeleton.device)
    for dtype in (skeleton.dtype, skeleton.stored_dtype):
        if (fitting := ((free - _SPARE) // dtype.itemsize - weights) // window) > 0:
            skeleton.dtype = dtype
            return min(fitting, wanted)
    needed = (weights + window) * dtype.itemsize + _SPARE
    elsewhere = "pass --device cpu, " * (skeleton.device.type != "cpu")
    raise InputError(
        f"{skeleton.source.model} needs {needed / 2**30:.1f} GiB on {skeleton.device} to write its "
        f"own calibration text, but {free / 2**30:.1f} GiB are free; {GIVE_TEXT}, which holds one "
        f"layer at a time, {elsewhere}or {TURN_OFF}"
    )


def free_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # A container may have less than its host.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free
