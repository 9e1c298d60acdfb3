"""Qwen3-Next with MTP, in steps that have no room for all their drafts."""

import pytest
import torch

from tests.draft import jobs
from tests.draft.test_head import original
from tests.support.decoding import decode
from tests.support.engine import WITHOUT_PLUGIN, engines

LIMIT = 24
# They meet the limit in different steps, beside neighbours that still have all their drafts.
PROMPTS = [[7 + (31 * i + 17 * n) % 250 for i in range(n)] for n in (19, 10, 18, 12, 17, 16, 20)]
# Drafts are accepted by chance, so that a step can follow any number of them. Near the limit real
# ones would not do: the V1 runner then drafts zeros for the whole batch.
BY_CHANCE = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.9, 0.7, 0.4]}


def decode_to_the_limit(llm):
    return [decode(llm, PROMPTS, LIMIT), *(decode(llm, [p], LIMIT) for p in PROMPTS[4:6])]


@torch.no_grad()
def worst_error(batches, folder):
    model, errors = original(folder), []
    for decoded in batches:
        for prompt, tokens, got in zip(
            decoded.prompts, decoded.tokens, decoded.logprobs, strict=True
        ):
            logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0]
            errors.append((got - logits[len(prompt) - 1 :].log_softmax(-1)).abs().max())
    return torch.stack(errors).max()


def error_at_the_limit(model, **options):
    options |= {"max_model_len": LIMIT, "speculative": BY_CHANCE, "drafts": 3}
    batches = jobs.run(decode_to_the_limit, model, **options)
    assert [len(tokens) for tokens in batches[0].tokens] == [LIMIT - len(p) for p in PROMPTS]
    return worst_error(batches, model[0])


@pytest.mark.parametrize("overlapped", [True, False], ids=["async", "sync"])
@pytest.mark.parametrize("on", engines("A2", "cuda", "npu"))
def test_right_up_to_the_limit(pair, on, overlapped):
    assert error_at_the_limit(pair("erring_qwen3_next"), on=on, async_scheduling=overlapped) < 0.03


@pytest.mark.v0_30
def test_vllm_ascend_alone_is_wrong_there(pair):
    """Once this fails, the hooks of `short_steps` can go."""
    assert error_at_the_limit(pair("erring_qwen3_next"), on="A2", env=WITHOUT_PLUGIN) > 0.08


def decode_a_cached_prompt(llm):
    """The first answer crosses into a new block. A hit must leave out the last whole block."""
    block = llm.llm_engine.vllm_config.cache_config.block_size
    prompt = [7 + 31 * i % 250 for i in range(2 * block + 3)]
    batches = [decode(llm, [prompt[:length]], 9) for length in (block - 3, *[len(prompt)] * 2)]
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return batches, counts["vllm:prefix_cache_hits"] / block


# vLLM 0.35 asserts here that a tensor is on a device, and the double's are on the host.
@pytest.mark.parametrize(
    "on", [pytest.param("A2", marks=pytest.mark.v0_30), *engines("cuda", "npu")]
)
def test_with_prefix_caching(pair, on):
    model = pair("erring_qwen3_next")
    limit = 1024 if on == "cuda" else 268  # It holds two blocks, which are larger on a GPU.
    options = dict.fromkeys(("max_model_len", "max_num_batched_tokens"), limit)
    options["enable_prefix_caching"] = True
    batches, blocks_hit = jobs.run(
        decode_a_cached_prompt,
        model,
        on=on,
        speculative=BY_CHANCE,
        drafts=3,
        **options,
    )
    assert blocks_hit >= 1
    assert worst_error(batches, model[0]) < 0.03
