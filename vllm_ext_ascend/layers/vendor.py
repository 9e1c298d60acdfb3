"""Which checkpoints vllm-ascend does not serve rightly, as of 0.30 and 0.35."""

from collections.abc import Mapping
from typing import Any

from vllm.config import ModelConfig
from vllm.platforms import current_platform

from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights import modelopt
from vllm_ext_ascend.weights.layouts import method_of

# vllm-ascend has a loader of its own for their FP8, which differs from the usual one.
_OWN_FP8 = ("deepseek_v4", "deepseek_v41")
_FUSED_IN_FRONT = ("q_proj", "k_proj", "gate_proj", "q_a_proj", "in_proj_qkv")


def vendor_refuses(model: ModelConfig, declared: Mapping[str, Any]) -> bool:
    if current_platform.device_name != "npu":
        return False
    method = method_of(declared)
    if method == "fp8":
        own = model.hf_config.model_type.startswith(_OWN_FP8)
        return not own and not (_has_fp8() and _reads_block_fp8(model, declared))
    if method == "modelopt":
        return modelopt.algorithm(declared) in modelopt.ALGORITHMS
    return method != "compressed-tensors" or not _reads_compressed_tensors(model, declared)


def _reads_block_fp8(model: ModelConfig, declared: Mapping[str, Any]) -> bool:
    block = declared.get("weight_block_size")
    if not block or declared.get("activation_scheme", "dynamic") != "dynamic":
        return False
    # It joins fused projections' blocks end to end, so none but the last may be partial.
    return not any(
        header.dtype == "F8_E4M3" and header.shape[0] % block[0]
        for name, header in _headers(model).items()
        if name.removesuffix(".weight").endswith(_FUSED_IN_FRONT)
    )


def _reads_compressed_tensors(model: ModelConfig, declared: Mapping[str, Any]) -> bool:
    from vllm_ascend.device.hardware_profile import get_current_hardware_profile

    groups = [
        (group["weights"], group.get("input_activations") or {})
        for group in (declared.get("config_groups") or {}).values()
        if group.get("weights")
    ]
    # The 310P's build reads none. The others would ignore a rotation, and answer wrongly.
    if get_current_hardware_profile().quantization_backend_family.name != "STANDARD":
        return False
    size = declared.get("group_size", 32)
    if declared.get("transform_config") or not all(_takes(*group, size) for group in groups):
        return False
    # Its one weight-only scheme is for routed experts alone.
    names = _headers(model) if not all(inputs for _, inputs in groups) else ()
    return not any(name.endswith(".weight_packed") and ".experts." not in name for name in names)


def _takes(weights: Mapping[str, Any], inputs: Mapping[str, Any], size: int) -> bool:
    if weights.get("type", "int") != "int":
        by_row = _is(weights, strategy="channel") and _is(inputs, strategy="token")
        microscaled = _is(weights, group_size=32) and _is(inputs, group_size=32)
        return _has_fp8() and inputs.get("dynamic") is True and (by_row or microscaled)
    if not inputs:
        return _is(weights, num_bits=4, group_size=size)
    # W4A8 is the vendor's to take or refuse.
    return weights.get("num_bits") != 8 or (_is(weights, strategy="channel") and _is(inputs))


def _is(arguments: Mapping[str, Any], **wanted: object) -> bool:
    reordered = arguments.get("actorder") in ("group", "dynamic")
    return (
        arguments.get("symmetric", True) and not reordered and wanted.items() <= arguments.items()
    )


def _has_fp8() -> bool:
    """By the vendor's build, since asking the chip would start the driver in the front end."""
    from vllm_ascend.device.device_config import AscendDeviceType, get_ascend_device_type

    return get_ascend_device_type() is AscendDeviceType.A5


def _headers(model: ModelConfig) -> Mapping[str, Header]:
    from vllm_ext_ascend.layers.config import read_headers

    return read_headers(model.model, model.revision)
