"""vllm-ascend 0.30 renames DeepSeek-V4's tensors inside its loader, and declares no mapper."""

from vllm.model_executor.models.utils import WeightsMapper

from vllm_ext_ascend.layers.config import ExtAscendConfig
from vllm_ext_ascend.plugin import versions

_MODULES = {".attn.": ".self_attn.", ".ffn.": ".mlp."}
_MATRICES = {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}


def declare(quantization: ExtAscendConfig, model_type: str) -> None:
    """No layer would otherwise find its quantized module, and all would be expanded."""
    if model_type == "deepseek_v4" and quantization.options.on_ascend and versions.before("0.35"):
        quantization.apply_vllm_mapper(WeightsMapper(orig_to_new_substr=_MODULES | _MATRICES))
