"""GLM-5.3-Flash: block FP8, but for its delta attention, its indexer and `kv_b_proj`."""

import functools
import json

import torch
import transformers

from tests.families.published import Flagship
from tests.support import float_layouts, models, newest

QUANTIZED = (
    r".*layers\.(\d+\.mlp\..*_proj|[12]\.self_attn\.(q_[ab]_proj|kv_a_proj_with_mqa|o_proj))$"
)
# Every token goes to every expert. The longest prompt has twice the tokens that attention may take.
TEXT = {
    **{key: models.SMALL[key] for key in ("vocab_size", "eos_token_id", "pad_token_id")},
    **{"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 1024},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2},
    "layer_types": ["linear_attention", "deepseek_sparse_attention"],
    "mlp_layer_types": ["dense", "sparse"],
    **{"q_lora_rank": 128, "qk_nope_head_dim": 64, "v_head_dim": 128, "mla_use_nope": True},
    **{"index_n_heads": 4, "index_topk": 32, "index_kpool": 4, "mhc": True},
    "linear_attn_config": {"num_heads": 2, "head_dim": 128, "gate_lower_bound": -5.0},
    **{"n_routed_experts": 16, "num_experts_per_tok": 16, "moe_intermediate_size": 256},
    **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "swiglu_limit": 1.5},
    "num_nextn_predict_layers": 1,
}
VISION = {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 256}
VISION |= {"intermediate_size": 64, "projection_intermediate_size": 64}


def build(config):
    """Transformers starts these at values with which the streams and the decay would not count."""
    model = transformers.Glm5NextForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        if name.endswith(("_hc.base", "_hc.scale", "dt_bias", "conv1d.weight")):
            torch.nn.init.normal_(parameter, -2.0 * name.endswith("dt_bias"), 0.5)
    return model


def _add_drafter(tensors):
    """Transformers has no MTP block. It is one more layer, with a single residual stream."""
    last, norm = "model.language_model.layers.1.", tensors["model.language_model.norm.weight"]
    own = {name.removeprefix(last): tensor for name, tensor in tensors.items() if last in name}
    own |= dict.fromkeys(("enorm.weight", "hnorm.weight", "shared_head.norm.weight"), norm)
    own["eh_proj.weight"] = torch.randn(256, 512).bfloat16() / 22
    for name, tensor in own.items():
        if not name.startswith("hc_"):
            tensors[f"model.language_model.layers.2.{name}"] = tensor.clone()


def save(folder, topk):
    dense = folder.with_name(f"{folder.name}-dense")
    config = transformers.Glm5NextConfig(text_config=TEXT, vision_config=VISION)
    models.save(build, config, dense)
    models.edit_tensors(dense, _add_drafter)
    # Transformers saves other names for the layers' types.
    text = json.loads((dense / "config.json").read_text())["text_config"]
    models.edit_config(dense, text_config=text | TEXT | {"index_topk": topk})
    float_layouts.save(dense, folder, pattern=QUANTIZED)


MODEL = Flagship(
    "GLM-5.3-Flash",
    "Block FP8",
    functools.partial(newest.call, save, topk=TEXT["index_topk"] if newest.IS_HERE else 512),
    newest.transformers_model,
    releases=("0.30", "0.35"),
    options={"language_model_only": True, "max_model_len": 512},
    unloaded=r"visual|layers\.2\.",
    not_run="Images" if newest.IS_HERE else "Images. A context beyond `index_topk` is refused",
    in_ci=("A2",),
)
