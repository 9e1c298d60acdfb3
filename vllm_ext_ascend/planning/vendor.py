"""Which checkpoints vllm-ascend serves rightly, as of 0.30 and 0.35. Any other is the plugin's."""

from collections.abc import Mapping
from typing import Any

from vllm_ext_ascend.planning import roles
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.planning.stored import Stored
from vllm_ext_ascend.weights import modelopt
from vllm_ext_ascend.weights.layout import Role
from vllm_ext_ascend.weights.scheme import Inputs

_FUSED_IN_FRONT = ("q_proj", "k_proj", "gate_proj", "q_a_proj", "in_proj_qkv")
Arguments = Mapping[str, Any]


def vendor_reads(stored: Stored, device: Device) -> bool:
    """For a checkpoint in one of this plugin's layouts."""
    method, has_fp8 = stored.method, device.chip == "950"
    if method == "compressed-tensors":
        return device.chip != "310P" and _reads_compressed_tensors(stored, device)
    if method == "fp8":
        return has_fp8 and _reads_block_fp8(stored)
    microscaled = method == "modelopt" and modelopt.algorithm(stored.declared) == "MXFP8"
    return has_fp8 and (microscaled or method == "mxfp8") and _reads_mxfp8(stored)


def _reads_block_fp8(stored: Stored) -> bool:
    block = stored.declared.get("weight_block_size")
    if not block or stored.declared.get("activation_scheme", "dynamic") != "dynamic":
        return False
    # It joins fused projections' blocks end to end, so none but the last may be partial.
    return not any(
        module.rows % block[0] and name.endswith(_FUSED_IN_FRONT)
        for name, module in stored.contents.modules.items()
    )


def _reads_mxfp8(stored: Stored) -> bool:
    """Only its loader for MiniMax knows the scales by their other name."""
    scales = {module.leaf(Role.SCALES) for module in stored.contents.modules.values()}
    return scales <= {"weight_scale"} or stored.model_type.startswith("minimax")


def _reads_compressed_tensors(stored: Stored, device: Device) -> bool:
    declared = stored.declared
    groups = [
        (group["weights"], group.get("input_activations") or {})
        for group in (declared.get("config_groups") or {}).values()
        if group.get("weights")
    ]
    size = declared.get("group_size", 32)
    # It would ignore a rotation, and answer wrongly.
    if declared.get("transform_config") or not all(_takes(*g, size, device) for g in groups):
        return False
    static = any(inputs and not inputs.get("dynamic") for _, inputs in groups)
    # It has int4 for routed experts alone, and from 0.35 on with int8 inputs for any layer.
    int4_linears = device.w4a8_linears and all(inputs for _, inputs in groups)
    for name, module in stored.contents.modules.items():
        scheme = module.scheme
        if roles.is_expert(name):
            taken = not (static and scheme.inputs is Inputs.INT8)
        else:
            taken = roles.is_linear(name) and (scheme.bits == 8 or scheme.floating or int4_linears)
        if not taken:
            return False
    # It builds each layer as the config says, whatever the checkpoint holds.
    return not stored.layout or not any(
        stored.layout.expect(name, *header.shape)
        for name, header in stored.dense_linears().items()
        if not stored.in_drafter(name)
    )


def _takes(weights: Arguments, inputs: Arguments, size: int, device: Device) -> bool:
    by_row = _is(weights, strategy="channel")
    by_token = _is(inputs, strategy="token", dynamic=True)
    if weights.get("type", "int") != "int":
        microscaled = _is(weights, group_size=32) and _is(inputs, group_size=32, dynamic=True)
        return device.chip == "950" and ((by_row and by_token) or microscaled)
    if not inputs:
        return _is(weights, num_bits=4, group_size=size)
    int8 = (inputs.get("num_bits", 8), inputs.get("type", "int")) == (8, "int")
    static = weights.get("num_bits") == 8 and _is(inputs) and not inputs.get("dynamic")
    return int8 and by_row and (by_token or static)


def _is(arguments: Arguments, **wanted: object) -> bool:
    reordered = arguments.get("actorder") in ("group", "dynamic")
    return (
        arguments.get("symmetric", True) and not reordered and wanted.items() <= arguments.items()
    )
