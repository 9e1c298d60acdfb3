"""Turn texts, images and videos into the tensors that the server would give the model."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.files.hub import load_tokenizer
from vllm_ext_ascend.models.wemm import TEMPLATE_FILE, media
from vllm_ext_ascend.models.wemm.prompt import TAGS, WeMMPrompt

_KEYS = ("text", "image", "video", "fps")
_TENSORS = ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw")


@dataclass(frozen=True)
class Input:
    """A checked input, whose media have not been opened yet."""

    place: str
    ids: list[int]  # With one placeholder for each image or video.
    media: dict[str, list[Any]]
    fps: float | None

    def size(self) -> tuple[int, int, int]:
        return len(self.media["video"]), len(self.media["image"]), len(self.ids)


class Inputs:
    def __init__(self, folder: Path, max_tokens: int) -> None:
        if not (folder / TEMPLATE_FILE).is_file():
            raise InputError(f"{folder} has no {TEMPLATE_FILE}; copy it from WeMM's release")
        self._folder, self.max_tokens = folder, max_tokens
        self._template = (folder / TEMPLATE_FILE).read_text(encoding="utf-8-sig")
        self.tokenizer = load_tokenizer(folder)
        self._prompt = WeMMPrompt(self.tokenizer, self._template)

    @functools.cached_property
    def _processor(self) -> Any:
        """Only media need it, and with it torchvision."""
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self._folder, trust_remote_code=False)

    def save(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)
        (folder / TEMPLATE_FILE).write_text(self._template, encoding="utf-8")

    def check(
        self, given: Any, place: str, instruction: str | None = None, limit: int | None = None
    ) -> Input:
        """Tokenize an input, cutting its text to `limit` if it has no media."""
        with _naming(place):
            parts = _parts(given)
            found = {kind: _items(kind, parts.get(kind)) for kind in TAGS}
            text = parts.get("text", "")
            if not any(tag in text for tag in TAGS.values()):
                text = "".join(TAGS[kind] * len(found[kind]) for kind in TAGS) + text
            has_media = any(found.values())
            turn = self._prompt.as_turn(text)
            ids = self._prompt.encode(
                turn, has_media, None if has_media else limit, False, instruction
            )
            for kind, items in found.items():
                if not len(items) == turn.count(TAGS[kind]) == ids.count(self._tag(kind)[1]):
                    raise InputError(f"the text must mark a place for each {kind}, or for none")
            self._check_length(ids)
            return Input(place, ids, found, parts.get("fps"))

    def collate(self, inputs: Sequence[Input]) -> dict[str, torch.Tensor]:
        """Open the media, and return the arguments of `WeMMEmbedding.embedding`."""
        rows, tensors = [], defaultdict[str, list[torch.Tensor]](list)
        for one in inputs:
            with _naming(one.place):
                rows.append(torch.tensor(self._expand(one, tensors)))
        return {
            "input_ids": pad_sequence(rows, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(r) for r in rows], batch_first=True),
            **{name: torch.cat(parts) for name, parts in tensors.items()},
        }

    def _expand(self, one: Input, tensors: dict[str, list[torch.Tensor]]) -> list[int]:
        """Replace each placeholder, and the two marks around it, with the processor's tokens."""
        kinds = {self._tag(kind)[1]: kind for kind, items in one.media.items() if items}
        waiting = {kind: iter(items) for kind, items in one.media.items()}
        ids: list[int] = []
        for token in one.ids:
            if kind := kinds.get(token):
                processed = self._process(kind, next(waiting[kind]), one.fps)
                ids[-1:] = processed["input_ids"][0, :-1].tolist()
                for name in filter(processed.__contains__, _TENSORS):
                    tensors[name].append(processed[name])
            else:
                ids.append(token)
        self._check_length(ids)
        return ids

    def _process(self, kind: str, source: Any, fps: float | None) -> Any:
        options: dict[str, Any]
        if kind == "image":
            options = {"images": [media.open_image(source)]}
        else:
            frames, metadata = media.open_video(source, fps)
            options = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}
        return self._processor(
            text=[TAGS[kind]], add_special_tokens=False, return_tensors="pt", **options
        )

    def _tag(self, kind: str) -> list[int]:
        return self.tokenizer.encode(TAGS[kind], add_special_tokens=False)

    def _check_length(self, ids: Sequence[int]) -> None:
        if len(ids) > self.max_tokens:
            raise InputError(
                f"it has {len(ids)} tokens, but the model takes {self.max_tokens}; shorten it"
            )


def _parts(given: Any) -> dict[str, Any]:
    if isinstance(given, str | Image.Image):
        return {"text" if isinstance(given, str) else "image": given}
    if not isinstance(given, Mapping):
        raise InputError(f"give a string or a dict, not a {type(given).__name__}")
    if unknown := [key for key in given if key not in _KEYS]:
        raise InputError(f"{unknown[0]!r} is unknown; the keys are {', '.join(_KEYS)}")
    parts = {key: value for key, value in given.items() if value is not None}
    if not isinstance(parts.get("text", ""), str):
        raise InputError(f"text must be a string, not a {type(parts['text']).__name__}")
    if not (isinstance(fps := parts.get("fps", 1), int | float) and fps > 0):
        raise InputError(f"fps must be a positive number, not {fps!r}")
    return parts


def _items(kind: str, value: Any) -> list[Any]:
    """A list is several images, but the frames of one video."""
    if value is None:
        return []
    items = list(value) if kind == "image" and isinstance(value, list | tuple) else [value]
    for item in items:
        if isinstance(item, str | os.PathLike) and not os.path.isfile(item):  # noqa: PTH113
            raise InputError(f"{str(item)[:200]} is not a file; give the {kind}'s local path")
    return items


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # The processor's too, such as for an image one pixel high.
        raise InputError(f"{place}: {first_line(error)}") from error
