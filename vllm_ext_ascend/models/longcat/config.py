"""Settle a LongCat-Flash config, and refuse the parallel modes that are not known to be right."""

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_ext_ascend.draft.spec import uses_mtp
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.models.longcat import check_parallel_modes

# Transformers takes these for granted, so a config that it wrote may lack them.
_IMPLIED = {"zero_expert_type": "identity", "mla_scale_q_lora": True, "mla_scale_kv_lora": True}


def prepare(config: VllmConfig) -> None:
    model = config.model_config
    hf_config = model.hf_config
    for key, value in _IMPLIED.items():
        setattr(hf_config, key, getattr(hf_config, key, value))
    if hf_config.zero_expert_type != "identity":
        raise InputError(
            f"zero_expert_type is {hf_config.zero_expert_type!r}, but LongCat-Flash has only "
            '"identity"; correct config.json'
        )
    # Transformers counts a layer's two attentions apart, and assumes 56 where the key is absent.
    layers = getattr(hf_config, "num_layers", None)
    # From Transformers 5.18 on it is a property, and setting it would halve num_layers.
    derived = isinstance(getattr(type(hf_config), "num_hidden_layers", None), property)
    if layers and not derived and getattr(hf_config, "num_hidden_layers", None) != layers:
        hf_config.num_hidden_layers = layers
        model.model_arch_config = model.get_model_arch_config()
    if current_platform.is_cuda_alike():
        from vllm.model_executor.models.config import LongcatFlashNgramForCausalLMConfig

        # Upstream's router cannot be compiled. vLLM allows for that only in LongCat-Flash-Lite.
        LongcatFlashNgramForCausalLMConfig.verify_and_update_config(config)
    else:
        extra = config.additional_config if isinstance(config.additional_config, dict) else {}
        device = current_platform.device_type
        check_parallel_modes(vars(config.parallel_config), extra, uses_mtp(config), device)
