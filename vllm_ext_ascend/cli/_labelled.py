"""The model that `head --fit` and `evaluate` give examples to: a server's, or a new engine's."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import util
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.decisions.questions import MAX_OPTIONS
from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.plugin import versions

# Room for a chat's system message, and for the marks and labels around each option.
_CHAT_TOKENS, _OPTION_TOKENS = 1024, 16


def add_model(parser: argparse.ArgumentParser, group: argparse._ActionsContainer) -> None:
    model = parser.add_argument(
        "model", metavar="MODEL", help="a folder or a hub name; with --url it may be left out"
    )
    model.required = False  # With nargs="?", argparse would not look for it after an option.
    group.add_argument("--url", help="use this running server, and start no engine")
    group.add_argument("--api-key", metavar="KEY", help="that server's, if not VLLM_API_KEY")
    group.add_argument("--chat-template", metavar="FILE", help="as for `vllm serve`")
    parser.set_defaults(vllm_options=[])


@contextlib.contextmanager
def opened(arguments: argparse.Namespace, examples: Sequence[Any], words: str) -> Iterator[Any]:
    """Yield a `Model`. `words` is what else its prompts will hold."""
    if arguments.url is not None:
        from vllm_ext_ascend.decisions.fitting.remote import RemoteModel

        if unused := arguments.vllm_options or ["--chat-template"] * bool(arguments.chat_template):
            raise InputError(f"a running server keeps its own options; drop {unused[0]} or --url")
        key = arguments.api_key or os.environ.get("VLLM_API_KEY")
        yield RemoteModel(arguments.url, key, arguments.model)
        return
    if arguments.model is None or arguments.api_key:
        raise InputError("give --url for a running server, or MODEL and no --api-key")
    if util.find_spec("vllm") is None:
        raise InputError("vLLM is not installed; install the cuda or npu extra, or give --url")
    versions.require_supported("Fitting and evaluation")
    with _output_as_errors():
        llm, template = _start(arguments, examples, words)
        try:
            from vllm_ext_ascend.decisions.fitting.local import LocalModel

            yield LocalModel(arguments.model, llm, template)
        finally:
            # After its default of five seconds vLLM kills the engine, and warns below the report.
            llm.llm_engine.engine_core.shutdown(timeout=60)


def _start(arguments: argparse.Namespace, examples: Sequence[Any], words: str) -> tuple[Any, Any]:
    from vllm_ext_ascend.cli._detect import detect, held_as

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.pop(settings.HEAD_VARIABLE, None)
    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm-ext-ascend"))
    given, usual = parser.parse_args(arguments.vllm_options), parser.parse_args([])
    options = {key: value for key, value in vars(given).items() if value != getattr(usual, key)}
    formats = {"load_format": given.load_format, "config_format": given.config_format}
    found = detect(arguments.model, given.revision, **formats)
    options = _defaults(found, words, examples) | options
    overrides = options.get("hf_overrides", {})
    asked = {**held_as(overrides, found.config), "allow_fitting": True}
    options["hf_overrides"] = overrides | {settings.KEY: asked}
    try:
        template = versions.load_chat_template(arguments.chat_template)
        return LLM(arguments.model, **options), template
    except (ValueError, RuntimeError) as error:
        raise InputError(f"vLLM cannot start {arguments.model}: {first_line(error)}") from error


def _defaults(found: Any, words: str, examples: Sequence[Any]) -> dict[str, Any]:
    """Return options for an engine that starts quickly, and is no larger than the task needs."""
    from vllm.platforms import current_platform

    options: dict[str, Any] = {"enforce_eager": True, "quantization": found.quantization}
    config = found.config.get("text_config") or found.config
    if context := config.get("max_position_embeddings"):
        # No token is shorter than a byte.
        sizes = sorted(len(name.encode()) + _OPTION_TOKENS for name in {e.label for e in examples})
        labels = sum(sizes[-MAX_OPTIONS:])
        texts = max(len(example.text.encode()) for example in examples) + len(words.encode())
        options["max_model_len"] = min(context, _CHAT_TOKENS + labels + texts)
    if current_platform.is_cpu():  # It would take most of the machine's memory.
        options["kv_cache_memory_bytes"] = 2**32
    return options


@contextlib.contextmanager
def _output_as_errors() -> Iterator[None]:
    """vLLM and its workers log to the standard output, which is for the report."""
    sys.stdout.flush()
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(output, 1)
        os.close(output)
