"""Print and run the `vllm serve` command for a model. Other options go to vLLM as they are."""

import argparse
import json
import os
import shlex
import sys
from importlib import metadata, util
from pathlib import Path
from typing import Any, NoReturn

from vllm_ext_ascend import settings
from vllm_ext_ascend.checkpoint.layout import (
    check_quantization_config,
    declared_quantization,
    is_compressed,
    read_layout,
)
from vllm_ext_ascend.checkpoint.shards import Checkpoint
from vllm_ext_ascend.cli._arguments import Commands
from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError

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
    options = list(arguments.vllm_options)
    overrides = _read_overrides(arguments.hf_overrides, options)
    config: dict[str, Any] = {}
    if _has_safetensors(arguments.model):
        checkpoint = Checkpoint(arguments.model)
        config = checkpoint.config
        options += _detected_options(checkpoint, options)
    asked = overrides.get(settings.KEY, config.get(settings.KEY))
    if not settings.parse(asked, arguments.model).compact_head and arguments.choice:
        overrides[settings.KEY] = {**(asked or {}), "labels": True}
    if overrides:
        options += ["--hf-overrides", json.dumps(overrides)]
    plugins = ",".join(_plugins())
    command = ["serve", arguments.model, *options]
    print(f"VLLM_PLUGINS={shlex.quote(plugins)} vllm {shlex.join(_hide_keys(command))}", flush=True)
    if not arguments.dry_run:
        _become_vllm(command, plugins)


def _has_safetensors(model: str) -> bool:
    return (Path(model) / "config.json").exists() and any(Path(model).glob("*.safetensors"))


def _read_overrides(text: str, options: list[str]) -> dict[str, Any]:
    if any(option.replace("_", "-").startswith("--hf-overrides.") for option in options):
        raise InputError("give --hf-overrides as one JSON object, not with dots")
    try:
        overrides = json.loads(text)
    except ValueError as error:
        raise InputError(f"--hf-overrides is not valid JSON: {error}") from error
    if not isinstance(overrides, dict):
        raise InputError(f"--hf-overrides must be a JSON object, not {text}")
    return overrides


def _given(options: list[str], *flags: str) -> bool:
    return any(option.partition("=")[0].replace("_", "-") in flags for option in options)


def _detected_options(checkpoint: Checkpoint, options: list[str]) -> list[str]:
    """Check an fp8_int4 checkpoint, and name the method if its config does not."""
    declared = declared_quantization(checkpoint.config)
    if declared and declared.get("quant_method") != METHOD:
        return []
    headers = checkpoint.headers()
    if declared:
        check_quantization_config(declared)
        read_layout(headers)
    elif (
        any(is_compressed(name, header) for name, header in headers.items())
        and not _given(options, "--quantization", "-q")
        and not (checkpoint.folder / "hf_quant_config.json").exists()
        and not (checkpoint.folder / "quant_model_description.json").exists()
    ):
        read_layout(headers)
        return ["--quantization", METHOD]
    return []


def _plugins() -> list[str]:
    """A route loads only if VLLM_PLUGINS names it, and that list filters all other plugins too."""
    if (chosen := os.environ.get("VLLM_PLUGINS")) is not None:
        names = [name for name in chosen.split(",") if name]
    else:
        points = [point for found in metadata.distributions() for point in found.entry_points]
        names = sorted(
            point.name
            for point in points
            if point.group.startswith("vllm.")
            and point.group.endswith("_plugins")
            and point.group != "vllm.endpoint_plugins"
            and not point.value.startswith("vllm_ext_ascend")
        )
    return list(dict.fromkeys([*names, _PLUGIN]))


def _hide_keys(command: list[str]) -> list[str]:
    shown, secret = [], False
    for word in command:
        if word.startswith("-"):
            secret = _given([word], "--api-key", "--hf-token")
            flag, equals, _ = word.partition("=")
            shown.append(f"{flag}=***" if secret and equals else word)
        else:
            shown.append("***" if secret else word)
    return shown


def _become_vllm(command: list[str], plugins: str) -> NoReturn:
    # Through this Python, since the `vllm` on PATH may belong to another environment.
    python = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    os.execve(sys.executable, [*python, *command], {**os.environ, "VLLM_PLUGINS": plugins})
