import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn import functional

from tests.quantizer.families import decoded, load
from vllm_ext_ascend.cli import _detect, main
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.quantizer import comparison, scoring

TEXT = "The quick brown fox jumps over the lazy dog. " * 14 + "\n"


@pytest.fixture
def corpus(tmp_path):
    (path := tmp_path / "corpus.txt").write_text(TEXT)
    return path


def test_its_figures_are_those_of_transformers(cli, dense, corpus, out, capsys):
    cli("quantize", source := dense("llama"), "-o", out)
    options = ["--json", "--max-kl", "0.0001", "--prompt", "Why?", "--dtype", "float32"]
    assert main(["compare", str(source), str(out), str(corpus), *options]) == 3
    printed, errors = capsys.readouterr()
    assert "is above --max-kl 0.0001" in errors
    result = json.loads(printed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    windows = torch.tensor(tokenizer.encode(TEXT)).split(512)
    turn = [{"role": "user", "content": "Why?"}]
    prompt = tokenizer.apply_chat_template(
        turn, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    scores = []
    for side, folder, tensors in (("original", source, None), ("other", out, decoded(out))):
        model = load(folder, tensors)
        scores.append(torch.cat([model(w[None]).logits[0, :-1] for w in windows]).log_softmax(-1))
        loss = functional.nll_loss(scores[-1], torch.cat([window[1:] for window in windows]))
        assert result[side]["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-3)
        stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        assert result[side]["file_bytes"] == stored
        assert side == "other" or result[side]["bytes"] == pytest.approx(
            4 * model.num_parameters(), rel=0.01
        )
        answer = model.generate(**prompt, max_new_tokens=48)[0, prompt.input_ids.shape[1] :]
        assert result["answers"][0][side] == tokenizer.decode(answer, skip_special_tokens=True)
    kl = functional.kl_div(scores[1], scores[0], log_target=True, reduction="batchmean")
    assert result["kl"] == pytest.approx(float(kl), rel=1e-2)
    same = (scores[0].argmax(-1) == scores[1].argmax(-1)).float().mean()
    assert result["same_top1"] == pytest.approx(float(same), abs=0.005)
    assert result["positions"] == len(scores[0]) > 512


def engine_double(value):
    """Stands in for vLLM: the second model's logits all have this value."""

    def run(job):
        job.folder.mkdir()
        for number, window in enumerate(job.windows):
            logits = torch.full((len(window), 300), value if job.folder.name == "other" else 0.0)
            torch.save(logits, job.folder / f"{number}.pt")
        return [prompt[1:5] for prompt in job.prompts]

    return run


@pytest.mark.parametrize(
    "overrides",
    [["--hf-overrides", '{"rms_norm_eps": 0.01}'], ["--hf_overrides.rms_norm_eps=0.01"]],
    ids=["object", "dotted"],
)
def test_other_overrides_do_not_drop_a_setting(cli, dense, corpus, capsys, overrides):
    source, options = str(dense("llama")), ["--weights", "int8", "--json", "--prompt", "Why?"]
    words = ["compare", source, source, str(corpus), "--tokens", "100", "--dtype", "float32"]
    assert main([*words, *options, "--max-kl", "0", *overrides]) == 3
    result = json.loads(capsys.readouterr().out)
    assert 1e-6 < result["kl"] < 0.01
    assert 0.25 < result["size_ratio"] < 0.4  # The table stays in float32.


def test_vllms_refusal_is_given_with_its_cause(dense, corpus, capsys):
    source = str(dense("llama"))
    assert main(["compare", source, source, str(corpus), "--max-model-len", "9999"]) == 1
    assert "(User-specified max_model_len (9999) is greater" in capsys.readouterr().err


def test_answers_begin_after_any_thinking(cli, dense, corpus, monkeypatch):
    source, jobs = dense("llama"), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "{{ messages[0].content }} Reply: <think>"
    tokenizer.save_pretrained(source)
    monkeypatch.setattr(comparison, "_run", lambda job: jobs.append(job) or engine_double(0.0)(job))
    cli("compare", source, source, corpus, "--prompt", "Why?")
    assert tokenizer.decode(jobs[0].prompts[0]) == "Why? Reply: <think></think>\n\n"
    think, end = tokenizer.convert_tokens_to_ids(["<think>", "</think>"])

    class ThinkingDouble:
        """Stands in for an engine whose model thinks until its prompt holds a whole thought."""

        model_config = SimpleNamespace(runner_type="generate")

        def collective_rpc(self, *_, **__):
            pass

        def generate(self, prompts, *_, **__):
            replies = ([7] if end in p["prompt_token_ids"] else [think, 8] for p in prompts)
            return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids)]) for ids in replies]

    assert scoring.run(ThinkingDouble(), replace(jobs[0], prompts=[[9]], windows=[])) == [[7]]


def test_a_setting_for_both_models_is_refused(cli, dense, corpus):
    source, both = dense("llama"), ["--hf-overrides", '{"ext_ascend": {"weights": "int8"}}']
    assert "pass --weights, --activations or --cache" in cli(
        "compare", source, source, corpus, *both, fails=True
    )


def test_the_table(cli, dense, corpus, monkeypatch):
    monkeypatch.setattr(comparison, "_run", engine_double(1.0))
    source = dense("llama")
    report = cli("compare", source, source, corpus, "--max-kl", 0, "--tokens", 100)
    assert "0.0000 nats a token, over 99 tokens" in report
    assert "Perplexity  300.00 -> 300.00" in report
    assert f"> What is the capital of France?\n{'user':48} | user\n" in report


def test_each_model_gets_the_kernels_that_would_serve_it(cli, dense, corpus, out, monkeypatch):
    flags = []

    def run(job):
        flags.append(job.options[2:])
        return engine_double(1.0)(job)

    monkeypatch.setattr(comparison, "_run", run)
    monkeypatch.setattr(_detect, "this_device", lambda: Device("cpu"))
    cli("quantize", source := dense("llama"), "-o", out, "--scheme", "w8a16")
    cli("compare", source, out, corpus)
    assert flags == [[], ["--quantization", "ext_ascend"]]


def test_nan_is_above_any_limit(dense, corpus, monkeypatch, capsys):
    monkeypatch.setattr(comparison, "_run", engine_double(torch.nan))
    source = str(dense("llama"))
    assert main(["compare", source, source, str(corpus), "--max-kl", "9", "--json"]) == 3
    assert json.loads(capsys.readouterr().out)["kl"] is None


def test_bad_input_is_refused_before_an_engine_starts(cli, dense, corpus, monkeypatch):
    monkeypatch.delattr(comparison, "_run")
    source, other = dense("llama"), dense("untied_llama")
    assert "is not a file" in cli("compare", source, other, "absent.txt", fails=True)
    assert "is not a folder" in cli("compare", source, "./absent", corpus, fails=True)
    assert "routed experts" in cli("compare", source, other, corpus, "--weights=int4", fails=True)
    assert "give 0 or more" in cli("compare", source, other, corpus, "--max-kl", "nan", fails=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["extra"])
    tokenizer.save_pretrained(other)
    assert "different vocabularies" in cli("compare", source, other, corpus, fails=True)
