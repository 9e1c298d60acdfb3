"""Which quantized modules vLLM's own kernels cannot take, as of 0.30 to 0.36."""

import platform
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import util

from vllm_ext_ascend.plugin import versions
from vllm_ext_ascend.weights.layout import StoredModule
from vllm_ext_ascend.weights.scheme import Inputs


@dataclass(frozen=True)
class Device:
    """`kind` is torch's name for it. The rest says what vLLM's kernels there can count on."""

    kind: str
    avx512: bool = False
    int8_experts: bool = False
    humming: bool = False
    exact_int8: bool = True
    capability: tuple[int, int] = (8, 0)


def this_device() -> Device:
    if util.find_spec("vllm_ascend"):
        return Device("npu")
    import torch

    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        kind = "rocm" if torch.version.hip else accelerator.type
        if kind != "cuda":
            return Device(kind)
        capability = torch.cuda.get_device_capability()
        return Device(kind, humming=bool(util.find_spec("humming")), capability=capability)
    amx = torch.cpu._is_amx_tile_supported()
    int8_experts = amx or platform.machine() == "aarch64" or bool(util.find_spec("zentorch"))
    # Without VNNI, x86 adds pairs of int8 products in 16 bits, and oneDNN lets them saturate.
    flags = torch.cpu.get_capabilities()
    exact = bool(not flags.get("avx2") or flags.get("avx512_vnni") or flags.get("avx_vnni"))
    return Device("cpu", torch.cpu._is_avx512_supported(), int8_experts, exact_int8=exact)


def missing_kernel(method: str, modules: Iterable[StoredModule], device: Device) -> str | None:
    """Say what stock vLLM has no kernel for, if anything. On Ascend the plugin needs no flag."""
    if device.kind not in ("cpu", "cuda"):
        return None
    for module in modules:
        if module.scheme.floating:
            if device.kind == "cpu":
                return f"FP{module.scheme.bits} weights"
            continue
        if module.reordered:
            return "reordered columns"
        if method == "gptq" and module.scheme.zero_points:
            return "asymmetric GPTQ"
        on_cuda = _experts_on_cuda if _is_expert(module) else _on_cuda
        if reason := (_on_cpu if device.kind == "cpu" else on_cuda)(module, device):
            return reason
    return None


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
    exllama = module.scale_dtype == "F16" and versions.has_exllama()
    if module.stored_group == 16 and not exllama:
        return "groups of 16"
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
