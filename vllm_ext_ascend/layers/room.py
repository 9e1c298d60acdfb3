"""Stop a worker before it builds a model whose weights its device cannot hold."""

from dataclasses import replace

import torch
from vllm.config import VllmConfig

from vllm_ext_ascend.layers.claim import stored_of
from vllm_ext_ascend.layers.config import ExtAscendConfig
from vllm_ext_ascend.planning.launch import Launch
from vllm_ext_ascend.planning.room import check_room
from vllm_ext_ascend.plugin import versions


def require_room(config: VllmConfig) -> None:
    quantization, model = config.quant_config, config.model_config
    if not isinstance(quantization, ExtAscendConfig) or _holds_only_some(config):
        return
    if (device := quantization.options.device) not in ("npu", "cuda"):
        return
    memory, cache = getattr(torch, device).mem_get_info()[1], config.cache_config
    fixed = cache.kv_cache_memory_bytes
    room = max(memory - fixed, 0) if fixed else int(memory * versions.memory_share(cache))
    launch = Launch(model.dtype, tensor_parallel_size=config.parallel_config.world_size_across_dp)
    stored = stored_of(model, model.model_arch_config.quantization_config or {})
    if quantization.layout:
        stored = replace(stored, read_headers=lambda: quantization.inventory.headers)
    check_room(stored, launch, quantization.options, room)


def _holds_only_some(config: VllmConfig) -> bool:
    """vLLM and vllm-ascend can each keep weights on the host, and vLLM can serve a tower alone."""
    if getattr(config.model_config.multimodal_config, "mm_encoder_only", False):
        return True
    offload, others = config.offload_config, config.additional_config
    vendors = isinstance(others, dict) and others.get("expert_offload_config")
    return bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size or vendors)
