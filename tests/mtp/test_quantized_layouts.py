"""Both models with int4 or int8 routed experts, and a drafter that is quantized too."""

import shutil

import pytest

from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.quantizer.families import decoded
from tests.support import layouts, models
from tests.support.layouts import Spec
from vllm_ext_ascend.quantizer.convert import quantize

SHORT = checks.PROMPTS[3:5]
ATTENTIVE = {"layer_types": ["full_attention"] * 2}  # The gated delta net would need BF16.


def generate_and_list_tensors(llm):
    return checks.generate(llm, SHORT), llm.collective_rpc(checks.drafter_tensors)[0]


@pytest.mark.parametrize(
    ("name", "method", "spec"),
    [
        ("qwen3_next", "gptq", Spec()),
        ("qwen3_next", "compressed-tensors", Spec(bits=8, symmetric=False)),
        ("longcat", "awq", Spec(symmetric=False)),
    ],
    ids=str,
)
def test_text_and_drafts(checkpoint, tmp_path, name, method, spec):
    dense = checkpoint(name, **ATTENTIVE if name == "qwen3_next" else {})
    folder = layouts.save(dense, tmp_path / "model", method, spec)
    outcome, tensors = checks.run(
        generate_and_list_tensors, folder, drafts=2, quantization="ext_ascend", dtype="float32"
    )
    reference = Reference(layouts.decoded(folder))
    checks.assert_right_text(outcome, reference, SHORT)
    checks.assert_right_draft(outcome.draft, reference)
    mlp = "experts" if name == "qwen3_next" else "mlp"
    assert any(mlp in key and "int8" in dtype for key, (dtype, _) in tensors.items())


def test_w4a8_keeps_its_drafter(checkpoint, tmp_path):
    dense = checkpoint("qwen3_next", **ATTENTIVE)
    quantize(str(dense), folder := tmp_path / "model", scheme="w4a8")
    twin = shutil.copytree(dense, tmp_path / "twin")
    models.edit_tensors(twin, lambda tensors: tensors.update(decoded(folder)))
    exact = {"EXT_ASCEND_SKIP_KERNELS": "cpu,cpu by rows"}  # With VNNI those round their inputs.
    outcome, tensors = checks.run(
        generate_and_list_tensors, folder, drafts=2, dtype="float32", env=exact
    )
    checks.assert_right_draft(outcome.draft, Reference(twin))
    assert any("experts" in key and "uint8" in dtype for key, (dtype, _) in tensors.items())
