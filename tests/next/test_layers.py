"""Quantized layers and compact heads."""

import pytest
import torch

from tests.next import stock
from tests.next.attention import use_plain_attention
from tests.support import oracle, qwen4exp
from tests.support.engine import PROMPTS
from tests.support.heads import DEFAULT_LABELS, assert_restricted, ids_of

LABELS = {"hf_overrides": {"ext_ascend": {"labels": True}}}
IDS = ids_of(DEFAULT_LABELS)
HIDDEN = torch.randn(2, 128, generator=torch.Generator().manual_seed(0)).bfloat16()


def forward(platform, folder, options):
    from vllm.forward_context import set_forward_context

    tokens = torch.tensor(PROMPTS[1])
    with platform.configured(folder, dtype="float16", **options) as config:
        model = platform.load_model(config)
        use_plain_attention(model)
        with torch.inference_mode(), set_forward_context(None, config, num_tokens=len(tokens)):
            return model.compute_logits(model(tokens, torch.arange(len(tokens)), None)[-1:]).float()


def test_forward_pass_with_a_compact_head(run, tiny):
    folder = tiny("llama", quantized=True)
    expected = oracle.next_logits(folder, [PROMPTS[1]])
    assert_restricted(run(forward, folder, LABELS), expected, IDS, 0.02)


@torch.inference_mode()
def read_back(model):
    """Return what each compressed layer makes of an identity matrix, or of all ids."""
    found = {}
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if type(method).__name__ == "QuantizedLinearMethod":
            matrix = method.apply(layer, torch.eye(layer.input_size, dtype=torch.bfloat16)).T
            parts = matrix.split([part.rows for part in method.parts])
            found |= {p.name: m for p, m in zip(method.parts, parts, strict=True)}
        elif type(method).__name__ == "Fp8EmbeddingMethod":
            found["embed_tokens"] = method.embedding(layer, torch.arange(layer.org_vocab_size))
    return found


def assert_all_read_back(found, folder):
    stored, decoded = oracle.stored_tensors(folder), oracle.decoded_tensors(folder)
    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith("_scale")]
    expected = {
        "embed_tokens" if "embed_tokens" in name else name: decoded[f"{name}.weight"].bfloat16()
        for name in modules
    }
    torch.testing.assert_close(found, expected, atol=0, rtol=2**-7)


def layers_and_logits(platform, folder, options):
    with platform.configured(folder, dtype="bfloat16", **options) as config:
        model = platform.load_model(config)
        return read_back(model), model.compute_logits(HIDDEN).float()


@pytest.mark.parametrize("name", ["gemma2", "qwen3_next", "qwen3_5"])
def test_layers_and_head(run, tiny, name):
    folder = tiny(name, quantized=True)
    layers, logits = run(layers_and_logits, folder, LABELS)
    assert_all_read_back(layers, folder)
    tensors = oracle.decoded_tensors(folder)
    (table,) = [tensor for key, tensor in tensors.items() if "embed_tokens" in key]
    full = HIDDEN.float() @ tensors.get("lm_head.weight", table).T
    assert_restricted(logits, 2 * torch.tanh(full / 2) if name == "gemma2" else full, IDS, 0.05)


def wemm_layers(platform, folder, options, registered=None):
    from vllm import ModelRegistry

    if registered:
        ModelRegistry.register_model("Qwen3_5ForConditionalGeneration", registered)
    options = {"runner": "pooling", "quantization": "fp8_int4", **options}
    with platform.configured(folder, dtype="bfloat16", **options) as config:
        return read_back(platform.load_model(config))


@pytest.mark.parametrize("architecture", ["Qwen3_5ForConditionalGeneration", "WeMMEmbedding"])
def test_wemm(run, published, architecture):
    options = {"hf_overrides": {"architectures": [architecture]}}
    assert_all_read_back(run(wemm_layers, published, options), published)


def test_wemm_on_the_classes_that_cuda_uses(published):
    classes = "vllm.models.qwen3_5.nvidia.model:Qwen3_5ForConditionalGeneration"
    assert_all_read_back(stock.run(wemm_layers, published, {}, classes), published)


def qwen4exp_logits(platform, folder, table):
    with platform.configured(folder, dtype="bfloat16", **LABELS) as config:
        return qwen4exp.load_head_and_score(config, table, HIDDEN)


def test_qwen4exp(run, tmp_path):
    table = qwen4exp.save_config(tmp_path)
    name, tables, logits = run(qwen4exp_logits, tmp_path, table)
    assert name == ("" if run is stock.run else "Ascend") + "Qwen4ExpForConditionalGeneration"
    assert tables == ["language_model.model.embed_tokens.weight"]
    assert_restricted(logits.float(), HIDDEN.float() @ table.float().T, IDS, 2**-7)
