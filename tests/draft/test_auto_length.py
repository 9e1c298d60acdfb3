"""`"draft_length": "auto"` in whole engines. A script of lengths stands in for the policy."""

import itertools
import json
import re
import time
from dataclasses import dataclass

import pytest
import requests
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.draft import jobs
from tests.draft.test_head import original
from tests.draft.test_short_steps import BY_CHANCE, worst_error
from tests.support.decoding import decode
from tests.support.engine import engines
from tests.support.server import forked_server
from vllm_ext_ascend.patching import wrap

AUTO = {"draft_length": "auto"}
# With fewer tokens, vllm-ascend 0.35 finds no room for a warm-up in the double's memory.
OPTIONS = {"settings": AUTO, "drafts": 3, "max_num_batched_tokens": 192}
PROMPTS = [[7 + (31 * i + 17 * length) % 250 for i in range(length)] for length in (2, 5, 14)]
PAUSES = [0, 0, 0, 2, 0, 0, 0, 0, 3, 1, 0, 0, 0, 0, 0, 1, 2, 0, 0, 3]


def drafts_of(llm):
    return llm.llm_engine.engine_core.engine_core.ext_ascend_drafts


def follow(llm, lengths):
    script = itertools.cycle(lengths)
    drafts_of(llm).policy.choose = lambda *_: next(script)


@dataclass
class Run:
    decoded: object
    scores: list  # The drafter's last logits, or hidden states, in each step that drafted.
    passes: int  # Of the drafter.


def watch(worker):
    runner = worker.model_runner
    speculator = getattr(runner, "speculator", None)
    model = (speculator or runner.drafter).model
    model = getattr(model, "unwrap", lambda: model)()
    in_graphs = hasattr(speculator, "hidden_states")  # The V2 runner's logits may be inside one.
    worker.steps, worker.passes = [], 0

    def note_step(original, step, *args, **kwargs):
        worker.steps.append([len(step.num_scheduled_tokens), step.num_spec_tokens_to_schedule])
        return original(step, *args, **kwargs)

    def note_scores(original, *args, **kwargs):
        scores = original(*args, **kwargs)
        seen = speculator.hidden_states if in_graphs else scores
        worker.steps[-1][2:] = [seen[: worker.steps[-1][0]].float().tolist()]
        return scores

    def note_pass(original, *args, **kwargs):
        worker.passes += 1
        return original(*args, **kwargs)

    wrap(runner, "execute_model", note_step)
    wrap(*(speculator, "propose") if in_graphs else (model, "compute_logits"), note_scores)
    wrap(model, "forward", note_pass)


def take(worker):
    seen = [step[2] for step in worker.steps if step[0] and step[1]], worker.passes
    worker.steps, worker.passes = [], 0
    return seen


def run(llm, lengths, prompts, steps):
    follow(llm, lengths)
    decoded = decode(llm, prompts, steps)
    while llm.llm_engine.engine_core.engine_core.batch_queue:
        llm.llm_engine.step()
    scores, passes = llm.collective_rpc(take)[0]
    return Run(decoded, [torch.tensor(step) for step in scores], passes)


def three_ways(llm, lengths=PAUSES, steps=22):
    """With pauses, with pauses and no catching up, and with a drafter that runs in every step."""
    llm.collective_rpc(watch)
    drafts = drafts_of(llm)
    paused = run(llm, lengths, PROMPTS, steps)
    drafts.skipped._catch_up = lambda _: None
    skipping = run(llm, lengths, PROMPTS, steps)
    drafts.skipped = None
    return paused, skipping, run(llm, lengths, PROMPTS, steps)


def distance(one, other):
    """The median over steps, since in 16 bits a near tie may change a draft or an expert."""
    pairs = [(a, b) for a, b in zip(one.scores, other.scores, strict=False) if a.shape == b.shape]
    assert len(pairs) >= 2
    return torch.stack([(a - b).abs().max() for a, b in pairs]).median()


@pytest.mark.parametrize(
    ("on", "name", "options"),
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
    argvalues=[
        # Its catch-up takes several passes.
        ("cpu", "llama", {"dtype": "float32", "max_num_batched_tokens": 24}),
        ("cpu", "erring_qwen3_next", {}),
        ("cpu", "eagle3", {"dtype": "float32"}),
        ("A2", "llama", {"dtype": "float16", "async_scheduling": False}),
        ("A2", "attentive_eagle", {"dtype": "float16", "graphs": True}),
        ("A2", "attentive_deepseek_v3", {"tensor_parallel_size": 2, "dtype": "float16"}),
    ],
)
def test_after_a_pause_the_drafts_are_what_they_would_have_been(pair, on, name, options):
    model, options = pair(name), options | {"on": on}
    paused, skipping, running = jobs.run(three_ways, model, **OPTIONS | options)
    assert worst_error([paused.decoded], model[0]) < 0.12
    assert distance(paused, running) < min(0.05, distance(skipping, running) / 5)
    if not options.get("graphs"):
        assert paused.passes < running.passes
    else:
        assert paused.decoded.activity["replays"]


def continue_a_paused_answer(llm):
    """Return the drafter's scores on a cached answer that it sat out, and on the same text anew."""
    llm.collective_rpc(watch)
    block = llm.llm_engine.vllm_config.cache_config.block_size
    prompt = [7 + 31 * i % 250 for i in range(3 * block - 3)]
    text = prompt + run(llm, [0], [prompt], 6).decoded.tokens[0] + prompt[: block + 2]
    cached = run(llm, [2], [text], 8)
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    llm.reset_prefix_cache()
    return cached, run(llm, [2], [text], 8), counts["vllm:prefix_cache_hits"] / block


@pytest.mark.parametrize(("name", "blocks"), [("llama", [3]), ("attentive_eagle", [1, 2])])
def test_the_prefix_cache_hands_on_no_gap_in_the_drafters_cache(pair, name, blocks):
    """EAGLE's third block has a gap, and vLLM 0.30 withholds the last block that it finds."""
    options = {"enable_prefix_caching": True, "block_size": 32, "max_model_len": 160}
    cached, anew, blocks_hit = jobs.run(
        continue_a_paused_answer, pair(name), dtype="float32", **OPTIONS | options
    )
    assert blocks_hit in blocks
    assert distance(cached, anew) < 1e-3


def change_lengths(llm):
    """Each length follows each other one."""
    follow(llm, [0, 0, 1, 0, 2, 0, 3, 1, 1, 2, 1, 3, 2, 2, 3, 3])
    return decode(llm, PROMPTS, 36)


@pytest.mark.parametrize("on", engines("A2", "cuda", "npu"))
def test_a_delta_net_keeps_its_state_across_every_change_of_length(pair, on):
    model = pair("erring_qwen3_next")
    options = OPTIONS | {"speculative": BY_CHANCE, "graphs": True}
    assert worst_error([jobs.run(change_lengths, model, on=on, **options)], model[0]) < 0.03


def sample_second_to_fourth_tokens(llm):
    from vllm import SamplingParams

    follow(llm, [2, 0, 0, 1, 3, 0, 1])
    params = SamplingParams(n=400, max_tokens=4, top_k=3, ignore_eos=True, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": PROMPTS[0]}, params, use_tqdm=False)
    return [list(output.token_ids) for output in result.outputs]


@torch.no_grad()
def test_sampled_tokens_follow_the_models_distribution(pair):
    model = pair("attentive_eagle")
    options = {"speculative": {"draft_sample_method": "probabilistic"}, "max_num_seqs": 16}
    answers = jobs.run(sample_second_to_fourth_tokens, model, **OPTIONS | options)
    answers = torch.tensor(answers)
    texts = torch.cat([torch.tensor(PROMPTS[0]).expand(len(answers), -1), answers[:, :-1]], 1)
    best = original(model[0])(texts).logits[:, -3:].topk(3)
    expected = best.values.softmax(-1).mean((0, 1))
    seen = (best.indices == answers[:, 1:, None]).float().mean((0, 1))
    torch.testing.assert_close(seen, expected, atol=0.05, rtol=0)


def test_a_server_shows_the_length_the_acceptance_and_the_gain(pair, tmp_path):
    folder, drafter = pair("llama")
    flags = ["--speculative-config", json.dumps(drafter | {"num_speculative_tokens": 2})]
    flags += ["--hf-overrides", json.dumps({"ext_ascend": AUTO})]
    request = {"prompt": PROMPTS[0], "max_tokens": 60, "temperature": 0, "ignore_eos": True}
    with forked_server(folder, tmp_path / "log", *flags, plain=True) as url:
        requests.post(f"{url}/v1/completions", json=request, timeout=60).raise_for_status()
        for _ in range(100):  # The gauges are refreshed once a second.
            families = text_string_to_metric_families(requests.get(f"{url}/metrics").text)
            shown = {each.name: [sample.value for sample in each.samples] for each in families}
            if shown["vllm:ext_ascend_draft_acceptance"][0] > 0.75:
                break
            time.sleep(0.2)
    assert shown["vllm:ext_ascend_draft_acceptance"][0] > 0.75  # It drafts for itself.
    assert shown["vllm:ext_ascend_draft_length"][0] in (0, 1, 2)
    assert shown["vllm:ext_ascend_draft_gain"][0] >= 1
    line = r"Draft length: \d; acceptance by position: \d+%, \d+%; estimated speed: [\d.]+ times"
    assert re.search(line, (tmp_path / "log").read_text())
