"""MiniMax-M3: MXFP8, with an indexer's two projections fused into `qkv_proj`."""

import json

import torch
import transformers

from tests.families.published import Flagship
from tests.support import float_layouts, models, near_ties, oracle
from tests.support.engine import PROMPTS

QUANTIZED = r"language_model\.model\.layers\..*(_proj|\.w[123])$"
_TEXT = models.SMALL | {
    "head_dim": 128,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
    "num_local_experts": 4,
    **dict.fromkeys(("intermediate_size", "shared_intermediate_size"), 256),
    **{"dense_intermediate_size": 384, "swiglu_limit": 1.5},  # A limit that is often reached.
    "index_topk_blocks": 8,
    "layer_types": ["full_attention", "minimax_m3_sparse"],
    "mlp_layer_types": ["dense", "sparse"],
}
# The published config has these in place of Transformers' lists.
_AS_PUBLISHED = {
    **{"hidden_act": "swigluoai", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
    **{"n_shared_experts": 1, "scoring_func": "sigmoid", "use_routing_bias": True},
    "moe_layer_freq": [0, 1],
}
_SPARSE = {
    **{"use_sparse_attention": True, "sparse_score_type": "max"},
    **{"sparse_index_dim": 128, "sparse_block_size": 128},
    **{"sparse_topk_blocks": 8, "sparse_init_block": 0, "sparse_local_block": 1},
    **{"sparse_attention_freq": [0, 1], "sparse_disable_index_value": [0, 1]},
}
_VISION = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
# The indexer keeps eight blocks of ten. It drops the two that repeat one token, as they have no
# high score among their keys, and attention to those would move the answer far.
_LONG = [40 if n // 128 in (1, 6) else 7 + n * n % 283 for n in range(9 * 128 + 20)]


def save(folder, quantized=QUANTIZED, kv_heads=2):
    config = transformers.MiniMaxM3VLConfig(
        text_config=_TEXT | {"num_key_value_heads": kv_heads, "index_n_heads": kv_heads},
        vision_config=_VISION | {"num_attention_heads": 2},
        **{"image_token_index": 5, "video_token_index": 6, "projector_hidden_size": 64},
    )
    dense = folder.with_name(f"{folder.name}-dense")
    models.save(transformers.MiniMaxM3SparseForConditionalGeneration, config, dense)
    models.edit_tensors(dense, _strengthen)
    float_layouts.save(dense, folder, "mxfp8", quantized)
    saved = json.loads((folder / "config.json").read_text())
    text = saved["text_config"].items()
    text = {k: v for k, v in text if not k.startswith(("index_", "layer_", "mlp_", "model_type"))}
    text["sparse_attention_config"] = _SPARSE | {"sparse_num_index_heads": kv_heads}
    compression = {"spatial_merge_size": 2, "temporal_patch_size": 2}
    models.edit_config(
        folder,
        text_config=text | _AS_PUBLISHED,
        vision_config=saved["vision_config"] | {"img_token_compression_config": compression},
    )
    return folder


def _strengthen(tensors):
    for name, tensor in tensors.items():
        if name.endswith("e_score_correction_bias"):
            tensor.copy_(torch.randperm(len(tensor)))
        elif name.endswith("embed_tokens.weight"):
            tensor *= 16
        elif name.endswith("layers.1.self_attn.o_proj.weight"):
            tensor *= 4


def reference(twin):
    model = oracle.transformers_model(twin)
    return near_ties.either_way(model, model.model.language_model.layers[1].self_attn.indexer)


MODEL = Flagship(
    "MiniMax-M3",
    "MXFP8",
    save,
    reference,
    {"language_model_only": True, "dtype": "bfloat16", "max_model_len": 1280}
    | {"max_num_batched_tokens": 1024, "max_num_seqs": 2, "block_size": 128},
    releases=("0.30", "0.35"),
    unloaded=r"vision|projector|patch_merge",
    not_run="Images",
    prompts=(PROMPTS[1], _LONG),
    in_ci=("A2",),
)
