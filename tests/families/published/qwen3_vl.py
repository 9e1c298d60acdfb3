"""Qwen3-VL's mixture of experts: stacks of block FP8, with each matrix transposed."""

import shutil

import torch
import transformers

from tests.families.published import Flagship
from tests.support import float_layouts, layouts, models
from tests.support.tokenizer import tiny_tokenizer

BLOCK = [32, 32]


def save(folder):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
    text = models.SMALL | {"rope_parameters": rope | {"mrope_interleaved": True}}
    text |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
    vision = models.VISION | {"intermediate_size": 96, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision, **models.VISION_TOKENS
    )
    config.text_config.norm_topk_prob = True  # Only vLLM reads it.
    twin, stored = layouts.decoded(folder), {}
    models.save(transformers.Qwen3VLMoeForConditionalGeneration, config, twin)
    models.save_processor(twin, tiny_tokenizer())

    def round_experts(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stack = torch.randn(4, *((128, 192) if "gate_up" in name else (96, 128))) / 8
            codes, scales, values = zip(*(float_layouts.fp8(m, BLOCK) for m in stack), strict=True)
            stored.update({name: torch.stack(codes), f"{name}_scale_inv": torch.stack(scales)})
            tensors[name] = torch.stack(values).mT

    models.edit_tensors(twin, round_experts)
    models.edit_tensors(shutil.copytree(twin, folder), lambda tensors: tensors.update(stored))
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    models.edit_config(folder, quantization_config=declared)


MODEL = Flagship(
    "Qwen3-VL",
    "Block FP8, in stacked experts",
    save,
    options={"language_model_only": True},
    releases=("0.30", "0.35"),
    not_run="Images",
)
