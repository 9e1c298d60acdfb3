"""Print and run the `vllm serve` command for a model. Other options go to vLLM as they are."""

import argparse
import os
import shlex
import sys
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from vllm_ext_ascend import settings
from vllm_ext_ascend.cli import _detect
from vllm_ext_ascend.cli import _vllm_options as vllm_options
from vllm_ext_ascend.cli._detect import Detected, detect
from vllm_ext_ascend.cli._launch import search_for
from vllm_ext_ascend.draft.dry_run import check_draft_settings
from vllm_ext_ascend.files import mistral
from vllm_ext_ascend.files.hub import has_only_mistrals_tokenizer
from vllm_ext_ascend.models.wemm import ARCHITECTURE, is_wemm
from vllm_ext_ascend.plugin import versions

_PLUGIN = "ext_ascend"
# vLLM takes its name in VLLM_PLUGINS as consent to download adapters.
_NEEDS_CONSENT = "lora_hf_hub_resolver"


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.set_defaults(vllm_options=[])


def run(arguments: argparse.Namespace) -> None:
    vllm_options.require_vllm()
    versions.require_supported("`vllm-ext-ascend serve`")
    options = list(arguments.vllm_options)
    if arguments.hf_overrides:
        options += [vllm_options.OVERRIDES, arguments.hf_overrides]
    options = _completed(arguments.model, options, arguments.choice)
    if arguments.dry_run:
        _check(arguments.model, options)
    # A route loads only if VLLM_PLUGINS names it, and that list filters all other plugins too.
    plugins = ",".join([*other_plugins(), _PLUGIN])
    shown = shlex.join([arguments.model, *vllm_options.hide_keys(options)])
    print(f"VLLM_PLUGINS={shlex.quote(plugins)} vllm serve {shown}", flush=True)
    if not arguments.dry_run:
        _become_vllm(["serve", arguments.model, *options], plugins)


def _completed(model: str, options: list[str], choice: bool) -> list[str]:
    given = vllm_options.parse(options)
    overrides, added = vllm_options.json_object(given, vllm_options.OVERRIDES), dict[str, Any]()
    found = detect(model, given.revision, **vllm_options.for_reading(given))
    if found.quantization and not given.quantization:
        _explain(model, found)
        options += ["--quantization", found.quantization]
    # vLLM chooses that tokenizer by itself only beside Mistral's own weights.
    own = has_only_mistrals_tokenizer(Path(model)) and not any(Path(model).glob(mistral.WEIGHTS))
    if own and not (given.tokenizer or given.tokenizer_mode):
        options += ["--tokenizer-mode", "mistral"]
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


def _check(model: str, options: list[str]) -> None:
    """Refuse what start-up would. A real start leaves the last word to vLLM."""
    vllm_options.check_the_rest(options)
    given = vllm_options.parse(options)
    if stored := detect(model, given.revision, **vllm_options.for_reading(given)).stored:
        device = _detect.this_device()
        search, launch = search_for(model, stored, given, device, memory=0)
        search.exactly(launch)


def _explain(model: str, found: Detected) -> None:
    if found.reason:
        print(
            f"vLLM has no kernel here for {found.reason}, so {model} gets this plugin's",
            file=sys.stderr,
        )


def _with_drafters_quantization(options: list[str], speculative: dict[str, Any]) -> list[str]:
    if "quantization" in speculative or not (model := vllm_options.drafter_of(speculative)):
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
