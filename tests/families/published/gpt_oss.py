"""gpt-oss: stacks of MXFP4 with biases, whose gate and up rows alternate."""

import shutil

import torch
import transformers

from tests.families.published import Flagship
from tests.support import float_layouts, layouts, models

_DENSE = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def save_dense(folder):
    """Its sinks, window, biases and clamps all count. As published, 128 divides no width."""
    sizes = {"hidden_size": 192, "intermediate_size": 192, "head_dim": 64, "sliding_window": 4}
    rope = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 8.0, "truncate": False}
    rope |= {"original_max_position_embeddings": 128, "beta_fast": 32.0, "beta_slow": 1.0}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 4}
    config = transformers.GptOssConfig(**models.SMALL | sizes | experts, rope_parameters=rope)
    models.save(transformers.GptOssForCausalLM, config, folder)

    def strengthen(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("_proj_bias", "sinks")):
                tensor.normal_(std=0.5 if "down" in name else 2)
            if name.endswith("gate_up_proj_bias"):
                tensor[:, ::31] *= 8
            elif name.endswith("down_proj"):
                tensor /= 8

    models.edit_tensors(folder, strengthen)


def save(folder):
    save_dense(twin := layouts.decoded(folder))
    stored = {}

    def round_experts(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            each = [float_layouts.mxfp4(matrix.T.float()) for matrix in tensors[name]]
            codes, scales, values = map(torch.stack, zip(*each, strict=True))
            stored.update(
                {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
            )
            tensors[name] = values.mT.bfloat16()

    def publish(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            del tensors[name]
        tensors.update(stored)

    models.edit_tensors(twin, round_experts)
    models.edit_tensors(shutil.copytree(twin, folder), publish)
    declared = {"quant_method": "mxfp4", "modules_to_not_convert": _DENSE}
    models.edit_config(folder, quantization_config=declared)


MODEL = Flagship(
    "gpt-oss",
    "MXFP4, in stacked experts with biases",
    save,
    options={"dtype": "bfloat16"},
    releases=("0.30", "0.35"),
    not_run="Harmony chats",
    in_ci=("A2",),
)
