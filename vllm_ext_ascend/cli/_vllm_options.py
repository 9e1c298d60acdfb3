"""The few of vLLM's options that `serve` must know, read by vLLM's own parser.

That parser knows the spellings: underscores, abbreviations, dotted keys and `--config` files.
vLLM's whole list of options would open the device, so the others are only passed on.
"""

import argparse
import json
import logging
from collections.abc import Sequence
from typing import Any

from vllm_ext_ascend.errors import InputError, first_line

OVERRIDES, SPECULATIVE = "--hf-overrides", "--speculative-config"
_SHORTHANDS = {"method": "method", "model": "model", "tokens": "num_speculative_tokens"}


class _PassingOn(argparse.ArgumentParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self.parse_known_args(args, namespace)[0]

    def error(self, message: str) -> Any:
        raise InputError(message)


def parse(options: Sequence[str]) -> argparse.Namespace:
    import yaml
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # It logs to the standard output, and vLLM will say the same in a moment.
    logging.getLogger(FlexibleArgumentParser.__module__).disabled = True
    parser = type("Parser", (FlexibleArgumentParser, _PassingOn), {})(add_help=False)
    for name in ("revision", "load-format", "runner", "spec-method", "spec-model"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--spec-tokens", type=int)
    parser.add_argument("--quantization", "-q")
    parser.add_argument(OVERRIDES)
    parser.add_argument(SPECULATIVE, "-sc")
    # "append" keeps a secret that a later one replaces, which must be hidden too.
    parser.add_argument("--hf-token", nargs="?", action="append", default=[])
    parser.add_argument("--api-key", nargs="+", action="extend", default=[])
    try:
        return parser.parse_args(["serve", "MODEL", *options])
    except IndexError:
        raise InputError(f"{options[-1]} needs a value; give one after it") from None
    except (AssertionError, AttributeError, ValueError, yaml.YAMLError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"--config must name one YAML file of options: {first_line(error)}"
        ) from None


def json_object(given: argparse.Namespace, flag: str) -> dict[str, Any]:
    text = _text(given, flag) or "{}"
    try:
        found = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{flag} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{flag} must be a JSON object, not {text}")
    return found


def speculative_config(given: argparse.Namespace) -> dict[str, Any]:
    short = {key: getattr(given, f"spec_{name}") for name, key in _SHORTHANDS.items()}
    return json_object(given, SPECULATIVE) | {k: v for k, v in short.items() if v is not None}


def with_keys(options: list[str], flag: str, added: dict[str, Any]) -> list[str]:
    """Add to an option's object. Dotted keys replace a whole one, so keep to the user's form."""
    given = parse(options)
    text, old = _text(given, flag), json_object(given, flag)
    new = old | {
        key: (old.get(key) or {}) | value if isinstance(value, dict) else value
        for key, value in added.items()
    }
    forms = (
        [option.replace(text, json.dumps(new)) for option in options] if text else options,
        [*options, flag, json.dumps(new)],
        [*options, *(w for k, v in added.items() for w in (f"{flag}.{k}", json.dumps(v)))],
    )
    return next((form for form in forms if json_object(parse(form), flag) == new), forms[-1])


def hide_keys(options: list[str]) -> list[str]:
    given = parse(options)
    secrets = {*given.api_key, *given.hf_token}

    def shown(word: str) -> str:
        name, equals, value = word.partition("=")
        return "***" if word in secrets else f"{name}=***" if equals and value in secrets else word

    return [*map(shown, options)]


def _text(given: argparse.Namespace, flag: str) -> str | None:
    return getattr(given, flag.removeprefix("--").replace("-", "_"))
