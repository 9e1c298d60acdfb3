"""Turn a model and vLLM's options into the inputs of a plan, for `plan` and `serve --dry-run`."""

import argparse
import dataclasses
import functools
from typing import Any

from vllm_ext_ascend import settings
from vllm_ext_ascend.cli import _vllm_options as vllm_options
from vllm_ext_ascend.cli._detect import READ_SAFETENSORS, stored_for
from vllm_ext_ascend.cli._shapes import completed
from vllm_ext_ascend.draft.drafters import check_parallelism
from vllm_ext_ascend.draft.dry_run import check_draft_settings
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.models.longcat import check_parallel_modes
from vllm_ext_ascend.models.wemm import is_wemm
from vllm_ext_ascend.planning.budget import Model, model_of
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.planning.launch import Launch
from vllm_ext_ascend.planning.refusals import check_compact_head, needs_bf16
from vllm_ext_ascend.planning.search import Search
from vllm_ext_ascend.planning.stored import Stored
from vllm_ext_ascend.weights.compressed_tensors import check_takes_adapters

_DTYPES = {"half": "float16", "float": "float32"}
_COUNTS = ("_size", "_len", "_tokens", "_seqs", "_bytes")


def search_for(
    model: str, stored: Stored, given: argparse.Namespace, device: Device, memory: int
) -> tuple[Search, Launch]:
    """`given` are vLLM's options. The launch has those, and vLLM's defaults for the rest."""
    asked = settings.parse(stored.config.get(settings.KEY), model, given.revision)
    speculative, whole = vllm_options.speculative_config(given), completed(stored)
    check_draft_settings(asked, speculative or None, stored.config)
    drafter = None
    name = vllm_options.drafter_of(speculative)
    if name and not (name == model and speculative.get("method") in ("mtp", "dspark")):
        drafter = model_of(completed(stored_for(name, speculative.get("revision"))), device)
    values = {
        field.name: _value(field.name, value)
        for field in dataclasses.fields(Launch)
        if (value := getattr(given, field.name, None)) is not None
        and field.name not in ("dtype", "speculative_config", "engram_config")
    }
    values = {key: value for key, value in values.items() if value is not None}
    values["engram_config"] = vllm_options.json_object(given, vllm_options.ENGRAM)
    launch = Launch(_dtype(whole, given, device), asked, speculative_config=speculative, **values)
    planned = model_of(whole, device, drafter)
    _check_once(planned, launch, given)
    check = functools.partial(_check, planned)
    return Search(planned, memory, values.keys(), check, _mtp(planned, launch, given)), launch


def _value(name: str, value: Any) -> Any:
    from vllm.utils.argparse_utils import human_readable_int

    flag = f"--{name.replace('_', '-')}"
    if name == "max_model_len" and value.lower() in ("auto", "-1"):
        return None
    try:
        if name == "gpu_memory_utilization":
            if not 0 < (share := float(value)) <= 1:
                raise ValueError(value)
            return share
        if name.endswith(_COUNTS) and (value := human_readable_int(value)) < 1:
            raise ValueError(value)
    except (ValueError, argparse.ArgumentTypeError):
        wanted = "a whole number from 1" if name.endswith(_COUNTS) else "a share up to 1"
        raise InputError(f"{flag} is {value}; give {wanted}") from None
    return value


def _dtype(stored: Stored, given: argparse.Namespace, device: Device) -> Any:
    """As in vLLM, a float32 checkpoint is served in 16 bits unless the user says otherwise."""
    import torch

    name = _DTYPES.get(given.dtype, given.dtype) or "auto"
    if name == "auto":
        stated = stored.value("dtype", "torch_dtype") or stored.config.get("dtype")
        half = stated == "float16" and not needs_bf16(stored, device.chip)
        name = "float16" if half or device.chip == "310P" else "bfloat16"
    if name not in ("float16", "bfloat16", "float32"):
        raise InputError(f"--dtype is {name}; give auto, bfloat16, float16 or float32")
    return getattr(torch, name)


def _mtp(model: Model, launch: Launch, given: argparse.Namespace) -> dict[str, Any] | None:
    """Qwen's drafters are still right often enough at a second token."""
    pools = given.runner == "pooling" or is_wemm(model.stored.config)
    if launch.speculative_config or pools or launch.asked.compact_head:
        return None
    tokens = 2 if model.stored.model_type.startswith("qwen") else 1
    return {"method": "mtp", "num_speculative_tokens": tokens} if _has_mtp(model) else None


def _has_mtp(model: Model) -> bool:
    return any(layer.in_drafter for layer in model.layers)


def _check_once(model: Model, launch: Launch, given: argparse.Namespace) -> None:
    if launch.uses_mtp and model.layers and not (model.drafter or _has_mtp(model)):
        raise InputError("the checkpoint has no MTP layers; drop --speculative-config")
    if given.enable_lora:
        check_takes_adapters(model.stored.declared)
    if launch.asked.compact_head:
        adapted = given.enable_lora and "lm_head" in (given.lora_target_modules or ["lm_head"])
        check_compact_head(given.runner != "pooling", bool(launch.speculative_config), adapted)
    loader = model.loader(launch)
    if (given.load_format or "auto").lower() not in READ_SAFETENSORS and (
        loader.is_plugin or launch.asked.compact_head
    ):
        from vllm.config import LoadConfig

        from vllm_ext_ascend.models.loaders import require_checkpoint

        feature = f"quantization {loader.quantization}" if loader.is_plugin else "a compact head"
        require_checkpoint(LoadConfig(load_format=given.load_format), feature)


def _check(model: Model, launch: Launch) -> None:
    if launch.asked.draft_length:
        check_parallelism(vars(launch))
    if model.stored.model_type == "longcat_flash" and model.device.chip != "cuda":
        check_parallel_modes(vars(launch), {}, launch.uses_mtp, model.device.kind)
