"""The MTP tensors that a config calls for, and a check of a checkpoint against them.

A drafter with a wrong tensor raises no error of its own: the target just rejects every draft.
"""

from collections.abc import Sequence
from typing import Any

from vllm_ext_ascend.errors import InputError

Shapes = dict[str, tuple[int, ...]]
RESTORE = "restore the checkpoint, or use the config.json that belongs to it"


class Inventory:
    """Ticks tensors off against `shapes`, which holds each module's unquantized weight."""

    def __init__(self, prefix: str, shapes: Shapes, quantized: bool) -> None:
        self.prefix = prefix
        self._shapes = {prefix + module: shape for module, shape in shapes.items()}
        self._quantized = quantized
        self._seen: set[str] = set()

    def add(self, name: str, shape: Sequence[int], floats: bool) -> None:
        """Packed weights and scales have their method's shapes, which vLLM's loaders check."""
        module, _, leaf = name.rpartition(".")
        expected = self._shapes.get(module, ())
        # A method may add tensors to a projection, or to the attention for its cache.
        methods_own = self._quantized and leaf != "weight" and len(expected) != 1
        if not (methods_own or (expected and leaf == "weight")):
            raise InputError(f"{name} is surplus: the drafter has no such tensor; {RESTORE}")
        if leaf == "weight" and floats and tuple(shape) != expected:
            raise InputError(f"{name} has shape {tuple(shape)}, not {expected}; {RESTORE}")
        if leaf in ("weight", "qweight", "weight_packed"):
            self._seen.add(module)

    def check_complete(self, experts: bool = True) -> None:
        if not self._seen:
            raise InputError(
                f"the checkpoint has no MTP tensors ({self.prefix}*); "
                "use one that keeps them, or drop --speculative-config"
            )
        needed = [module for module in self._shapes if experts or ".experts." not in module]
        if missing := [module for module in needed if module not in self._seen]:
            more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
            raise InputError(f"{missing[0]}.weight is missing{more}; {RESTORE}")


def inventory(config: Any, quantized: bool) -> Inventory:
    """Return an empty inventory for a Qwen3-Next or LongCat-Flash config."""
    if hasattr(config, "kv_lora_rank"):
        return Inventory("model.mtp.", _longcat(config), quantized)
    return Inventory("mtp.", _qwen3_next(config), quantized)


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
        "mlp.gate": (config.num_experts, width),
        "mlp.shared_expert_gate": (1, width),
    }
    if config.shared_expert_intermediate_size:
        layer |= _mlp("mlp.shared_expert", width, config.shared_expert_intermediate_size)
    for expert in range(config.num_experts):
        layer |= _mlp(f"mlp.experts.{expert}", width, config.moe_intermediate_size)
    shapes: Shapes = {
        "fc": (width, 2 * width),
        "pre_fc_norm_embedding": (width,),
        "pre_fc_norm_hidden": (width,),
        "norm": (width,),
    }
    for index in range(getattr(config, "num_nextn_predict_layers", 1)):
        shapes |= {f"layers.{index}.{module}": shape for module, shape in layer.items()}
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
