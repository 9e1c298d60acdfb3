"""The `ext_ascend` key of `--hf-overrides` or `config.json`."""

import contextlib
import difflib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, StrictStr, ValidationError

from vllm_ext_ascend.constants import HEAD_VARIABLE, KEY
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.hub import fetch_file

# Kept in hf_config, which reaches every worker and is part of the compile cache's key.
_RESOLVED = "ext_ascend_resolved"
ASK_FOR_INT8 = f"""pass --hf-overrides '{{"{KEY}": {{"weights": "int8"}}}}'"""
_Name = Annotated[StrictStr, Field(min_length=1)]
_Labels = Annotated[tuple[_Name, ...], Field(min_length=1)]


class Settings(BaseModel, frozen=True, extra="forbid"):
    """Each description completes "must be ..." in the message for a wrong value."""

    labels: StrictBool | _Labels = Field(
        default=False, description='true or a list of non-empty strings such as ["yes", "no"]'
    )
    head: Path | None = Field(default=None, description="a file's path")
    heads: dict[_Name, Path] | _Name | None = Field(
        default=None,
        description='a folder, or an object of names and files such as {"spam": "spam.head"}',
    )
    allow_fitting: StrictBool = Field(default=False, description="true or false")
    draft_vocab: Path | None = Field(default=None, description="a file's path")
    draft_head: Literal["int4"] | None = Field(default=None, description='"int4" or absent')
    draft_weights: Literal["int8"] | None = Field(default=None, description='"int8" or absent')
    draft_length: Literal["auto"] | None = Field(
        default=None, description='"auto" or absent; num_speculative_tokens sets a fixed length'
    )
    weights: Literal["int8", "int4"] | None = Field(
        default=None, description='"int8", "int4" or absent'
    )
    cache: Literal["int8"] | None = Field(default=None, description='"int8" or absent')
    activations: Literal["int8"] | None = Field(default=None, description='"int8" or absent')

    @property
    def compact_head(self) -> bool:
        return bool(self.labels or self.head)

    @property
    def drafting(self) -> list[str]:
        """The names of the settings in use that need a drafter."""
        return [name for name, value in self if name.startswith("draft_") and value]


def resolve(hf_config: Any, model: str, revision: str | None) -> Settings:
    """Read a model's settings in the front end, and keep them for every process."""
    vars(hf_config).pop(_RESOLVED, None)  # A saved config may hold another machine's paths.
    asked = parse(getattr(hf_config, KEY, None), model, revision)
    if asked != Settings():
        keep(hf_config, settings=asked.model_dump(mode="json"))
    return asked


def of(hf_config: Any, model: str, revision: str | None) -> Settings:
    """A drafter's config may come here without having passed `resolve`."""
    found = kept(hf_config, "settings")
    return Settings.model_validate(found) if found else resolve(hf_config, model, revision)


def keep(hf_config: Any, **parts: object) -> None:
    """Add what follows from the settings, such as token ids. It must be JSON."""
    setattr(hf_config, _RESOLVED, getattr(hf_config, _RESOLVED, {}) | parts)


def kept(hf_config: Any, part: str) -> Any:
    return getattr(hf_config, _RESOLVED, {}).get(part)


def refuse_misplaced(overrides: Mapping[str, Any]) -> None:
    """vLLM takes any key in `--hf-overrides`, so it would serve the model without the setting."""
    for key, value in overrides.items():
        if key != KEY and difflib.get_close_matches(key.lower(), [KEY, f"vllm_{KEY}"], cutoff=0.8):
            raise InputError(f"--hf-overrides has the key {key!r}; spell it {KEY}")
        if value and not isinstance(value, list):  # A model's own config may list its labels.
            with contextlib.suppress(ValidationError):
                Settings.model_validate({key: value})
                right = json.dumps({KEY: {key: value}}, default=str)
                raise InputError(f"{key} is a setting of {KEY}; pass --hf-overrides '{right}'")


def checked(value: object) -> Settings:
    try:
        return Settings.model_validate({} if value is None else value)
    except ValidationError as error:
        raise InputError(_explain(error, value)) from None


def parse(value: object, model: str, revision: str | None = None) -> Settings:
    """Check the key's value, add the environment's setting, and find the files that they name."""
    asked = checked(value)
    named = {
        f"{KEY}.head": asked.head,
        HEAD_VARIABLE: os.environ.get(HEAD_VARIABLE),
        f"{KEY}.draft_vocab": asked.draft_vocab,
    }
    head, published, draft_vocab = (
        _find(setting, Path(path), model, revision) if path else None
        for setting, path in named.items()
    )
    if head and published and head != published:
        raise InputError(f"{KEY}.head and {HEAD_VARIABLE} name different files; drop one")
    if (head := head or published) and isinstance(asked.labels, tuple):
        raise InputError(
            f"{KEY}.labels lists labels, but the head file {head} has its own; drop one"
        )
    heads = asked.heads
    if isinstance(heads, str):
        heads = _find_folder(f"{KEY}.heads", Path(heads), model)
    elif heads:
        heads = {n: _find(f"{KEY}.heads.{n}", path, model, revision) for n, path in heads.items()}
    return asked.model_copy(update={"head": head, "heads": heads, "draft_vocab": draft_vocab})


def _explain(error: ValidationError, value: object) -> str:
    if not isinstance(value, dict):
        return f'{KEY} must be an object such as {{"labels": true}}, not {value!r}'
    key, known = str(error.errors()[0]["loc"][0]), Settings.model_fields
    if key not in known:
        return f"{KEY} has the unknown key {key!r}; it takes {', '.join(known)}"
    return f"{KEY}.{key} must be {known[key].description}, not {value[key]!r}"


def _find_folder(setting: str, path: Path, model: str) -> str:
    for place in (path.expanduser(), Path(model) / path):
        if place.is_dir():
            return str(place.absolute())  # Not resolved, since a link may be pointed elsewhere.
    raise InputError(
        f"{setting} names {path}, which is not a folder; create it, or name files as in "
        '{"spam": "spam.safetensors"}'
    )


def _find(setting: str, path: Path, model: str, revision: str | None) -> Path:
    """Look in the working directory, then among the model's files, in a folder or on the hub."""
    for place in (path.expanduser(), Path(model) / path):
        if place.is_file():
            return place.resolve()
    inside = not path.expanduser().is_absolute() and ".." not in path.parts
    on_hub = inside and not Path(model).exists()
    if on_hub and (fetched := fetch_file(model, path.as_posix(), revision)):
        return fetched.resolve()
    raise InputError(f"{setting} names {path}, which is not a file; check the path")
