"""Refuse what 0.30's CPU backend would answer wrongly, or could not run."""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_ext_ascend.draft.spec import uses_mtp
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.plugin.v0_30 import cpu_patches


def check_config(config: VllmConfig) -> None:
    from vllm.triton_utils import HAS_TRITON

    if config.model_config is None or not current_platform.is_cpu():
        return
    if not uses_mtp(config) and config.model_config.architecture != "LongcatFlashForCausalLM":
        return
    if names := cpu_patches.pending(cpu_patches.engine_root()):
        feature = "MTP" if uses_mtp(config) else "LongCat-Flash"
        raise InputError(
            f"{feature} needs patches to vLLM's CPU backend ({', '.join(names)}); "
            f"run `{cpu_patches.COMMAND}`"
        )
    if config.cache_config.mamba_cache_mode == "align" and not HAS_TRITON:
        raise InputError(
            "vLLM's CPU backend has no kernels for MTP with prefix caching on a hybrid model; "
            "pass --no-enable-prefix-caching"
        )


def reload_weights(original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    """It refuses before any weight changes, so the model goes on serving."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    modules = list(worker.get_model().modules())
    if any(getattr(module, "is_amx_bmm_enabled", False) for module in modules):
        raise InputError(
            "vLLM cannot reload latent attention that runs on AMX, and would stop halfway; "
            "start the server again, with --attention-backend CPU_MLA if it has to reload"
        )
    methods = (getattr(module, "quant_method", None) for module in modules)
    dense_experts = any(isinstance(method, UnquantizedFusedMoEMethod) for method in methods)
    if (
        current_platform.is_cpu()
        and dense_experts
        and "expert-reload" in cpu_patches.pending(cpu_patches.engine_root())
    ):
        raise InputError(
            "vLLM's CPU backend would answer wrongly after a reload of routed experts; run "
            f"`{cpu_patches.COMMAND}`, and start the server again"
        )
    original(worker, *args, **kwargs)
    # A tied output layer gets no tensor of its own, so vLLM would keep its old packed copy.
    for head in (module for module in modules if isinstance(module, ParallelLMHead)):
        if hasattr(head, "cpu_linear") and head.weight.numel():
            head.quant_method.process_weights_after_loading(head)
