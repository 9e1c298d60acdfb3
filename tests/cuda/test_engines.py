"""Whole engines, compiled and with CUDA graphs, against Transformers on the decoded weights."""

import json
import re

import pytest
import requests
import torch
import transformers
from pytest import approx

from tests.layers.test_experts import CASES
from tests.layers.test_floats import EXACT, ROUNDED
from tests.layers.test_int8_setting import INT8
from tests.layers.test_layouts import assert_serves
from tests.server.expected import CLASSES, by_fitted_head, by_text, save_fitted_head, tokens
from tests.support import float_layouts, layouts, models, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import run_engine
from tests.support.server import forked_server
from vllm_ext_ascend.quantizer.convert import quantize

pytestmark = pytest.mark.cuda


def assert_on_fast_kernels(log):
    assert "Layer " in log
    assert "failed its check" not in log
    assert "portable" not in log


@pytest.mark.parametrize("kind", ["fp8-block", "ct-nvfp4"])
def test_floating_point_weights_stay_exact(tiny, tmp_path, capsys, kind):
    folder = float_layouts.save(tiny("llama"), tmp_path / "model", kind, block=(64, 64))
    assert_serves(folder, "cuda", EXACT, graphs=True)
    assert_on_fast_kernels(capsys.readouterr().out)


@pytest.mark.parametrize("kind", ["fp8-block", "ct-mxfp4"])
def test_floating_point_weights_and_experts_as_int8(tiny, tmp_path, capsys, kind):
    folder = float_layouts.save(tiny("deepseek_v3"), tmp_path / "model", kind, block=(64, 64))
    assert_serves(folder, "cuda", ROUNDED, graphs=True, **INT8)
    assert_on_fast_kernels(log := capsys.readouterr().out)
    assert re.search(r"experts: FP.* rounded to int8 .* rotated .* vLLM's Humming kernel", log)


@pytest.mark.parametrize("case", ["gptq-int8", "w8a16"])
def test_integer_experts(tiny, tmp_path, capsys, case):
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", *CASES[case])
    assert_serves(folder, "cuda", 0.08 if case == "gptq-int8" else EXACT, graphs=True)
    assert_on_fast_kernels(capsys.readouterr().out)


@pytest.mark.parametrize(("scheme", "most"), [("fp8_int4", 0.51), (None, 0.51), ("w4a8", 0.26)])
def test_layers_of_real_widths_stay_compressed(tmp_path, capsys, scheme, most):
    """Some layers here have blocks of 1,024, which are wider than Humming's."""
    from tests.quantizer import families

    sizes = {"hidden_size": 4096, "intermediate_size": 6144, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    config = transformers.LlamaConfig(**models.SMALL | sizes | heads)
    models.save(transformers.LlamaForCausalLM, config, dense := tmp_path / "dense")
    if scheme:
        quantize(str(dense), folder := tmp_path / scheme, scheme=scheme)
    folder, options = (folder, {}) if scheme else (dense, INT8)
    decoded = run_engine(decode, folder, on="cuda", graphs=scheme is None, **options)
    if scheme == "w4a8":
        models.edit_tensors(dense, lambda tensors: tensors.update(families.decoded(folder)))
    reference = oracle.transformers_model(folder if scheme == "fp8_int4" else dense)
    assert_decodes_like(decoded, reference, EXACT if scheme == "fp8_int4" else ROUNDED)
    assert_on_fast_kernels(log := capsys.readouterr().out)
    shares = re.findall(r"_proj: .* kernel, (\S+) of its dense bytes", log)
    assert len(shares) >= 4
    assert max(map(float, shares)) <= most


@torch.no_grad()
def test_a_server_chats_and_decides(tiny, tmp_path):
    folder, head = tiny("llama", quantized=True), tmp_path / "head"
    save_fitted_head(head)
    overrides = json.dumps({"ext_ascend": {"heads": {"many": str(head)}}})
    options = "--hf-overrides", overrides, "--kv-cache-memory-bytes", 2**27
    with forked_server(folder, tmp_path / "log", *options, on="cuda", graphs=True) as url:

        def post(route, **body):
            reply = requests.post(url + route, json=body, timeout=120)
            assert reply.ok, reply.text
            return reply.json()

        prompt = tokens("Hello")
        asked = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
        written = post("/v1/completions", **asked)["choices"][0]["token_ids"]
        questions = {
            name: {"type": "choice", "criteria": dict.fromkeys(names)}
            for name, names in (("many", CLASSES), ("other", ["red", "blue"]))
        }
        answers = post("/v1/systemone", state="ab y", questions=questions)["answers"]
    logits = oracle.next_logits(folder, [prompt + written[:n] for n in range(4)])
    assert logits[range(4), written].tolist() == approx(logits.amax(1).tolist(), abs=0.02)
    expected = by_fitted_head(folder, "ab y", CLASSES), by_text(folder, "ab y", "", ["red", "blue"])
    found = [list(answer["probabilities"].values()) for answer in answers.values()]
    assert found == [approx(each, abs=0.01) for each in expected]
