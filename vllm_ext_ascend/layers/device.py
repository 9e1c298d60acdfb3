"""Describe this machine's device without opening it, which the front end must not do."""

import platform
from importlib import util

import torch

from vllm_ext_ascend.planning.chips import ASCEND, Device
from vllm_ext_ascend.plugin import versions


def this_device(kind: str | None = None) -> Device:
    """`kind` is the name of vLLM's platform. Without it, what is installed decides."""
    kind = kind or _installed_kind()
    if kind == "npu":
        from vllm_ascend.device.device_config import get_ascend_device_type

        build = get_ascend_device_type().name
        name = next((name for name, chip in ASCEND.items() if chip.build == build), kind)
        return Device(kind, ascend=name, w4a8_linears=not versions.before("0.35"))
    if kind == "cuda":
        from vllm.platforms import current_platform

        major, minor = current_platform.get_device_capability()
        humming, exllama = bool(util.find_spec("humming")), versions.has_exllama()
        return Device(kind, humming=humming, capability=(major, minor), exllama=exllama)
    if kind != "cpu":
        return Device(kind)
    amx = torch.cpu._is_amx_tile_supported()
    int8_experts = amx or platform.machine() == "aarch64" or bool(util.find_spec("zentorch"))
    # Without VNNI, x86 adds pairs of int8 products in 16 bits, and oneDNN lets them saturate.
    flags = torch.cpu.get_capabilities()
    exact = bool(not flags.get("avx2") or flags.get("avx512_vnni") or flags.get("avx_vnni"))
    avx512, bf16 = torch.cpu._is_avx512_supported(), torch.cpu._is_avx512_bf16_supported()
    return Device(kind, avx512, int8_experts, exact_int8=exact, avx512_bf16=bf16)


def _installed_kind() -> str:
    if util.find_spec("vllm_ascend"):
        return "npu"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else "rocm" if torch.version.hip else accelerator.type
