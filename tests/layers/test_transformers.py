"""`fp8_int4` checkpoints in Transformers: right with the plugin imported, and refused without."""

import copy
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from tests.released import RELEASED
from tests.support import host, models, oracle
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.quantizer.convert import quantize

IDS = torch.tensor([[7, 40, 99, 250, 31, 8]])
UP = "model.layers.0.mlp.up_proj"


def load(folder, kind="AutoModelForCausalLM", **options):
    return getattr(transformers, kind).from_pretrained(folder, **{"dtype": "float32"} | options)


@torch.no_grad()
def assert_right(model, folder, atol=1e-3):
    expected = oracle.transformers_model(folder)(IDS).logits
    torch.testing.assert_close(model(IDS).logits.float(), expected, atol=atol, rtol=0)


@pytest.mark.parametrize(
    "name", ["llama", "untied_llama", "phi", "phi3", "gemma2", "deepseek_v3", "qwen3_5"]
)
def test_logits_and_saving(tiny, name, tmp_path):
    folder = tiny(name, quantized=True)
    # Transformers 5.10 ignores `dtype` for the text part of a multimodal model.
    model = load(folder, attn_implementation="eager").to(torch.float32)
    assert_right(model, folder)
    mlp = [m for n, m in model.named_modules() if ".0.mlp." in n and hasattr(m, "weight")]
    assert {module.weight.dtype for module in mlp} == {torch.uint8}
    model.tie_weights()
    copy.deepcopy(model).save_pretrained(tmp_path)
    assert_right(load(tmp_path, attn_implementation="eager"), folder)


def test_released_checkpoint_generates_and_casts():
    folder = RELEASED / "quantized"
    model = load(folder, dtype="auto")
    assert model.dtype == torch.bfloat16
    assert_right(model, folder, atol=0.1)
    assert_right(model.to(torch.float32), folder)
    expected = oracle.transformers_model(folder).generate(IDS, max_new_tokens=8)
    assert torch.equal(model.generate(IDS, max_new_tokens=8), expected)


@torch.no_grad()
def test_backbone_alone():
    expected = oracle.transformers_model(RELEASED / "quantized").model(IDS).last_hidden_state
    model = load(RELEASED / "quantized", "AutoModel")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    torch.testing.assert_close(model(IDS).last_hidden_state, expected, atol=1e-3, rtol=0)


DAMAGE = {
    f"{UP}.weight_scale is missing": lambda t: t.pop(f"{UP}.weight_scale"),
    f"{UP}.weight is missing": lambda t: [t.pop(f"{UP}.{n}") for n in ("weight", "weight_scale")],
    f"{UP}.weight_scale holds NaN": lambda t: t[f"{UP}.weight_scale"].fill_(torch.nan),
    "model.norm.weight has shape": lambda t: t.update({"model.norm.weight": torch.ones(1)}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_checkpoint(tmp_path, message):
    folder = shutil.copytree(RELEASED / "quantized", tmp_path / "model")
    models.edit_tensors(folder, DAMAGE[message])
    with pytest.raises(InputError, match=message):
        load(folder)


WITHOUT_THEN_WITH = """
import sys, pytest
from transformers import AutoModelForCausalLM as Model
for folder, message in zip(sys.argv[1:], ("mismatch", "vllm_ext_ascend")):
    with pytest.raises(Exception, match=message):
        Model.from_pretrained(folder)
sys.modules["vllm"] = None
import vllm_ext_ascend
for folder in sys.argv[1:]:
    assert Model.from_pretrained(folder).is_quantized
"""


def test_without_the_plugin_nothing_loads(tmp_path):
    folders = tmp_path / "mixed", tmp_path / "fp8"
    quantize(str(RELEASED / "dense"), folders[0])
    quantize(str(RELEASED / "dense"), folders[1], keep=["gate_proj", "up_proj"])
    assert_right(load(folders[1]), folders[1])
    env = os.environ | {"PYTHONPATH": str(host.ROOT)}  # The host's double would import the plugin.
    subprocess.run([sys.executable, "-c", WITHOUT_THEN_WITH, *folders], check=True, env=env)
