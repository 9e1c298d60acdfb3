"""Read a few of the options that `serve` passes on, in the spellings that vLLM takes."""

import json
from collections.abc import Iterator
from typing import Any

from vllm_ext_ascend.errors import InputError

SPECULATIVE = ("--speculative-config", "-sc")
_SHORTHANDS = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
}


def flag(option: str) -> str:
    name, dot, key = option.partition("=")[0].partition(".")
    return name.replace("_", "-") + dot + key


def given(options: list[str], *flags: str) -> bool:
    return any(flag(option) in flags for option in options)


def value(options: list[str], *flags: str) -> str | None:
    """The last one wins."""
    return next((text for name, text in reversed([*_pairs(options)]) if name in flags), None)


def json_object(name: str, text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{name} must be a JSON object, not {text}")
    return found


def speculative_config(options: list[str]) -> dict[str, Any] | None:
    whole = value(options, *SPECULATIVE)
    config = json_object(SPECULATIVE[0], whole) if whole else {}
    for name, text in _pairs(options):
        parent, _, key = name.partition(".")
        if key := (key if parent in SPECULATIVE else _SHORTHANDS.get(name, "")):
            config[key] = _typed(text)
    return config or None


def with_speculative_key(options: list[str], key: str, text: str) -> list[str]:
    """vLLM lets dotted keys replace the whole object, so keep to the form that the user chose."""
    whole = value(options, *SPECULATIVE)
    if not whole:
        return [*options, f"{SPECULATIVE[0]}.{key}", text]
    changed = json.dumps(json_object(SPECULATIVE[0], whole) | {key: text})
    return [option.replace(whole, changed) for option in options]


def hide_keys(command: list[str]) -> list[str]:
    shown, secret = [], False
    for word in command:
        if word.startswith("-"):
            secret = flag(word) in ("--api-key", "--hf-token")
            name, equals, _ = word.partition("=")
            shown.append(f"{name}=***" if secret and equals else word)
        else:
            shown.append("***" if secret else word)
    return shown


def _pairs(options: list[str]) -> Iterator[tuple[str, str]]:
    for option, following in zip(options, [*options[1:], ""], strict=False):
        if option.startswith("-"):
            yield flag(option), option.partition("=")[2] or following


def _typed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
