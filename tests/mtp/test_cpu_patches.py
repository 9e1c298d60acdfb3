"""The diffs of `patches/`: how they are applied, and one test that fails without each."""

import collections
import os
import re
import shutil
import subprocess
from unittest import mock

import pytest
import torch

from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support.engine import EngineError, in_process, next_logits
from vllm_ext_ascend import cli
from vllm_ext_ascend.draft.vocab import write_draft_vocab
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.hub import load_tokenizer
from vllm_ext_ascend.plugin.v0_30 import cpu_patches

pytestmark = [
    pytest.mark.v0_30,
    pytest.mark.skipif(torch.accelerator.is_available(), reason="for the CPU engine"),
]


@pytest.fixture
def stock(tmp_path):
    """The patched files of the engine, with every diff undone."""
    root = tmp_path / "engine"
    for diff in cpu_patches.DIFFS:
        for file in re.findall(r"^\+\+\+ b/(.+)", diff.read_text(), re.MULTILINE):
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(cpu_patches.engine_root() / file, root / file)
    assert cpu_patches.git_apply(root, cpu_patches.DIFFS, "--reverse") is None
    subprocess.run(["git", "init", "-q", tmp_path], check=True)  # As around a .venv.
    return root


def contents(root):
    return {path.relative_to(root): path.read_text() for path in root.rglob("*") if path.is_file()}


def test_command_patches_once_and_spares_hard_links(stock, tmp_path, monkeypatch, capsys):
    installed, before = cpu_patches.engine_root(), contents(stock)
    os.link(stock / min(before), tmp_path / "link")
    monkeypatch.setattr(cpu_patches, "engine_root", lambda: stock)
    assert cli.main(["patch-cpu"]) == 1
    assert "not a CPU build" in capsys.readouterr().err
    (stock / "vllm-0.30.0+cpu.dist-info").mkdir()
    assert cli.main(["patch-cpu"]) == cli.main(["patch-cpu"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert all(diff.stem in first for diff in cpu_patches.DIFFS)
    assert "already" in second
    assert contents(stock) == {file: (installed / file).read_text() for file in before}
    assert (tmp_path / "link").read_text() == before[min(before)]


def test_a_diff_that_does_not_fit_changes_nothing(stock):
    (stock / "vllm/v1/attention/backends/gdn_attn.py").write_text("rewritten\n")
    before = contents(stock)
    with pytest.raises(InputError, match=r"delta-net-[a-z-]+\.diff does not fit"):
        cpu_patches.apply(stock)
    assert contents(stock) == before


@pytest.mark.parametrize("diff", cpu_patches.DIFFS, ids=lambda diff: diff.stem)
def test_each_diff_explains_itself_and_has_a_test(diff):
    assert all(f"\n{word}: " in f"\n{diff.read_text()}" for word in ("Fixes", "Why", "Remove"))
    assert f"test_{diff.stem.replace('-', '_')}" in globals()


def configure_on(root, folder, options):
    from vllm.engine.arg_utils import EngineArgs

    cpu_patches.engine_root = lambda: root
    EngineArgs(str(folder), **options).create_engine_config()


def test_unpatched_engine_names_the_command(stock, checkpoint):
    mtp = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    for name, options in (("qwen3_next", mtp), ("longcat", {})):
        with pytest.raises(EngineError, match="run `vllm-ext-ascend patch-cpu`"):
            in_process(configure_on, stock, checkpoint(name), options)
    in_process(configure_on, stock, checkpoint("qwen3_next"), {})


def test_prefix_caching_on_a_hybrid_model_is_refused(checkpoint):
    with pytest.raises(EngineError, match="pass --no-enable-prefix-caching"):
        checks.run(checks.generate, checkpoint("qwen3_next"), drafts=1, enable_prefix_caching=True)


def sample_pairs(llm, prompt, count):
    from vllm import SamplingParams

    params = SamplingParams(n=count, max_tokens=2, temperature=0.3, top_k=3, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    pairs = collections.Counter(tuple(output.token_ids) for output in result.outputs)
    return pairs, checks.acceptance(llm)


@pytest.mark.parametrize("method", ["greedy", "probabilistic"])
def test_speculative_kernels(checkpoint, tmp_path, method):
    """Sampling keeps the target's distribution, even with an int4 head on half the vocabulary."""
    folder, prompt, count = checkpoint("longcat", mixing=0.02), checks.PROMPTS[1], 1000
    reference, file = Reference(folder), tmp_path / "vocab.safetensors"

    def choices(tokens):
        logits, ids = reference.logits(tokens)[-1].topk(3)
        return zip(ids.tolist(), (logits / 0.3).softmax(-1).tolist(), strict=True)

    expected = {(a, b): p * q for a, p in choices(prompt) for b, q in choices([*prompt, a])}
    kept = sorted({*range(0, 300, 2), max(expected, key=expected.get)[1]})
    write_draft_vocab(file, kept, 300, load_tokenizer(folder))
    pairs, acceptance = checks.run(
        sample_pairs,
        folder,
        prompt,
        count,
        drafts=2,
        settings={"draft_vocab": str(file), "draft_head": "int4"},
        speculative={"draft_sample_method": method},
        max_num_seqs=64,
    )
    assert 0.05 < acceptance < 0.95
    assert pairs.keys() <= expected.keys()
    chi_square = sum((pairs[pair] - count * p) ** 2 / (count * p) for pair, p in expected.items())
    assert chi_square < 26  # With 8 degrees of freedom, one honest run in 1,000 is above.


def logits_around_a_reload(llm):
    before = next_logits(llm, checks.PROMPTS[:3])
    with (
        mock.patch.object(cpu_patches, "pending", return_value=["expert-reload"]),
        pytest.raises(Exception, match=r"after a reload of routed experts; run .*patch-cpu"),
    ):
        llm.collective_rpc("reload_weights")
    llm.collective_rpc("reload_weights")
    return next_logits(llm, checks.PROMPTS[:3]), before


def test_expert_reload(checkpoint):
    torch.testing.assert_close(*checks.run(logits_around_a_reload, checkpoint("longcat")))


def decode_with_scripted_drafts(llm, prompts, right):
    """Decode again, with a double for the drafter that knows the text or is always wrong."""
    from vllm.v1.outputs import DraftTokenIds

    texts = checks.generate(llm, prompts).tokens
    scripts = {tuple(prompt): text for prompt, text in zip(prompts, texts, strict=True)}

    def script(worker):
        runner = worker.model_runner

        def drafts():
            requests = [runner.requests[name] for name in runner.input_batch.req_ids]
            rests = [
                scripts.get(tuple(r.prompt_token_ids), [])[len(r.output_token_ids) :]
                for r in requests
            ]
            tokens = [[token + (not right) for token in [*rest, 0, 0, 0][:3]] for rest in rests]
            return DraftTokenIds([request.req_id for request in requests], tokens)

        runner.take_draft_token_ids = drafts

    llm.collective_rpc(script)
    return checks.generate(llm, prompts)


def assert_scripted_text(checkpoint, lengths, right, batch=1):
    folder, prompts = checkpoint("qwen3_next"), [checks.PROMPTS[-2][:n] for n in lengths]
    outcome = checks.run(
        decode_with_scripted_drafts, folder, prompts, right, drafts=3, max_num_seqs=batch
    )
    checks.assert_right_text(outcome, Reference(folder), prompts)


def test_delta_net_short_drafts(checkpoint):
    assert_scripted_text(checkpoint, [checks.LIMIT - 4], right=False)


def test_delta_net_strided_slots(checkpoint):
    assert_scripted_text(checkpoint, [checks.LIMIT - 2], right=False)


def test_delta_net_last_step(checkpoint):
    assert_scripted_text(checkpoint, [checks.LIMIT - 6], right=True)


@pytest.mark.parametrize("batch", [1, 2], ids=["alone", "joining a batch"])
def test_delta_net_one_token_prompt(checkpoint, batch):
    assert_scripted_text(checkpoint, [30, 44, 1], right=True, batch=batch)
