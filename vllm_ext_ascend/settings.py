"""The `ext_ascend` key of `--hf-overrides` or `config.json`."""

import os
from dataclasses import dataclass, fields
from pathlib import Path

from vllm_ext_ascend.errors import InputError

KEY = "ext_ascend"
HEAD_VARIABLE = "JEV_LINEAR_HEAD"


@dataclass(frozen=True)
class Settings:
    labels: bool | tuple[str, ...] = False
    head: Path | None = None
    draft_vocab: Path | None = None
    draft_head: str | None = None
    activations: str | None = None

    @property
    def compact_head(self) -> bool:
        return bool(self.labels or self.head)


def parse(value: object, model: str) -> Settings:
    """Check the key's value, and add the environment's setting. `model` may be a folder."""
    value = {} if value is None else value
    if not isinstance(value, dict):
        raise InputError(f'{KEY} must be an object such as {{"labels": true}}, not {value!r}')
    known = [field.name for field in fields(Settings)]
    for key in value:
        if key not in known:
            raise InputError(f"{KEY} has the unknown key {key!r}; it takes {', '.join(known)}")
    labels = _labels(value.get("labels", False))
    head = _file(f"{KEY}.head", value.get("head"), model)
    if published := _file(HEAD_VARIABLE, os.environ.get(HEAD_VARIABLE) or None, model):
        if head and head != published:
            raise InputError(f"{KEY}.head and {HEAD_VARIABLE} name different files; drop one")
        head = published
    if head and isinstance(labels, tuple):
        raise InputError(
            f"{KEY}.labels lists labels, but the head file {head} has its own; drop one"
        )
    draft_vocab = _file(f"{KEY}.draft_vocab", value.get("draft_vocab"), model)
    if (draft_head := value.get("draft_head")) not in (None, "int4"):
        raise InputError(f'{KEY}.draft_head must be "int4" or absent, not {draft_head!r}')
    if (activations := value.get("activations")) not in (None, "int8"):
        raise InputError(f'{KEY}.activations must be "int8" or absent, not {activations!r}')
    return Settings(labels, head, draft_vocab, draft_head, activations)


def _labels(value: object) -> bool | tuple[str, ...]:
    if isinstance(value, bool):
        return value
    if isinstance(value, list | tuple) and value and all(isinstance(v, str) and v for v in value):
        return tuple(value)
    raise InputError(
        f'{KEY}.labels must be true or a list of non-empty strings such as ["yes", "no"], '
        f"not {value!r}"
    )


def _file(setting: str, value: object, model: str) -> Path | None:
    """Find a relative path in the working directory, or else in the model's folder."""
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{setting} must be a file's path, not {value!r}")
    for path in (Path(value).expanduser(), Path(model) / value):
        if path.is_file():
            return path.resolve()
    raise InputError(f"{setting} names {value}, which is not a file; check the path")
