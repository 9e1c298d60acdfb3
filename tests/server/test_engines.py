"""`Decider`, and decisions beside other requests, on the CPU's engine and on vllm-ascend's."""

import pytest
import torch
from pytest import approx

from tests.server.expected import (
    CLASSES,
    by_fitted_head,
    by_text,
    label_logits,
    save_fitted_head,
    tokens,
    turn,
)
from tests.support import oracle
from tests.support.engine import engines, run_engine
from tests.support.heads import fitted_head

ENGINES = engines("cpu", "A2", "cuda", "npu")
OPTIONS = ["a", "red", "red wine"]
# Enough is shared to be worth a round for each fork.
TREE = [
    f"{colour} {'and long ' * 4}{end}" for colour in ("red", "tan") for end in ("xy", "z", "uvw")
]
# With the second state, a cache block of 128 ends within an option.
STATES = ["short", "s" * 91]
SERVING = {"logprobs_mode": "raw_logprobs", "enable_prefix_caching": True, "max_model_len": 256}
SERVING |= {"disable_log_stats": False}


def tolerance(on):
    return 1e-4 if on == "cpu" else 0.01


def choose(llm, states, options, **settings):
    from vllm_ext_ascend import Decider

    questions = {"q": {"type": "choice", "criteria": dict.fromkeys(options)}}
    answers = Decider(llm).decide(states, questions, **settings)
    return [list(answer["q"]["probabilities"].values()) for answer in answers]


def choose_every_way(llm):
    from vllm_ext_ascend import Decider

    by_labels = choose(llm, ["S"], ["x", "y"], method="labels")
    texts = choose(llm, STATES, OPTIONS) + choose(llm, STATES, OPTIONS)
    decider, before = Decider(llm), computed_tokens(llm)
    question = {"type": "choice", "criteria": dict.fromkeys(TREE)}
    (answer,) = decider.decide(["new"], {"q": question})
    return texts, by_labels, answer["q"]["probabilities"], computed_tokens(llm) - before


def computed_tokens(llm):
    counts = {m.name: m.value for m in llm.get_metrics() if "prefix_cache" in m.name}
    return counts["vllm:prefix_cache_queries"] - counts["vllm:prefix_cache_hits"]


@pytest.mark.parametrize("on", ENGINES)
def test_text_and_labels(tiny, on):
    folder = tiny("llama")
    texts, (labels,), tree, computed = run_engine(choose_every_way, folder, on=on, **SERVING)
    # Each token of the prompt and of the options is computed once, and once for the priors.
    paths = {option[:n] for option in TREE for n in range(len(option))}
    assert computed == 2 * (len(turn("new", "Answer:")) + len(paths))
    assert [*tree.values()] == approx(by_text(folder, "new", "", TREE), abs=tolerance(on))
    assert texts == [approx(by_text(folder, s, "", OPTIONS), abs=tolerance(on)) for s in STATES * 2]
    first, second = label_logits(folder, "S", ["x", "y"], ["y", "x"])
    assert labels == approx(((first + second.flip(0)) / 2).softmax(0).tolist(), abs=tolerance(on))


def choose_without_copies(llm):
    llm.llm_engine.model_executor.driver_worker.model_runner.kv_caches = []
    return choose(llm, STATES, OPTIONS)


def test_a_runner_that_copies_no_block_still_answers_rightly(tiny, capsys):
    found = run_engine(choose_without_copies, tiny("llama"), **SERVING)
    assert found == [approx(by_text(tiny("llama"), s, "", OPTIONS), abs=1e-4) for s in STATES]
    assert "does not copy cache blocks" in capsys.readouterr().out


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
        refusal(["a"], "score"),
        refusal(["a"], "choice"),
        refusal(["a"], method="text"),
    ]


def test_bad_input(tiny):
    starts = ["states must be a list", "states[1]: give a string", "states[1]: the prompt has"]
    starts += ["questions['q']", "states[0]: the question 'q' has no options"]
    starts += ["states[0]: the method text cannot work: --logprobs-mode"]
    for found, start in zip(run_engine(refusals, tiny("llama")), starts, strict=True):
        assert found.startswith(start)


GRAPHS = {"graphs": True}
PROMPT, NAMED = [20, 21, 22, 20, 21, 22, 20], (9, 200, 31)


def talk_beside_decisions(llm):
    """Step the engine by hand, so that a decision joins every batch of the neighbours."""
    from vllm import SamplingParams

    from vllm_ext_ascend.decisions.engine_requests import EngineRequest

    many = fitted_head(llm, "many")

    # Held to the prompt's tokens, a neighbour always has an n-gram to draft from.
    talk = {"temperature": 0, "max_tokens": 8, "allowed_token_ids": PROMPT[:3]}
    neighbours = {"plain": {}, "top": {"logprobs": 2}, "named": {"logprob_token_ids": [7, 8]}}
    engine, done = llm.llm_engine, {}
    read, head = (
        EngineRequest((5, 6), (), NAMED),
        EngineRequest(tuple(tokens("[S]")), (), (0, 1, 2), head=many.key),
    )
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
                engine.add_request(
                    f"head {step}", {"prompt_token_ids": head.token_ids}, head.params()
                )
    talks = {name: done.pop(name).outputs[0] for name in neighbours}
    drafts = sum(m.value for m in llm.get_metrics() if m.name == "vllm:spec_decode_num_drafts")
    scores = [head.logprobs(done.pop(name)).following for name in list(done) if "head" in name]
    return talks, [read.logprobs(output).following for output in done.values()], scores, drafts


@pytest.mark.parametrize(
    ("on", "drafting", "more"),
    [("cpu", False, {}), ("cpu", True, {}), ("A2", True, {}), ("A2", False, GRAPHS)]
    + [("310P", False, {})]
    + [("A2", False, {"env": {"VLLM_USE_V2_MODEL_RUNNER": "1"}})]  # The one that CUDA uses.
    + [pytest.param(on, True, GRAPHS, marks=getattr(pytest.mark, on)) for on in ("cuda", "npu")],
    ids=str,
)
def test_neighbours_and_decisions_leave_each_other_alone(tiny, tmp_path, on, drafting, more):
    save_fitted_head(tmp_path / "head")
    settings = {"ext_ascend": {"heads": {"many": str(tmp_path / "head")}}}
    folder, options = tiny("llama"), SERVING | {"hf_overrides": settings} | more
    if drafting:
        lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 2, **lookup}
    talks, decisions, scores, drafts = run_engine(talk_beside_decisions, folder, on=on, **options)
    assert bool(drafts) == drafting
    near = 10 * tolerance(on)
    (expected,) = oracle.next_logits(folder, [[5, 6]]).log_softmax(1)
    assert len(decisions) >= 4
    for decision in decisions:
        assert decision == approx({token: expected[token].item() for token in NAMED}, abs=near)
    by_head = approx(by_fitted_head(folder, "S", CLASSES[:3]), abs=tolerance(on))
    assert len(scores) == len(decisions)
    for each in scores:
        assert torch.tensor(list(each.values())).softmax(0).tolist() == by_head
    reply = list(talks["plain"].token_ids)
    steps = oracle.next_logits(folder, [PROMPT + reply[:n] for n in range(8)]).log_softmax(1)
    assert reply == (steps[:, 20:23].argmax(1) + 20).tolist()
    for name, ids in (("top", steps.topk(2).indices), ("named", torch.tensor([[7, 8]] * 8))):
        assert list(talks[name].token_ids) == reply
        for found, step, row, token in zip(talks[name].logprobs, steps, ids, reply, strict=True):
            wanted = {t: step[t].item() for t in (token, *row.tolist())}
            assert {t: entry.logprob for t, entry in found.items()} == approx(wanted, abs=near)
