"""Calibration on text that the model writes."""

import json
from importlib.resources import files

import pytest
import torch
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from tests.families import catalog
from tests.quantizer.families import load
from tests.support import models, oracle
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.quantizer import calibration, own_text
from vllm_ext_ascend.quantizer.calibration import calibration_text
from vllm_ext_ascend.quantizer.recipe import Calibration
from vllm_ext_ascend.quantizer.source import Source

FEW = ("--calibration-tokens", 64)
OPENING = 32  # Tokens at a passage's start that the model may not have chosen.


def test_the_text_is_the_models_own_and_varied(dense):
    folder = dense("untied_llama")
    models.edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].mul_(4))
    windows = calibration_text(Source(str(folder)), Calibration(tokens=2048), "w4a16")
    assert [len(window) for window in windows] == [128] * 16
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = tokenizer.batch_decode(windows)
    assert sum("<|im_start|>assistant\n" in text for text in texts) == 6
    assert sum("一" <= text[0] <= "鿿" for text in texts) >= 2
    # Sampled at temperature 1, a token's surprise is on average the entropy of its prediction.
    ids = torch.tensor(
        [window for window, text in zip(windows, texts, strict=True) if "<|" not in text]
    )
    (newline,) = tokenizer.encode("\n", add_special_tokens=False)
    chosen = (ids.unfold(1, OPENING + 1, 1) != newline).all(-1)  # A passage follows a blank line.
    assert chosen.sum() > 200
    predicted = load(folder)(ids).logits[:, OPENING - 1 : -1, : len(tokenizer)][chosen]
    predicted = predicted.log_softmax(-1)
    surprise = -predicted.gather(1, ids[:, OPENING:][chosen][:, None]).mean()
    entropy, at_random = -(predicted.exp() * predicted).sum(-1).mean(), -predicted.mean()
    assert abs(surprise - entropy) < 0.1 * (at_random - entropy)


def test_nemotron_h_writes_its_own_text(cli, tmp_path, out):
    catalog.save("nemotron_h", tmp_path / "dense")
    report = cli("quantize", tmp_path / "dense", "--scheme", "w4a16", "-o", out, *FEW)
    assert "64 tokens of its own text (GPTQ)" in report


def test_a_folder_with_only_mistrals_tokenizer_is_calibrated(tmp_path, monkeypatch):
    config = transformers.MistralConfig(**models.SMALL | {"vocab_size": 400})
    models.save(transformers.MistralForCausalLM, config, tmp_path)
    for path in (*tmp_path.glob("tokenizer*"), *tmp_path.glob("*.jinja")):
        path.unlink()
    tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_text())
    tekken["vocab"] = tekken["vocab"][:300]
    tekken["config"] |= {"default_vocab_size": 400, "default_num_special_tokens": 100}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (corpus := tmp_path / "corpus.txt").write_text(text := "the thing in [INST] 中国\n")
    monkeypatch.setattr(calibration, "checkpoint_marks", lambda *_: None)  # It starts vLLM.
    source = Source(str(tmp_path))
    (window,) = calibration_text(source, Calibration(Corpus([corpus])), "w4a16")
    assert window == Tekkenizer.from_file(tmp_path / "tekken.json").encode(text, True, False)
    assert calibration_text(source, Calibration(tokens=16), "w4a16")[0][0] == window[0]


def test_it_is_the_default_and_is_seeded(cli, dense, out):
    source, again, plain = dense("llama"), out.with_name("again"), out.with_name("plain")
    options = ["quantize", source, "--scheme", "w4a16"]
    assert "64 tokens of its own text (GPTQ)" in cli(*options, "-o", out, *FEW)
    torch.rand(1)
    cli(*options, "-o", again, "--calibrate", *FEW)
    assert "Uncalibrated" in cli(*options, "-o", plain, "--no-calibrate")
    ours, repeated, uncalibrated = map(oracle.stored_tensors, (out, again, plain))
    torch.testing.assert_close(ours, repeated, rtol=0, atol=0)
    assert not all(ours[name].equal(uncalibrated[name]) for name in ours)


def test_a_model_too_large_to_write_is_refused_at_once(cli, dense, out, monkeypatch):
    source = dense("untied_llama")
    monkeypatch.setattr(own_text, "free_bytes", lambda _: 2**29)
    monkeypatch.setattr(Source, "read", None)
    error = cli("quantize", source, "-o", out, "--scheme", "w4a8", "--device", "cpu", fails=True)
    assert "needs 0.5 GiB on cpu" in error
    assert "--calibrate CORPUS" in error
    assert "--no-calibrate" in error
    assert not out.exists()


def test_with_little_memory_it_writes_in_16_bits_and_in_turns(dense, monkeypatch):
    folder = dense("untied_llama")
    stored = sum(tensor.nbytes for tensor in oracle.stored_tensors(folder).values())
    models.edit_config(folder, max_position_embeddings=8)
    monkeypatch.setattr(own_text, "free_bytes", lambda _: 2**29 + stored + 20_000)
    windows = calibration_text(Source(str(folder)), Calibration(tokens=40), "w4a16")
    assert [len(window) for window in windows] == [8] * 5


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda folder: (folder / "modules.json").write_text("[]"), "no generative decoder"),
        (lambda folder: models.edit_config(folder, architectures=["New"]), "is never run"),
    ],
)
def test_a_model_that_cannot_write(cli, dense, out, change, reason):
    change(source := dense("llama"))
    options = ["quantize", source, "-o", out]
    assert reason in cli(*options, "--calibrate", fails=True)
    assert reason in cli(*options, "--max-size", "300KB", fails=True)
    assert "Not calibrated, as the model cannot write" in cli(*options, "--scheme", "w4a16")
