"""Learn what a command must tell vLLM about a model, and refuse a damaged one early."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.cli._vllm_options import quietly
from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.hub import locate, require_hub_name
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.planning.loader import choose_loader
from vllm_ext_ascend.planning.stored import NoConfigError, Stored, read_stored

# With another load format, the folder's safetensors are not the weights, or not whole ones.
READ_SAFETENSORS = (
    *("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor"),
    *("runai_streamer", "dummy"),
)
# A compact head would hide all but its labels, so a model to be measured keeps only these settings.
CHOICES = {"weights": ["int8", "int4"], "activations": ["int8"], "cache": ["int8"]}


@dataclass(frozen=True)
class Detected:
    """`quantization` is the flag to give vLLM, and `reason` what stock has no kernel for."""

    config: Mapping[str, Any] = field(default_factory=dict)
    fp8_int4: bool = False
    quantization: str | None = None
    reason: str | None = None
    stored: Stored | None = None


def this_device() -> Device:
    from vllm_ext_ascend.layers import device

    with quietly():
        return device.this_device()


def assumed_device(chip: str) -> Device:
    """A CPU is this machine's, and a GPU is an H100."""
    from vllm_ext_ascend.layers import device

    if chip == "cuda":
        return Device(chip, humming=True, capability=(9, 0))
    return device.this_device(chip) if chip == "cpu" else Device("npu", ascend=chip)


def detect(model: str, revision: str | None, **options: Any) -> Detected:
    """A folder and a hub name take the same steps. `options` are those of `read_stored`."""
    if not _has_small_files(model, revision):
        return Detected()
    try:
        return detect_in(stored_for(model, revision, **options), this_device())
    except NoConfigError:
        return Detected()


def stored_for(model: str, revision: str | None, **options: Any) -> Stored:
    stored = read_stored(model, revision, **options)
    readable = options.get("load_format", "auto") in READ_SAFETENSORS
    return stored if readable else replace(stored, read_headers=dict)


def detect_in(stored: Stored, device: Device) -> Detected:
    if stored.method == METHOD or stored.is_bare_fp8_int4:
        _ = stored.contents  # It checks the headers.
        return Detected(stored.config, True, None if stored.declared else METHOD, stored=stored)
    loader = choose_loader(stored, device, settings.Settings())
    return Detected(
        stored.config, False, loader.lacking and loader.quantization, loader.lacking, stored
    )


def held_as(overrides: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, str]:
    """Check the settings that `vllm serve` would take, and return those that change the layers."""
    asked = settings.checked(overrides.get(settings.KEY, config.get(settings.KEY)))
    return {key: value for key in CHOICES if (value := getattr(asked, key))}


def _has_small_files(model: str, revision: str | None) -> bool:
    if "://" in model or Path(model).is_file():  # Only vLLM can read these.
        return False
    if not Path(model).exists():
        require_hub_name(model)
    try:
        locate(model, revision)
    except InputError as error:  # vLLM may still find it, and has the last word.
        logger.warning("Nothing is detected: %s", error)
        return False
    return True
