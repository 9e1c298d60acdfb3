"""Fitted heads beside an MTP drafter, which shares the output layer that they sit beside."""

import pytest
import torch
from pytest import approx
from safetensors.torch import save_file

from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support.engine import engine_marks, run_engine
from tests.support.heads import fitted_head

STEPS = 12
TALKS = [checks.PROMPTS[i] for i in (1, 2, 3)]
ASKED = checks.PROMPTS[3][::-1]


def talk_while_asking(llm):
    """Step the engine by hand, so that a question for the head joins every batch of the talks."""
    from vllm import SamplingParams

    from vllm_ext_ascend.decisions.engine_requests import EngineRequest

    three = fitted_head(llm, "three")
    engine, done = llm.llm_engine, {}
    talk = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, detokenize=False)
    prompts = [{"prompt_token_ids": prompt} for prompt in TALKS]
    read, names = EngineRequest(tuple(ASKED), (), (0, 1, 2), head=three.key), ["a", "b", "c"]
    for name, prompt in zip(names, prompts, strict=True):
        engine.add_request(name, prompt, talk)
    step = 0
    while engine.has_unfinished_requests():
        done |= {output.request_id: output for output in engine.step() if output.finished}
        if not done.keys() >= set(names):
            engine.add_request(str(step := step + 1), {"prompt_token_ids": ASKED}, read.params())
    talks = [list(done.pop(name).outputs[0].token_ids) for name in names]
    scores = [[*read.logprobs(output).following.values()] for output in done.values()]
    return talks, scores, checks.acceptance(llm)


@pytest.mark.parametrize(
    ("name", "on"),
    [
        pytest.param(name, on, marks=engine_marks(on))
        for name in ("qwen3_next", "longcat")
        for on in ("cpu", "A2", "cuda", "npu")
    ]
    + [("qwen3_next", "310P")],
)
@torch.no_grad()
def test_heads_and_drafts_leave_each_other_alone(checkpoint, tmp_path, name, on):
    folder, head = checkpoint(name), tmp_path / "head"
    reference = Reference(folder)
    width, vocab = reference.config["hidden_size"], reference.config["vocab_size"]
    weight = torch.randn(3, width, generator=torch.Generator().manual_seed(0)) / 8
    rows = {"weight": weight, "bias": torch.tensor([0.5, 0, -0.5]), "token_ids": torch.arange(3)}
    about = {"format_version": "2", "classes": '["x", "y", "z"]', "prompt": "{text}"}
    save_file(rows, head, about | {"vocab_size": str(vocab)})
    options = {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
        "hf_overrides": {"ext_ascend": {"heads": {"three": str(head)}}},
        "logprobs_mode": "raw_logprobs",
        "max_model_len": checks.LIMIT,
        "disable_log_stats": False,
    } | ({"dtype": checks.DTYPES[name]} if on == "cpu" else {})
    talks, scores, acceptance = run_engine(talk_while_asking, folder, on=on, **options)
    near = checks.TOLERANCE["bfloat16" if on != "cpu" else checks.DTYPES[name]]
    assert 0.05 < acceptance < 0.95
    for prompt, talk in zip(TALKS, talks, strict=True):
        logits = reference.logits(prompt + talk)[len(prompt) - 1 : -1]
        assert logits[range(STEPS), talk].tolist() == approx(logits.amax(1).tolist(), abs=near)
    hidden = reference.target.model(torch.tensor([ASKED]), use_cache=False)[0][0, -1]
    expected = (weight @ hidden + rows["bias"]).log_softmax(0).tolist()
    assert len(scores) >= 3
    assert scores == [approx(expected, abs=near)] * len(scores)
