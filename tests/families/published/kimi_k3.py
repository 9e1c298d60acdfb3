"""Kimi-K3: routed experts in the MXFP4 of compressed-tensors, which vLLM calls `mxfp4`."""

import json

import torch
from safetensors.torch import save_file

from tests.families.published import Flagship
from tests.support import float_layouts, models
from tests.support.kimi_k3 import KimiK3
from tests.support.tokenizer import tiny_tokenizer

_HIDDEN, _LATENT, _INNER, _EXPERTS, _HEADS = 256, 128, 256, 8, 2
_WIDE = _HEADS * 128
_SHORT = {"max_model_len": 80, "max_num_batched_tokens": 96, "max_num_seqs": 3}
TEXT = {
    **{"model_type": "kimi_linear", "architectures": ["KimiLinearForCausalLM"]},
    **{"vocab_size": models.VOCAB, "hidden_size": _HIDDEN, "intermediate_size": 192},
    **{"num_hidden_layers": 3, "attn_res_block_size": 2, "first_k_dense_replace": 1},
    **{"max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "dtype": "bfloat16"},
    **{"hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.5},
    **{"num_attention_heads": _HEADS, "q_lora_rank": 64, "kv_lora_rank": 512, "v_head_dim": 128},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    **{"mla_use_nope": True, "mla_use_output_gate": True},
    **{"num_experts": _EXPERTS, "num_experts_per_token": _EXPERTS, "num_shared_experts": 1},
    **{"routed_expert_hidden_size": _LATENT, "moe_intermediate_size": _INNER},
    "latent_moe_use_norm": True,
    "linear_attn_config": {
        **{"kda_layers": [1, 2], "full_attn_layers": [3], "num_heads": _HEADS, "head_dim": 128},
        **{"short_conv_kernel_size": 4, "gate_lower_bound": -5.0, "use_full_rank_gate": True},
    },
}
_DELTA = {f"{part}_proj": (_WIDE, _HIDDEN) for part in "qkvg"}
_DELTA |= {f"{part}_conv1d": (_WIDE, 1, 4) for part in "qkv"}
_DELTA |= {"f_a_proj": (128, _HIDDEN), "f_b_proj": (_WIDE, 128), "b_proj": (_HEADS, _HIDDEN)}
_DELTA |= {"o_norm": (128,), "o_proj": (_HIDDEN, _WIDE)}
_FULL = {"q_a_proj": (64, _HIDDEN), "q_a_layernorm": (64,), "q_b_proj": (_HEADS * 192, 64)}
_FULL |= {"kv_a_proj_with_mqa": (576, _HIDDEN), "kv_a_layernorm": (512,)}
_FULL |= {"kv_b_proj": (2 * _WIDE, 512), "g_proj": (_WIDE, _HIDDEN), "o_proj": (_HIDDEN, _WIDE)}


def _under(parent, shapes):
    return {f"{parent}.{name}": shape for name, shape in shapes.items()}


def _mlp(outer, inner, names=("gate_proj", "up_proj", "down_proj")):
    return dict(zip(names, [(inner, outer), (inner, outer), (outer, inner)], strict=True))


def _mixture(name):
    return {f"{name}_res_norm": (_HIDDEN,), f"{name}_res_proj": (1, _HIDDEN)}


def _layer(index):
    shapes = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (_HIDDEN,))
    shapes |= _mixture("self_attention") | _mixture("mlp")
    shapes |= _under("self_attn", _DELTA if index < 2 else _FULL)
    if index == 0:
        return shapes | _under("mlp", _mlp(_HIDDEN, 192))
    moe = {"gate": (_EXPERTS, _HIDDEN), "routed_expert_norm": (_LATENT,)}
    moe |= {
        "routed_expert_down_proj": (_LATENT, _HIDDEN),
        "routed_expert_up_proj": (_HIDDEN, _LATENT),
    }
    moe |= _under("shared_experts", _mlp(_HIDDEN, _INNER))
    for expert in range(_EXPERTS):
        moe |= _under(f"experts.{expert}", _mlp(_LATENT, _INNER, ("w1", "w3", "w2")))
    return shapes | _under("block_sparse_moe", moe)


def _random(shape):
    if len(shape) == 1:
        return 1 + 0.1 * torch.randn(shape)
    return torch.randn(shape) * shape[-1] ** -0.5 * 2 ** (torch.rand(()) - 0.5)


def save_dense(folder):
    torch.manual_seed(0)
    shapes = {"embed_tokens": (models.VOCAB, _HIDDEN), "norm": (_HIDDEN,)} | _mixture("output_attn")
    for index in range(3):
        shapes |= _under(f"layers.{index}", _layer(index))
    shapes = _under("model", shapes) | {"lm_head": (models.VOCAB, _HIDDEN)}
    tensors = {f"{name}.weight": _random(shape).bfloat16() for name, shape in shapes.items()}
    for index in (0, 1):
        gates = {"A_log": torch.rand(_HEADS) - 0.5, "dt_bias": torch.randn(_WIDE) - 3}
        tensors |= _under(f"model.layers.{index}.self_attn", gates)
        routing = f"model.layers.{index + 1}.block_sparse_moe.gate.e_score_correction_bias"
        tensors[routing] = torch.rand(_EXPERTS)
    folder.mkdir(exist_ok=True)
    save_file(_under("language_model", tensors), folder / "model.safetensors")
    tower = {"vt_num_hidden_layers": 1, "vt_hidden_size": 64, "vt_intermediate_size": 64}
    config = {"model_type": "kimi_k3", "architectures": ["KimiK3ForConditionalGeneration"]}
    config |= {"text_config": TEXT, "vision_config": tower, "media_placeholder_token_id": 5}
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "patch_size": 14}
    pixels |= {"merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": pixels}))
    tiny_tokenizer().save_pretrained(folder)


def save(folder):
    """As published, `ignore` leaves out the router and the latent projections, which are dense."""
    save_dense(dense := folder.with_name(f"{folder.name}-dense"))
    float_layouts.save(dense, folder, "ct-mxfp4", r".*\.experts\.\d+\.")
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    declared["config_groups"]["group_0"]["input_activations"] = None
    ignored = (
        "self_attn",
        "shared_experts",
        r"mlp\.(gate|up|down)_proj",
        "lm_head",
        "vision_tower",
    )
    declared["ignore"] = [f"re:.*{name}.*" for name in ignored]
    text = TEXT | {"quantization_config": declared}
    models.edit_config(folder, quantization_config=None, text_config=text)


MODEL = Flagship(
    "Kimi-K3",
    "MXFP4 experts, in compressed-tensors",
    save,
    oracle=KimiK3,
    options={"language_model_only": True, "dtype": "bfloat16"} | _SHORT,
    not_run="Images, MTP and Transformers, which has no K3: the oracle is the tests' own",
)
