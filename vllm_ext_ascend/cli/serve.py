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
from vllm_ext_ascend.cli import _vllm_options as vllm_options
from vllm_ext_ascend.cli._arguments import Commands
from vllm_ext_ascend.cli._detect import Detected, detect
from vllm_ext_ascend.draft.dry_run import check_draft_settings
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.models.wemm import ARCHITECTURE, is_wemm
from vllm_ext_ascend.plugin import versions

_PLUGIN = "ext_ascend"
# vLLM takes its name in VLLM_PLUGINS as consent to download adapters.
_NEEDS_CONSENT = "lora_hf_hub_resolver"
# With another load format, the folder's safetensors are not the weights, or not whole ones.
_READ_SAFETENSORS = (
    "auto",
    "hf",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
    "dummy",
)


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("serve", help=__doc__, description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub name")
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
    versions.require_supported("`vllm-ext-ascend serve`")
    options = list(arguments.vllm_options)
    overrides = _read_overrides(arguments.hf_overrides, options)
    if token := vllm_options.value(options, "--hf-token"):
        os.environ["HF_TOKEN"] = token  # For a private model, as vLLM will use it.
    revision = vllm_options.value(options, "--revision")
    load_format = (vllm_options.value(options, "--load-format") or "auto").lower()
    found = detect(arguments.model, revision, weights=load_format in _READ_SAFETENSORS)
    if found.quantization and not vllm_options.given(options, "--quantization", "-q"):
        _explain(arguments.model, found)
        options += ["--quantization", found.quantization]
    if is_wemm(found.config):
        if not vllm_options.given(options, "--runner"):
            options += ["--runner", "pooling"]
        if not found.fp8_int4:
            overrides.setdefault("architectures", [ARCHITECTURE])
    value = overrides.get(settings.KEY, found.config.get(settings.KEY))
    asked = settings.parse(value, arguments.model, revision)
    if arguments.choice and not asked.compact_head:
        overrides[settings.KEY] = {**(value or {}), "labels": True}
    speculative = vllm_options.speculative_config(options)
    if found.config:  # Otherwise only vLLM can read the model, and start-up checks these.
        check_draft_settings(asked, speculative, {**found.config, **overrides})
    options = _with_drafters_quantization(options, speculative or {})
    if overrides:
        options += ["--hf-overrides", json.dumps(overrides)]
    # A route loads only if VLLM_PLUGINS names it, and that list filters all other plugins too.
    plugins = ",".join([*other_plugins(), _PLUGIN])
    command = ["serve", arguments.model, *options]
    shown = shlex.join(vllm_options.hide_keys(command))
    print(f"VLLM_PLUGINS={shlex.quote(plugins)} vllm {shown}", flush=True)
    if not arguments.dry_run:
        _become_vllm(command, plugins)


def _read_overrides(text: str, options: list[str]) -> dict[str, Any]:
    if any(vllm_options.flag(option).startswith("--hf-overrides.") for option in options):
        raise InputError("give --hf-overrides as one JSON object, not with dots")
    return vllm_options.json_object("--hf-overrides", text)


def _explain(model: str, found: Detected) -> None:
    if found.reason:
        print(
            f"vLLM has no kernel here for {found.reason}, so {model} gets this plugin's",
            file=sys.stderr,
        )


def _with_drafters_quantization(options: list[str], speculative: dict[str, Any]) -> list[str]:
    model = str(speculative.get("model") or "")
    # Without a slash, "model" may also be a method's name, such as ngram.
    if "quantization" in speculative or not ("/" in model or (model and Path(model).is_dir())):
        return options
    found = detect(model, speculative.get("revision"))
    if not found.quantization:
        return options
    _explain(model, found)
    return vllm_options.with_speculative_key(options, "quantization", found.quantization)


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
    return sorted(names - {_NEEDS_CONSENT})


def _become_vllm(command: list[str], plugins: str) -> NoReturn:
    # Through this Python, since the `vllm` on PATH may belong to another environment.
    python = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    os.execve(sys.executable, [*python, *command], {**os.environ, "VLLM_PLUGINS": plugins})
