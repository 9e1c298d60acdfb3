"""DeepSeek-V4: block FP8 with MXFP4 experts, each with exponents in a tensor called `scale`.

The vendor's kernels fix the widths of the model, of a head and of the indexer, and its 512 choices.
"""

import functools
import json
import re
import shutil

import torch
import transformers

from tests.families.published import Flagship
from tests.support import float_layouts, layouts, models, newest

FP8 = re.compile(
    r"\.(attn\.(wq_[ab]|wkv|wo_[ab]|indexer\.wq_b)|shared_experts\.w\d|([eh]|main)_proj)\.weight"
)
FLOAT32 = re.compile(r"hc_|attn_sink|\.ape|gate\.bias")
CONFIG = {
    **{"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"},
    **{"vocab_size": models.VOCAB, "hidden_size": 1024, "torch_dtype": "bfloat16"},
    **{"num_hidden_layers": 3, "compress_ratios": [0, 128, 4, 0], "sliding_window": 128},
    **{"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64},
    **{"q_lora_rank": 128, "o_groups": 2, "o_lora_rank": 128},
    **{"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "num_hash_layers": 2},
    **{"moe_intermediate_size": 256, "n_shared_experts": 1, "swiglu_limit": 1.5},
    **{"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True},
    **{"routed_scaling_factor": 1.5, "hidden_act": "silu", "rms_norm_eps": 1e-6},
    **{"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "num_nextn_predict_layers": 1},
    **{"rope_theta": 10000, "compress_rope_theta": 160000, "max_position_embeddings": 2**20},
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 2**16}
    | {"beta_fast": 32, "beta_slow": 1},
}
# In the engine's own process, a worker of vllm-ascend 0.30 is left with the wrong block size.
_APART = {} if newest.IS_HERE else {"distributed_executor_backend": "mp"}


def build(config):
    """A bias that decides the routing keeps rounding from flipping it."""
    model = transformers.DeepseekV4ForCausalLM(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, :2])
        elif name.endswith("e_score_correction_bias"):
            tensor.copy_(torch.tensor([0, 9, 9, 0]))
        elif name.endswith(("base", "scale", "sinks")):
            tensor.normal_(std=0.5)
    return model


def save(folder, drafter=None):
    twin, stored = layouts.decoded(folder), {}
    models.save(build, transformers.DeepseekV4Config(**json.loads(json.dumps(CONFIG))), twin)
    (twin / "config.json").write_text(json.dumps(CONFIG))

    def quantize(tensors):
        for name in [*tensors]:
            tensors[_as_published(name)] = tensors.pop(name)
        tensors |= (drafter or _drafter)(tensors)
        for name, tensor in tensors.items():
            if ".experts." in name:
                found, tensors[name] = float_layouts._ct_mxfp4(tensor.float(), None)
                codes, exponents = found["weight_packed"].view(torch.int8), found["weight_scale"]
            elif FP8.search(name):
                codes, exponents, tensors[name] = _in_blocks(tensor.float(), 128)
            else:
                tensors[name] = tensor.float() if FLOAT32.search(name) else tensor
                continue
            scale = name.removesuffix("weight") + "scale"
            stored.update({name: codes, scale: exponents.view(torch.float8_e8m0fnu)})

    models.edit_tensors(twin, quantize)
    models.edit_tensors(shutil.copytree(twin, folder), lambda tensors: tensors.update(stored))
    if not drafter:
        models.edit_tensors(twin, _repeat_tables)
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    declared |= {"scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    models.edit_config(folder, quantization_config=declared, expert_dtype="fp4")


def _repeat_tables(tensors):
    """Without its FP8 method, vllm-ascend's drafter looks for them under these names."""
    tensors["mtp.0.emb.tok_emb.weight"] = tensors["embed.weight"].clone()
    tensors["mtp.0.head.weight"] = tensors["head.weight"].clone()


def _as_published(name):
    """Transformers saves these few under names of its own."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    return name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")


def _drafter(tensors):
    """Transformers has no MTP block. It attends as the first layer, and routes as the last."""
    own = {
        "e_proj.weight": torch.randn(1024, 1024) / 32,
        "h_proj.weight": torch.randn(1024, 1024) / 32,
    }
    own |= dict.fromkeys(("enorm.weight", "hnorm.weight", "norm.weight"), tensors["norm.weight"])
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"layers\.(?:0\.(attn\..*)|2\.(?!attn\.)(.*))|(hc_head.*)", name):
            own[match[match.lastindex]] = tensor
    return {f"mtp.0.{name}": tensor.clone() for name, tensor in own.items()}


def _in_blocks(matrix, size):
    """Each block gets a magnitude of its own, so that a misplaced scale shows."""
    blocks = matrix.view(-1, size, matrix.shape[1] // size, size)
    blocks = blocks * 2 ** torch.randint(-1, 2, (len(blocks), 1, blocks.shape[2], 1)).float()
    exponents = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil()
    codes = (blocks / exponents.exp2()).to(torch.float8_e4m3fn)
    values = (codes.float() * exponents.exp2()).view_as(matrix)
    return codes.view_as(matrix), (exponents[:, 0, :, 0] + 127).byte(), values


MODEL = Flagship(
    "DeepSeek-V4",
    "Block FP8, with MXFP4 experts",
    functools.partial(newest.call, save),
    newest.transformers_model,
    options={"dtype": "bfloat16", "skip_tokenizer_init": True} | _APART,
    releases=("0.30", "0.35"),
    not_run="V4.1",
    in_ci=("A3",),
)
