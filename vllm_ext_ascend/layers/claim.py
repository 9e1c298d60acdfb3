"""Decide which checkpoints this plugin loads when no `--quantization` asks it to."""

from collections.abc import Callable, Mapping
from typing import Any

from vllm.config import ModelConfig
from vllm.platforms import current_platform

from vllm_ext_ascend import settings
from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.errors import InputError

_STOCK_NAMES = ("awq", "gptq", "compressed-tensors")


def claim(original: Callable[[ModelConfig], None], model: ModelConfig) -> None:
    """It takes those that vllm-ascend cannot load, and any for which a setting needs it."""
    declared = model.model_arch_config.quantization_config or {}
    asked = getattr(model.hf_config, settings.KEY, None)
    rounds_inputs = isinstance(asked, dict) and asked.get("activations") == "int8"
    if (method := declared.get("quant_method")) in _STOCK_NAMES:
        names = (None, method, f"auto_{method}", f"{method}_marlin")
        if model.quantization in names and (rounds_inputs or _vendor_refuses(model, declared)):
            model.quantization = LOADER
    original(model)
    if rounds_inputs and model.quantization not in (LOADER, METHOD):
        raise InputError(
            f"{settings.KEY}.activations needs an {METHOD}, AWQ, GPTQ or compressed-tensors "
            "checkpoint; drop it, or run `vllm-ext-ascend quantize` first"
        )
    if rounds_inputs and current_platform.is_cuda_alike():
        raise InputError(
            f"{settings.KEY}.activations is for Ascend and CPUs; on a GPU, drop it and quantize "
            "with --scheme w8a8"
        )


def _vendor_refuses(model: ModelConfig, declared: Mapping[str, Any]) -> bool:
    if current_platform.device_name != "npu":
        return False
    if declared["quant_method"] != "compressed-tensors":
        return True
    from vllm_ext_ascend.layers.config import read_headers

    groups = [
        (group["weights"], group.get("input_activations"))
        for group in (declared.get("config_groups") or {}).values()
        if group.get("weights") and group["weights"].get("type", "int") == "int"
    ]
    weight_only = [weights for weights, inputs in groups if not inputs]
    dynamic_w8a8 = [w for w, x in groups if x and x.get("dynamic") and w.get("num_bits") == 8]
    # Its 310P build reads no compressed-tensors.
    registered = _vendor_reads_compressed_tensors()
    if not all(registered and _is(w, strategy="channel") for w in dynamic_w8a8):
        return True
    size = declared.get("group_size", 32)
    if not all(registered and _is(w, num_bits=4, group_size=size) for w in weight_only):
        return True
    # What is left is its one weight-only scheme, which it has for routed experts alone.
    names = read_headers(model.model, model.revision) if weight_only else ()
    return any(name.endswith(".weight_packed") and ".experts." not in name for name in names)


def _vendor_reads_compressed_tensors() -> bool:
    from vllm_ascend.device.hardware_profile import get_current_hardware_profile

    return get_current_hardware_profile().quantization_backend_family.name == "STANDARD"


def _is(weights: Mapping[str, Any], **wanted: object) -> bool:
    plain = weights.get("symmetric", True) and weights.get("actorder") not in ("group", "dynamic")
    return plain and wanted.items() <= weights.items()
