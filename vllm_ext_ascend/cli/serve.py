"""Print and run the `vllm serve` command for a model. Other options go to vLLM as they are."""

import argparse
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
        help=f"as in vLLM; this plugin's settings go under {settings.KEY}",
    )
    parser.add_argument("--dry-run", action="store_true", help="check and print, but do not run")
    parser.set_defaults(run=run, vllm_options=[])


def run(arguments: argparse.Namespace) -> None:
    if util.find_spec("vllm") is None:
        raise InputError("vLLM is not installed; install this package's cuda or npu extra")
    versions.require_supported("`vllm-ext-ascend serve`")
    options = list(arguments.vllm_options)
    if arguments.hf_overrides:
        options += [vllm_options.OVERRIDES, arguments.hf_overrides]
    options = _completed(arguments.model, options, arguments.choice)
    # A route loads only if VLLM_PLUGINS names it, and that list filters all other plugins too.
    plugins = ",".join([*other_plugins(), _PLUGIN])
    shown = shlex.join([arguments.model, *vllm_options.hide_keys(options)])
    print(f"VLLM_PLUGINS={shlex.quote(plugins)} vllm serve {shown}", flush=True)
    if not arguments.dry_run:
        _become_vllm(["serve", arguments.model, *options], plugins)


def _completed(model: str, options: list[str], choice: bool) -> list[str]:
    given = vllm_options.parse(options)
    overrides, added = vllm_options.json_object(given, vllm_options.OVERRIDES), dict[str, Any]()
    if given.hf_token and given.hf_token[-1]:
        os.environ["HF_TOKEN"] = given.hf_token[-1]  # For a private model, as vLLM will use it.
    load_format = (given.load_format or "auto").lower()
    found = detect(model, given.revision, weights=load_format in _READ_SAFETENSORS)
    if found.quantization and not given.quantization:
        _explain(model, found)
        options += ["--quantization", found.quantization]
    if is_wemm(found.config):
        if not given.runner:
            options += ["--runner", "pooling"]
        if not found.fp8_int4 and "architectures" not in overrides:
            added["architectures"] = [ARCHITECTURE]
    stored = {} if settings.KEY in overrides else found.config.get(settings.KEY) or {}
    asked = settings.parse(overrides.get(settings.KEY, stored), model, given.revision)
    if choice and not asked.compact_head:
        added[settings.KEY] = stored | {"labels": True}
    speculative = vllm_options.speculative_config(given)
    if found.config:  # Otherwise only vLLM can read the model, and start-up checks these.
        check_draft_settings(asked, speculative or None, {**found.config, **overrides, **added})
    options = _with_drafters_quantization(options, speculative)
    return vllm_options.with_keys(options, vllm_options.OVERRIDES, added) if added else options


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
    return vllm_options.with_keys(
        options, vllm_options.SPECULATIVE, {"quantization": found.quantization}
    )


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
