"""A small random model of each family that both Transformers and vLLM have."""

import inspect

import torch
import transformers

from tests.support import models

# A family takes those of these keys that its config has. Every token goes to every expert, since
# rounding flips the routing of a random model.
_SIZES = {
    ("vocab_size", "vocab_size_per_layer_input"): models.VOCAB,
    ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"): 128,
    ("intermediate_size", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp"): 192,
    ("dense_intermediate_size", "shared_intermediate_size"): 192,
    ("num_hidden_layers", "n_layer", "n_layers"): 2,
    ("num_attention_heads", "n_head", "n_heads"): 4,
    ("num_key_value_heads",): 2,
    ("head_dim", "hidden_size_per_layer_input", "query_pre_attn_scalar"): 32,
    ("max_position_embeddings", "n_positions", "original_max_position_embeddings"): 128,
    ("num_experts", "num_local_experts", "n_routed_experts"): 4,
    ("num_experts_per_tok", "moe_k", "moe_num_experts", "top_k_experts", "moe_topk"): 4,
    ("moe_intermediate_size", "shared_expert_intermediate_size", "q_lora_rank"): 64,
    ("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers", "bos_token_id"): 1,
    ("eos_token_id",): 2,
    ("pad_token_id", "num_nextn_predict_layers", "num_kv_shared_layers"): 0,
}
_BF16 = {"dtype": "bfloat16"}  # vLLM's CPU kernels for these layers take nothing else.
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"num_key_value_heads": 4, "head_dim": 64} | _BF16
_V3 = _LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
_MAMBA_2 = {"n_groups": 1, "chunk_size": 16}
_GEMMA_4 = _SLIDING | {"global_head_dim": 64}
_SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARED_KV |= {"layer_types": 2 * _SLIDING["layer_types"]}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_QWEN_3_5 = models.DELTA_NET | _BF16 | {"rope_parameters": _MROPE}
_AS_THEY_ARE = """
    apertus arcee bloom cohere ernie4_5 falcon_mamba flex_olmo gemma gemma2 glm glm4 gpt2
    gpt_bigcode gpt_neox granite granitemoe granitemoeshared hunyuan_v1_dense hyperclovax jais2
    llama mamba mellum mistral mixtral nemotron olmo olmo2 opt phi3 qwen2 qwen2_moe qwen3
    qwen3_moe seed_oss smollm3 stablelm starcoder2 vaultgemma ernie4_5_moe laguna
"""
# By Transformers' `model_type`. What follows a space names a variant.
FAMILIES = {name: {} for name in _AS_THEY_ARE.split()} | {
    "afmoe": _SLIDING,
    "cohere2": _SLIDING,
    "cwm": _SLIDING,
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _V3,
    "exaone4": _SLIDING,
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 512},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 256},
    "gemma3_text": _SLIDING,
    "gemma3n_text": _SLIDING | {"laurel_rank": 32, "activation_sparsity_pattern": [0.0] * 2},
    "gemma3n_text with shared KV": _SHARED_KV
    | {"laurel_rank": 32, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _GEMMA_4,
    "gemma4_text with experts": _GEMMA_4 | {"enable_moe_block": True},
    "gemma4_text with K as V": _GEMMA_4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_text with shared KV": _GEMMA_4 | _SHARED_KV,
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": _V3 | {"first_k_dense_replace": 1, "v_head_dim": 128, "qk_nope_head_dim": 128},
    "gpt_oss": _SLIDING | _BF16,
    "gptj": {"rotary_dim": 16},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "hy_v3": {"expert_hidden_dim": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}
    | {"conv_dim": 128, "block_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"num_experts_per_tok": 1},
    "mamba2": _MAMBA_2 | {"num_heads": 8, "state_size": 16},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": _MAMBA_2
    | {"layers_block_type": ["mamba", "attention", "mlp"], "mamba_num_heads": 8}
    | {"mamba_head_dim": 32, "ssm_state_size": 16, "use_cache": False},
    "olmo3": _SLIDING,
    "olmoe": {"num_key_value_heads": 4},
    "phi": {"num_key_value_heads": 4, "n_inner": 192},
    "qwen3_5_moe_text": _QWEN_3_5,
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_next": models.DELTA_NET | _BF16,
}


def dtype(name):
    return FAMILIES[name].get("dtype", "float32")


def save(name, folder):
    config_class = transformers.CONFIG_MAPPING[name.split()[0]]
    known = inspect.signature(config_class).parameters
    sizes = {key: size for keys, size in _SIZES.items() for key in keys if key in known}
    config = config_class(**sizes | FAMILIES[name])

    def build(config):
        model = transformers.AutoModelForCausalLM.from_config(config)
        for path, tensor in model.state_dict().items():
            if tensor.ndim == 3 and "conv" not in path:
                torch.nn.init.normal_(tensor, std=tensor.shape[2] ** -0.5)
            elif path.endswith("e_score_correction_bias"):
                tensor.copy_(torch.randperm(len(tensor)))
        return model

    models.save(build, config, folder)
    if name == "nemotron_h":
        models.edit_tensors(folder, _name_the_table_as_vllm_does)


def _name_the_table_as_vllm_does(tensors):
    """vLLM does not know the name under which Transformers saves it."""
    tensors["backbone.embeddings.weight"] = tensors.pop("backbone.embedding.weight")
