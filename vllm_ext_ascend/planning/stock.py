"""Which quantized modules vLLM's own kernels cannot take, as of 0.30 to 0.36."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from vllm_ext_ascend.planning import roles
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.planning.stored import Stored
from vllm_ext_ascend.weights.awq import is_activation_scale
from vllm_ext_ascend.weights.layout import StoredModule
from vllm_ext_ascend.weights.scheme import GROUPS, Inputs, Scheme

_ALWAYS_FUSED = (".qkv_proj", ".gate_up_proj", ".experts.down_proj", ".experts.w2")


class Gap(NamedTuple):
    """`runs` says that stock serves it all the same, on a slow path that emulates the kernel."""

    what: str
    runs: bool = False


def gap(stored: Stored, device: Device) -> Gap | None:
    """For a checkpoint in one of this plugin's layouts."""
    if device.kind not in ("cpu", "cuda"):
        return None
    if device.kind == "cuda" and stored.method in ("fp8", "mxfp8"):  # Spare reading the headers.
        return None
    modules, tensors = stored.contents
    if any(map(is_activation_scale, tensors)):
        return Gap("scaled activations")
    if _fuses_unlike_modules(stored):
        return Gap("fused projections or experts in different schemes")
    float16 = stored.value("dtype", "torch_dtype") == "float16"
    exact = _multiplies_fp8_by_16_bits(stored, device)
    if float16 and any(overflows_float16(module, device, exact) for module in modules.values()):
        return Gap("one scale a row in float16")
    what = missing_kernel(stored.method or "", modules.values(), device)
    emulated = all(map(_is_emulated, modules.values()))
    return Gap(what, emulated) if what else None


def _multiplies_fp8_by_16_bits(stored: Stored, device: Device) -> bool:
    """FP8 inputs need sm_89."""
    if stored.method != "compressed-tensors":
        return False
    groups = (stored.declared.get("config_groups") or {}).values()
    return device.capability < (8, 9) or not all(group.get("input_activations") for group in groups)


def overflows_float16(module: StoredModule, device: Device, exact_fp8: bool) -> bool:
    """Whether vLLM gives it to Humming, which applies a row's one scale after it narrows a sum."""
    scheme = module.scheme
    if not device.humming or scheme.group or _rounds_inputs(module) or _is_expert(module):
        return False
    if scheme.floating:
        return exact_fp8
    if device.capability == (9, 0):  # Machete takes only whole tiles.
        return bool(module.rows % 128 or module.columns % 64)
    return scheme.bits == 8 and scheme.zero_points


def _is_emulated(module: StoredModule) -> bool:
    """A CPU has torch's FP8 matmul, and some releases and CPUs have more for blocks and MXFP4."""
    groups = (None, 128) if module.scheme.bits == 8 else (32,)
    return module.scheme.floating and module.stored_group in groups


def _fuses_unlike_modules(stored: Stored) -> bool:
    schemes: dict[str, set[Scheme | None]] = defaultdict(set)
    quantized = ((name, module.scheme) for name, module in stored.contents.modules.items())
    for name, scheme in (*quantized, *((name, None) for name in stored.dense_linears())):
        if not (stored.in_drafter(name) or roles.TOWER.search(name)):
            layer = re.sub(r"(?<=\.experts)\.\d+", "", roles.fused_name(name))
            schemes[layer].add(scheme)
    # Some models multiply these apart.
    certain = (found for layer, found in schemes.items() if layer.endswith(_ALWAYS_FUSED))
    return any(len(found) > 1 for found in certain)


def missing_kernel(method: str, modules: Iterable[StoredModule], device: Device) -> str | None:
    """Say what stock vLLM has no kernel for, if anything."""
    for module in modules:
        if module.scheme.floating:
            if device.kind == "cpu":
                return f"FP{module.scheme.bits} weights"
            continue
        if module.reordered:
            return "reordered columns"
        if module.other_inputs and not _cuda_rounds(module, device):
            return f"int{module.scheme.bits} weights with {module.other_inputs} inputs"
        if method == "gptq" and module.scheme.zero_points:
            return "asymmetric GPTQ"
        on_cuda = _experts_on_cuda if _is_expert(module) else _on_cuda
        if reason := (_on_cpu if device.kind == "cpu" else on_cuda)(module, device):
            return reason
    return None


def _cuda_rounds(module: StoredModule, device: Device) -> bool:
    """Marlin takes int4 with int8 inputs, and CUTLASS on Hopper with FP8 ones."""
    served = ("int8", "FP8") if device.capability == (9, 0) else ("int8",)
    return device.kind == "cuda" and module.scheme.bits == 4 and module.other_inputs in served


def _on_cpu(module: StoredModule, device: Device) -> str | None:
    if module.name.endswith("embed_tokens"):
        return "a quantized embedding"
    if _is_expert(module) and not _rounds_inputs(module):
        return "quantized experts with exact inputs"
    if _is_expert(module) and not device.int8_experts:
        return "W8A8 experts without AMX"
    if _rounds_inputs(module):
        return None if device.exact_int8 else "accurate W8A8 without VNNI"
    if module.scheme.bits == 8:
        return "W8A16"
    if not device.avx512:
        return "W4A16 without AVX-512"
    if module.rows % 32 or module.columns % 32:
        return f"a W4A16 matrix of {module.rows} × {module.columns}"
    return None


def _on_cuda(module: StoredModule, device: Device) -> str | None:
    if _rounds_inputs(module):
        return "W8A8 on Blackwell" if device.capability >= (10, 0) else None
    if device.humming:
        return None
    exllama = module.scale_dtype == "F16" and device.exllama
    if module.scheme.group and module.stored_group not in GROUPS[1:] and not exllama:
        return f"groups of {module.stored_group}"
    if module.scheme.bits == 8 and module.scheme.zero_points:
        return "int8 with zero points"
    return None


def _experts_on_cuda(module: StoredModule, device: Device) -> str | None:
    if _rounds_inputs(module):
        return None
    if module.scheme.bits == 8 and module.scheme.zero_points:
        return "int8 experts with zero points"
    # Only Marlin takes one scale a row. On Hopper, vLLM prefers Humming and then stops.
    hidden = module.rows if module.name.endswith(("down_proj", "w2")) else module.columns
    humming = device.humming and device.capability == (9, 0) and not module.scheme.zero_points
    marlin = hidden % 128 == 0 and not humming
    return None if module.scheme.group or marlin else "experts with one scale a row"


def _rounds_inputs(module: StoredModule) -> bool:
    return module.scheme.inputs is Inputs.INT8


def _is_expert(module: StoredModule) -> bool:
    return ".experts." in module.name
