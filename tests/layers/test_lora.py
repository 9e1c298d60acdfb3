"""A LoRA adapter on a quantized base, against Transformers with the adapter merged in."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.quantizer import families
from tests.support import gpu_engine, layouts, models, oracle
from tests.support.decoding import Decoded, assert_decodes_like, decode
from tests.support.engine import PROMPTS, run_engine
from tests.support.layouts import LINEARS, Spec
from vllm_ext_ascend.quantizer.convert import quantize

TARGETS = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
ADAPTED = ["self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj"]


def decode_with(llm, adapter):
    from vllm.lora.request import LoRARequest

    tuned = LoRARequest("tuned", 1, str(adapter))
    mixed = decode(llm, [PROMPTS[1]] * 2, lora_request=[tuned, None])
    untuned = Decoded(mixed.prompts[1:], mixed.tokens[1:], mixed.logprobs[1:], None)
    return decode(llm, lora_request=tuned), untuned


@pytest.mark.parametrize(
    ("on", "layout"),
    [("cpu", "fp8_int4"), ("cpu", "gptq"), ("cpu", "rotated"), ("A2", "rotated"), ("cpu", "w4a8")]
    + [pytest.param("cuda", layout, marks=pytest.mark.cuda) for layout in ("gptq", "rotated")],
)
@torch.no_grad()
def test_an_adapter_changes_quantized_layers(tiny, tmp_path, on, layout):
    options = {"enable_lora": True, "lora_target_modules": TARGETS, "dtype": "bfloat16"}
    options["graphs"] = on == "cuda" and not gpu_engine.is_double()  # A CPU's adapters cannot.
    base = reference = tiny("llama", quantized=True)
    if layout == "gptq":
        base = layouts.save(tiny("llama"), tmp_path / "base", layout, {LINEARS: Spec(group=64)})
        reference, options["quantization"] = layouts.decoded(base), "ext_ascend"
    elif layout == "rotated":  # The adapter needs its inputs unrotated.
        base = reference = tiny("llama")
        if on != "A2":  # The double lacks the operators for adapters on tables.
            del options["lora_target_modules"]
        options["hf_overrides"] = {"ext_ascend": {"weights": "int8"}}
    elif layout == "w4a8":
        quantize(str(tiny("llama")), base := tmp_path / "base", scheme=layout)
        reference = shutil.copytree(tiny("llama"), tmp_path / "twin")
        models.edit_tensors(reference, lambda tensors: tensors.update(families.decoded(base)))
    merged, tensors = oracle.transformers_model(reference), {}
    torch.manual_seed(0)
    for name in (f"model.layers.1.{leaf}" for leaf in ADAPTED):
        weight = merged.get_submodule(name).weight
        down, up = (torch.randn(shape) / 6 for shape in ((8, weight.shape[1]), (len(weight), 8)))
        tensors[f"base_model.model.{name}.lora_A.weight"] = down.bfloat16()
        tensors[f"base_model.model.{name}.lora_B.weight"] = up.bfloat16()
        weight += up.bfloat16().float() @ down.bfloat16().float()
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": [x.split(".")[1] for x in ADAPTED]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))

    decoded, untuned = run_engine(decode_with, base, tmp_path, on=on, **options)
    assert_decodes_like(decoded, merged, 0.2)
    assert_decodes_like(untuned, oracle.transformers_model(reference), 0.2)
    with pytest.raises(AssertionError):
        assert_decodes_like(decoded, oracle.transformers_model(reference), 0.6)
