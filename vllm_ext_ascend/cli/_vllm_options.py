"""The few of vLLM's options that commands must know, read by vLLM's own parser.

That parser knows the spellings: underscores, abbreviations, dotted keys and `--config` files.
vLLM's whole list of options would open the device, so the others are only passed on.
"""

import argparse
import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import util
from pathlib import Path
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.plugin import versions

OVERRIDES, SPECULATIVE, ENGRAM = "--hf-overrides", "--speculative-config", "--engram-config"
_SHORTHANDS = {"method": "method", "model": "model", "tokens": "num_speculative_tokens"}
_FOR_A_PLAN = (
    *("--tensor-parallel-size -tp", "--pipeline-parallel-size -pp", "--data-parallel-size -dp"),
    *("--decode-context-parallel-size -dcp", "--mm-encoder-tp-mode", "--config-format", "--dtype"),
    *("--max-model-len", "--max-num-batched-tokens", "--max-num-seqs", "--kv-cache-dtype"),
    *("--gpu-memory-utilization", "--kv-cache-memory-bytes", "--mamba-ssm-cache-dtype"),
    *("--nnodes -n", "--tokenizer", "--tokenizer-mode", "--distributed-executor-backend"),
)
_FORMATS = ("load_format", "config_format")
_SWITCHES = ("--enable-expert-parallel -ep", "--language-model-only", "--enable-lora")


class _PassingOn(argparse.ArgumentParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        known, others = self.parse_known_args(args, namespace)
        known.others = others[2:]  # After the command and the model.
        return known

    def error(self, message: str) -> Any:
        raise InputError(message)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """vLLM logs as it is imported, and from then on to whatever was the standard output."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(logging.NOTSET)


def require_vllm() -> None:
    if util.find_spec("vllm") is None:
        raise InputError("vLLM is not installed; install this package's cuda or npu extra")


def parse(options: Sequence[str]) -> argparse.Namespace:
    import yaml

    with quietly():
        from vllm.utils.argparse_utils import FlexibleArgumentParser

    # vLLM will say the same in a moment.
    logging.getLogger(FlexibleArgumentParser.__module__).disabled = True
    parser = type("Parser", (FlexibleArgumentParser, _PassingOn), {})(add_help=False)
    for name in ("revision", "load-format", "runner", "spec-method", "spec-model"):
        parser.add_argument(f"--{name}")
    for flags in map(str.split, _FOR_A_PLAN):
        parser.add_argument(*flags)
    for flags in map(str.split, _SWITCHES):
        parser.add_argument(*flags, action=argparse.BooleanOptionalAction)
    parser.add_argument("--lora-target-modules", nargs="+")
    parser.add_argument("--spec-tokens", type=int)
    parser.add_argument("--quantization", "-q")
    parser.add_argument(OVERRIDES)
    parser.add_argument(ENGRAM)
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


def check_the_rest(options: Sequence[str]) -> None:
    """Have vLLM's whole parser refuse a misspelt option or value, unless it cannot be built."""
    given = parse(options)
    if not (given.others or given.kv_cache_dtype or given.mm_encoder_tp_mode):
        return
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    with quietly():
        strict = type("Parser", (FlexibleArgumentParser,), {"error": _PassingOn.error})
        try:
            parser = versions.add_serve_options(strict(add_help=False))
        except RuntimeError:  # This machine lacks the device that its vLLM was built for.
            return
        command = strict(add_help=False)
        command.add_subparsers().add_parser("serve", parents=[parser], add_help=False)
        try:
            command.parse_args(["serve", "MODEL", *options])
        except InputError as error:
            words = " ".join(hide_keys(str(error).split(), options))
            raise InputError(f"vLLM refuses its options ({words}); correct them") from None


def for_reading(given: argparse.Namespace) -> dict[str, Any]:
    """Return the options that say which of a model's files vLLM reads, and use its token."""
    if given.hf_token and given.hf_token[-1]:
        os.environ["HF_TOKEN"] = given.hf_token[-1]  # For a private model, as vLLM will use it.
    formats = {key: (getattr(given, key) or "auto").lower() for key in _FORMATS}
    settings.refuse_misplaced(overrides := json_object(given, OVERRIDES))
    return {"overrides": overrides, **formats}


def spans_nodes(options: Sequence[str]) -> bool:
    given = parse(options)
    return bool(given.nnodes or given.distributed_executor_backend == "ray")


def drafter_of(speculative: dict[str, Any]) -> str | None:
    """Without a slash, "model" may also be a method's name, such as ngram."""
    model = str(speculative.get("model") or "")
    return model if "/" in model or (model and Path(model).is_dir()) else None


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


def hide_keys(words: list[str], options: Sequence[str] | None = None) -> list[str]:
    """Hide the secrets among the `options`, which by default are the `words` themselves."""
    given = parse(options or words)
    secrets = {*given.api_key, *given.hf_token}

    def shown(word: str) -> str:
        name, equals, value = word.partition("=")
        return "***" if word in secrets else f"{name}=***" if equals and value in secrets else word

    return [*map(shown, words)]


def _text(given: argparse.Namespace, flag: str) -> str | None:
    return getattr(given, flag.removeprefix("--").replace("-", "_"))
