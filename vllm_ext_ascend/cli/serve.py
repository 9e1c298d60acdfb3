"""Print and run the `vllm serve` command for a model. Other options go to vLLM as they are."""

import argparse
import json
import os
import shlex
import sys
from importlib import metadata, util
from typing import Any, NoReturn

from vllm_ext_ascend import compat, settings
from vllm_ext_ascend.cli._arguments import Commands
from vllm_ext_ascend.cli._detect import detect
from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.models.wemm import ARCHITECTURE, is_wemm
from vllm_ext_ascend.weights.fp8_int4 import declared_quantization

_PLUGIN = "ext_ascend"


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("serve", help=__doc__, description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hugging Face hub name")
    parser.add_argument(
        "--choice", action="store_true", help="keep only the label rows of the output layer"
    )
    parser.add_argument(
        "--hf-overrides",
        "--hf_overrides",
        metavar="JSON",
        default="{}",
        help=f"as in vLLM; this plugin's settings go under {settings.KEY}",
    )
    parser.add_argument("--dry-run", action="store_true", help="check and print, but do not run")
    parser.set_defaults(run=run, vllm_options=[])


def run(arguments: argparse.Namespace) -> None:
    if util.find_spec("vllm") is None:
        raise InputError("vLLM is not installed; install this package's cuda or npu extra")
    compat.require_supported("`vllm-ext-ascend serve`")
    options = list(arguments.vllm_options)
    overrides = _read_overrides(arguments.hf_overrides, options)
    found = detect(arguments.model, _value(options, "--revision"))
    if found.fp8_int4 and not declared_quantization(found.config):
        options += _unless_given(options, "--quantization", METHOD, "-q")
    if is_wemm(found.config):
        options += _unless_given(options, "--runner", "pooling")
        if not found.fp8_int4:
            overrides.setdefault("architectures", [ARCHITECTURE])
    asked = overrides.get(settings.KEY, found.config.get(settings.KEY))
    if not settings.parse(asked, arguments.model).compact_head and arguments.choice:
        overrides[settings.KEY] = {**(asked or {}), "labels": True}
    if overrides:
        options += ["--hf-overrides", json.dumps(overrides)]
    # A route loads only if VLLM_PLUGINS names it, and that list filters all other plugins too.
    plugins = ",".join([*other_plugins(), _PLUGIN])
    command = ["serve", arguments.model, *options]
    print(f"VLLM_PLUGINS={shlex.quote(plugins)} vllm {shlex.join(_hide_keys(command))}", flush=True)
    if not arguments.dry_run:
        _become_vllm(command, plugins)


def _read_overrides(text: str, options: list[str]) -> dict[str, Any]:
    if any(_flag(option).startswith("--hf-overrides.") for option in options):
        raise InputError("give --hf-overrides as one JSON object, not with dots")
    try:
        overrides = json.loads(text)
    except ValueError as error:
        raise InputError(f"--hf-overrides is not valid JSON: {error}") from error
    if not isinstance(overrides, dict):
        raise InputError(f"--hf-overrides must be a JSON object, not {text}")
    return overrides


def _flag(option: str) -> str:
    return option.partition("=")[0].replace("_", "-")


def _value(options: list[str], flag: str) -> str | None:
    for option, following in zip(options, [*options[1:], ""], strict=False):
        if _flag(option) == flag:
            return option.partition("=")[2] or following
    return None


def _unless_given(options: list[str], flag: str, value: str, *aliases: str) -> list[str]:
    return [] if any(_flag(option) in (flag, *aliases) for option in options) else [flag, value]


def other_plugins() -> list[str]:
    """Return the plugins that vLLM would load without this one, such as Ascend's."""
    if (chosen := os.environ.get("VLLM_PLUGINS")) is not None:
        return [name for name in chosen.split(",") if name not in ("", _PLUGIN)]
    names = {
        point.name
        for found in metadata.distributions()
        for point in found.entry_points
        if point.group.startswith("vllm.")
        and point.group != "vllm.endpoint_plugins"
        and not point.value.startswith("vllm_ext_ascend")
    }
    return sorted(names)


def _hide_keys(command: list[str]) -> list[str]:
    shown, secret = [], False
    for word in command:
        if word.startswith("-"):
            secret = _flag(word) in ("--api-key", "--hf-token")
            flag, equals, _ = word.partition("=")
            shown.append(f"{flag}=***" if secret and equals else word)
        else:
            shown.append("***" if secret else word)
    return shown


def _become_vllm(command: list[str], plugins: str) -> NoReturn:
    # Through this Python, since the `vllm` on PATH may belong to another environment.
    python = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    os.execve(sys.executable, [*python, *command], {**os.environ, "VLLM_PLUGINS": plugins})
