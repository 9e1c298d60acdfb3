"""Real weights: SmolLM2-360M-Instruct, quantized and served with a compact head."""

import statistics
from pathlib import Path

import pytest
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.questions import MODEL, load_questions
from tests.support import oracle
from tests.support.engine import next_logits, run_engine
from vllm_ext_ascend.quantizer.convert import quantize


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2") / "model"
    quantize(MODEL, folder)
    return folder


@pytest.fixture(scope="module")
def original():
    return Path(hf_hub_download(MODEL, "model.safetensors"))


def test_size(quantized, original):
    assert sum(f.stat().st_size for f in quantized.iterdir()) <= 0.45 * original.stat().st_size


def test_int4_error(quantized, original):
    ours, theirs = oracle.stored_tensors(quantized), oracle.stored_tensors(original.parent)
    errors = [
        float((oracle.decode(ours[name], ours[f"{name}_scale"]) - matrix).norm())
        / float(matrix.double().norm())
        for name, matrix in theirs.items()
        if "gate_proj" in name or "up_proj" in name
    ]
    assert len(errors) == 64
    assert statistics.mean(errors) <= 0.076


def test_label_probabilities(quantized):
    tokenizer = transformers.AutoTokenizer.from_pretrained(quantized)
    prompts = []
    for question in load_questions()[::30]:
        options = "".join(f"\n{a}. {b}" for a, b in zip("ABCD", question.options, strict=True))
        turn = [{"role": "user", "content": question.text + options}]
        prompts.append(tokenizer.apply_chat_template(turn, add_generation_prompt=True).input_ids)
    overrides = {"ext_ascend": {"labels": True}}
    logits = run_engine(next_logits, quantized, prompts, hf_overrides=overrides)
    labels = logits[0].isfinite()
    assert labels.sum() == 86
    expected = oracle.next_logits(quantized, prompts)[:, labels].softmax(-1)
    assert (logits[:, labels].softmax(-1) - expected).abs().max() < 0.002
