"""Experts in stacks of block FP8, against Transformers on the decoded weights."""

import shutil

import pytest
import torch
import transformers

from tests.ascend.checks import case
from tests.layers.test_floats import EXACT, ROUNDED
from tests.layers.test_int8_setting import EXPERT_RANKS
from tests.support import float_layouts, models
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import run_engine
from tests.support.tokenizer import tiny_tokenizer
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights.stacks import Stacks

BLOCK = [32, 32]
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Qwen3-VL as it is published, with each matrix transposed, and its dense twin."""
    root = tmp_path_factory.mktemp("stacks")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
    text = models.SMALL | {"rope_parameters": rope | {"mrope_interleaved": True}}
    text |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
    vision = models.VISION | {"intermediate_size": 96, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision, **models.VISION_TOKENS
    )
    config.text_config.norm_topk_prob = True  # Only vLLM reads it.
    twin, stored = root / "twin", {}
    models.save(transformers.Qwen3VLMoeForConditionalGeneration, config, twin)
    models.save_processor(twin, tiny_tokenizer())

    def round_experts(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stack = torch.randn(4, *((128, 192) if "gate_up" in name else (96, 128))) / 8
            codes, scales, values = zip(*(float_layouts.fp8(m, BLOCK) for m in stack), strict=True)
            stored.update({name: torch.stack(codes), f"{name}_scale_inv": torch.stack(scales)})
            tensors[name] = torch.stack(values).mT

    models.edit_tensors(twin, round_experts)
    folder = shutil.copytree(twin, root / "model")
    models.edit_tensors(folder, lambda tensors: tensors.update(stored))
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    models.edit_config(folder, quantization_config=declared)
    return folder, twin


@pytest.mark.parametrize(
    ("on", "options"), [case("cpu", quantization="ext_ascend"), case("A2", **EXPERT_RANKS)]
)
def test_qwen3_vl(folders, capsys, on, options):
    decoded = run_engine(decode, folders[0], on=on, language_model_only=True, **options)
    twin = transformers.Qwen3VLMoeForConditionalGeneration.from_pretrained(
        folders[1], dtype=torch.float32
    )
    assert_decodes_like(decoded, twin, EXACT if on == "cpu" else ROUNDED)
    assert "experts.w13: FP8 g32" in capsys.readouterr().out


def stacked(up, down, scales=None):
    shapes = {"gate_up_proj": up, "down_proj": down}
    headers = {f"{EXPERTS}.{leaf}": Header("F8_E4M3", shape) for leaf, shape in shapes.items()}
    return headers | (
        {f"{EXPERTS}.gate_up_proj_scale_inv": Header("F32", scales)} if scales else {}
    )


def test_stacks_that_are_not_transposed():
    stacks, stack = Stacks(stacked((2, 4, 4), (2, 4, 2))), torch.arange(32).view(2, 4, 4)
    views = dict(stacks.split(f"{EXPERTS}.gate_up_proj", stack))
    assert views[f"{EXPERTS}.1.up_proj.weight"].equal(stack[1, 2:])
    assert stacks.headers[f"{EXPERTS}.1.down_proj.weight"].shape == (4, 2)


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        (stacked((2, 6, 4), (2, 4, 2)), "do not fit"),
        (stacked((2, 4, 4), (2, 4, 2), scales=(2, 1, 1)), "no stack of whole blocks"),
    ],
)
def test_stacks_that_cannot_be_split(headers, message):
    with pytest.raises(InputError, match=message):
        Stacks(headers)
