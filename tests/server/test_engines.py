"""`Decider`, and decisions beside other requests, on the CPU's engine and on vllm-ascend's."""

import pytest
import torch
from pytest import approx

from tests.server.expected import CLASSES, by_fitted_head, by_text, label_logits, save_fitted_head
from tests.support import oracle
from tests.support.engine import engines, run_engine

ENGINES = engines("cpu", "A2", "cuda", "npu")
OPTIONS = ["a", "red", "red wine"]
# With the second state, a cache block of 128 ends within an option.
STATES = ["short", "s" * 93]
SERVING = {"logprobs_mode": "raw_logprobs", "enable_prefix_caching": True, "max_model_len": 256}


def tolerance(on):
    return 1e-4 if on == "cpu" else 0.01


def choose(llm, states, options, **settings):
    from vllm_ext_ascend import Decider

    questions = {"q": {"type": "choice", "criteria": dict.fromkeys(options)}}
    answers = Decider(llm).decide(states, questions, **settings)
    return [list(answer["q"]["probabilities"].values()) for answer in answers]


def choose_every_way(llm):
    by_labels = choose(llm, ["S"], ["x", "y"], method="labels")
    return choose(llm, STATES, OPTIONS) + choose(llm, STATES, OPTIONS), by_labels


@pytest.mark.parametrize("on", ENGINES)
def test_text_and_labels(tiny, on):
    folder = tiny("llama")
    texts, (labels,) = run_engine(choose_every_way, folder, on=on, **SERVING)
    assert texts == [approx(by_text(folder, s, "", OPTIONS), abs=tolerance(on)) for s in STATES * 2]
    first, second = label_logits(folder, "S", ["x", "y"], ["y", "x"])
    assert labels == approx(((first + second.flip(0)) / 2).softmax(0).tolist(), abs=tolerance(on))


def choose_classes(llm):
    return [choose(llm, ["S"], options)[0] for options in (CLASSES, CLASSES[:3])]


@pytest.mark.parametrize(
    ("name", "on"),
    # Phi's head has a bias and Gemma's a soft cap, and neither applies.
    [("phi", "cpu"), ("gemma2", "cpu"), ("untied_llama", "A2"), ("llama", "310P")]
    + [pytest.param("llama", on, marks=getattr(pytest.mark, on)) for on in ("cuda", "npu")],
)
def test_fitted_head(tiny, tmp_path, name, on):
    options = {"hf_overrides": save_fitted_head(tmp_path / "head"), "max_logprobs": 20}
    found = run_engine(choose_classes, tiny(name), on=on, **options)
    expected = [by_fitted_head(tiny(name), "S", names) for names in (CLASSES, CLASSES[:3])]
    assert found == [approx(each, abs=tolerance(on)) for each in expected]


def refusals(llm):
    from vllm_ext_ascend import Decider
    from vllm_ext_ascend.errors import InputError

    def refusal(states, kind="noul", **settings):
        with pytest.raises(InputError) as error:
            Decider(llm).decide(states, {"q": {"type": kind}}, **settings)
        return str(error.value)

    return [
        refusal("one state"),
        refusal(["a", None]),
        refusal(["a", "b" * 200]),
        refusal(["a"], "choice"),
        refusal(["a"], method="text"),
    ]


def test_bad_input(tiny):
    starts = ["states must be a list", "states[1]: give a string", "states[1]: the prompt has"]
    starts += ["questions['q']", "states[0]: the method text cannot work: --logprobs-mode"]
    for found, start in zip(run_engine(refusals, tiny("llama")), starts, strict=True):
        assert found.startswith(start)


PROMPT, NAMED = [20, 21, 22, 20, 21, 22, 20], (9, 200, 31)


def talk_beside_decisions(llm):
    """Step the engine by hand, so that a decision joins every batch of the neighbours."""
    from vllm import SamplingParams

    from vllm_ext_ascend.decisions.reads import Read

    # Held to the prompt's tokens, a neighbour always has an n-gram to draft from.
    talk = {"temperature": 0, "max_tokens": 8, "allowed_token_ids": PROMPT[:3]}
    neighbours = {"plain": {}, "top": {"logprobs": 2}, "named": {"logprob_token_ids": [7, 8]}}
    engine, read, done = llm.llm_engine, Read((5, 6), (), NAMED), {}
    for names in (["plain"], list(neighbours)):
        for name in names:
            done.pop(name, None)
            engine.add_request(
                name, {"prompt_token_ids": PROMPT}, SamplingParams(**talk | neighbours[name])
            )
        while engine.has_unfinished_requests():
            done |= {output.request_id: output for output in engine.step() if output.finished}
            if not done.keys() >= set(names):
                step = f"decision {names} {engine.get_num_unfinished_requests()} {len(done)}"
                engine.add_request(step, {"prompt_token_ids": read.token_ids}, read.params())
    talks = {name: done.pop(name).outputs[0] for name in neighbours}
    drafts = sum(m.value for m in llm.get_metrics() if m.name == "vllm:spec_decode_num_drafts")
    return talks, [read.reading(output).following for output in done.values()], drafts


@pytest.mark.parametrize(("on", "drafting"), [("cpu", False), ("cpu", True), ("A2", True)], ids=str)
def test_neighbours_and_decisions_leave_each_other_alone(tiny, on, drafting):
    folder, options = tiny("llama"), SERVING | {"disable_log_stats": False}
    if drafting:
        lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 2, **lookup}
    talks, decisions, drafts = run_engine(talk_beside_decisions, folder, on=on, **options)
    assert bool(drafts) == drafting
    near = 10 * tolerance(on)
    (expected,) = oracle.next_logits(folder, [[5, 6]]).log_softmax(1)
    assert len(decisions) >= 4
    for decision in decisions:
        assert decision == approx({token: expected[token].item() for token in NAMED}, abs=near)
    reply = list(talks["plain"].token_ids)
    steps = oracle.next_logits(folder, [PROMPT + reply[:n] for n in range(8)]).log_softmax(1)
    assert reply == (steps[:, 20:23].argmax(1) + 20).tolist()
    for name, ids in (("top", steps.topk(2).indices), ("named", torch.tensor([[7, 8]] * 8))):
        assert list(talks[name].token_ids) == reply
        for found, step, row, token in zip(talks[name].logprobs, steps, ids, reply, strict=True):
            wanted = {t: step[t].item() for t in (token, *row.tolist())}
            assert {t: entry.logprob for t, entry in found.items()} == approx(wanted, abs=near)
