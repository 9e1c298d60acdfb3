"""vllm-ascend 0.30 leaves the ReLU out of GLM-5.3's indexer, and so attends to other tokens."""

from vllm.config import ModelConfig
from vllm.platforms import current_platform

from vllm_ext_ascend.errors import InputError


def refuse_long_contexts(model: ModelConfig) -> None:
    """Up to `index_topk` tokens, the indexer has nothing to choose."""
    text = model.hf_text_config
    if current_platform.device_name != "npu" or not text.model_type.startswith("glm5_next"):
        return
    if (most := getattr(text, "index_topk", None)) and model.max_model_len > most:
        raise InputError(
            f"beyond {most} tokens, vllm-ascend 0.30 has this model attend to the wrong ones; "
            f"install vllm-ascend 0.35, or pass --max-model-len {most}"
        )
