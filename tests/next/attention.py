"""Plain torch in place of the attention and rotary kernels, for one whole prompt."""

import types

import torch
from torch.nn.functional import scaled_dot_product_attention


def use_plain_attention(model):
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLAAttention

    for module in model.modules():
        if isinstance(module, Attention):
            module.forward = types.MethodType(_attend, module)
        elif isinstance(module, DeepseekV2MLAAttention):
            module.forward = types.MethodType(_attend_to_latents, module)
        elif isinstance(module, RotaryEmbedding):
            module.forward = module.forward_native


def _causal(q, k, v, scale):
    heads = (x.transpose(0, 1).float() for x in (q, k, v))
    out = scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(0, 1).flatten(1).to(q.dtype)


def _attend(layer, *inputs):
    return _causal(*(x.unflatten(-1, (-1, layer.head_size)) for x in inputs), layer.impl.scale)


def _attend_to_latents(layer, positions, hidden_states, llama_4_scaling):
    sizes = layer.q_lora_rank, layer.kv_lora_rank, layer.qk_rope_head_dim
    q, kv, rope = layer.fused_qkv_a_proj(hidden_states)[0].split(sizes, -1)
    heads, nope = (layer.num_local_heads, -1), layer.qk_nope_head_dim
    q = layer.q_b_proj(layer.q_a_layernorm(q))[0].unflatten(-1, heads)
    kv = layer.kv_b_proj(layer.kv_a_layernorm(kv))[0].unflatten(-1, heads)
    q[..., nope:], rope = layer.rotary_emb(positions, q[..., nope:], rope[:, None])
    k = torch.cat([kv[..., :nope], rope.expand(-1, heads[0], -1)], -1)
    return layer.o_proj(_causal(q, k, kv[..., nope:], layer.scaling))[0]
