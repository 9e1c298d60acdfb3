"""The MTP tensors that a config calls for, and a check of a checkpoint against them.

A drafter with a wrong tensor raises no error of its own: the target just rejects every draft.
"""

import re
from collections.abc import Sequence
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import require_all, require_shape

Shapes = dict[str, tuple[int, ...]]
# What a layout calls the codes of a weight. Experts stacked in one tensor may have no such leaf.
_CODES = re.compile(r"\.(weight|qweight|weight_packed)$|(?<=_proj)$")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Inventory:
    """Ticks tensors off against `shapes`, which holds each module's unquantized weight.

    Other tensors, such as scales, are left to vLLM's loaders, which know what a method takes.
    """

    def __init__(self, prefix: str, shapes: Shapes) -> None:
        self.prefix = prefix
        self._shapes = {f"{prefix}{module}.weight": shape for module, shape in shapes.items()}
        self._seen: set[str] = set()

    def add(self, name: str, shape: Sequence[int], floats: bool) -> None:
        if floats and name in self._shapes:
            require_shape(name, shape, self._shapes[name])
        module, holds_codes = _CODES.subn("", name)
        if holds_codes:
            parent, _, last = module.rpartition(".")
            self._seen |= {f"{parent}.{part}.weight" for part in _FUSED.get(last, [last])}

    def check_complete(self, experts: bool = True) -> None:
        if not self._seen:
            raise InputError(
                f"the checkpoint has no MTP tensors ({self.prefix}*); "
                "use one that keeps them, or drop --speculative-config"
            )
        unstacked = (
            name
            for name in self._shapes
            if re.sub(r"experts\.\d+", "experts", name) not in self._seen
        )
        require_all((name for name in unstacked if experts or ".experts." not in name), self._seen)


def inventory(config: Any) -> Inventory:
    """Return an empty inventory for a Qwen3-Next or LongCat-Flash config."""
    if hasattr(config, "kv_lora_rank"):
        return Inventory("model.mtp.", _longcat(config))
    return Inventory("mtp.", _qwen3_next(config))


def _qwen3_next(config: Any) -> Shapes:
    width, head = config.hidden_size, config.head_dim
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    layer: Shapes = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries * (1 + getattr(config, "attn_output_gate", True)), width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
    }
    shapes: Shapes = {
        "fc": (width, 2 * width),
        "pre_fc_norm_embedding": (width,),
        "pre_fc_norm_hidden": (width,),
        "norm": (width,),
    }
    for index in range(getattr(config, "num_nextn_predict_layers", 1)):
        modules = layer | _qwen3_next_mlp(config, index)
        shapes |= {f"layers.{index}.{module}": shape for module, shape in modules.items()}
    return shapes


def _qwen3_next_mlp(config: Any, index: int) -> Shapes:
    width = config.hidden_size
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return _mlp("mlp", width, config.intermediate_size)
    shapes: Shapes = {"mlp.gate": (config.num_experts, width)}
    if config.shared_expert_intermediate_size:
        shapes["mlp.shared_expert_gate"] = (1, width)
        shapes |= _mlp("mlp.shared_expert", width, config.shared_expert_intermediate_size)
    for expert in range(config.num_experts):
        shapes |= _mlp(f"mlp.experts.{expert}", width, config.moe_intermediate_size)
    return shapes


def _longcat(config: Any) -> Shapes:
    width, heads = config.hidden_size, config.num_attention_heads
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    layer: Shapes = {
        "eh_proj": (width, 2 * width),
        "enorm.m": (width,),
        "hnorm.m": (width,),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_a_proj": (config.q_lora_rank, width),
        "self_attn.q_a_layernorm": (config.q_lora_rank,),
        "self_attn.q_b_proj": (heads * (nope + rope), config.q_lora_rank),
        "self_attn.kv_a_proj_with_mqa": (config.kv_lora_rank + rope, width),
        "self_attn.kv_a_layernorm": (config.kv_lora_rank,),
        "self_attn.kv_b_proj": (heads * (nope + value), config.kv_lora_rank),
        "self_attn.o_proj": (width, heads * value),
        **_mlp("transformer_layer.mlp", width, config.ffn_hidden_size),
    }
    shapes: Shapes = {"embed_tokens": (config.vocab_size, width), "norm": (width,)}
    return shapes | {f"layers.0.{module}": shape for module, shape in layer.items()}


def _mlp(name: str, width: int, inner: int) -> Shapes:
    return {
        f"{name}.gate_proj": (inner, width),
        f"{name}.up_proj": (inner, width),
        f"{name}.down_proj": (width, inner),
    }
