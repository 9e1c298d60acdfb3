"""`draft_vocab` and `draft_head` through the engines, for each kind of drafter."""

import re

import pytest
import torch
import transformers

from tests.draft import drafters, jobs
from tests.support.decoding import assert_decodes_like
from tests.support.engine import engines

EVERY_TOKEN = range(300)
# Three quarters of the tokens, and more of them on the first of two ranks.
KEPT = [token for token in EVERY_TOKEN if token < 100 or token % 8 < 5]
V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}


def original(folder):
    kind = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)


def assert_right_scores(drafted, weight, bias, kept, int4):
    """int4 alone would be off by five times the tolerance, and pick other tokens."""
    expected = torch.full_like(drafted.scores, -torch.inf)
    expected[:, kept] = (jobs.HIDDEN @ weight.T + bias)[:, kept]
    scale = expected[:, kept].std().item()
    assert drafted.scores.isfinite().equal(expected.isfinite())
    torch.testing.assert_close(drafted.scores, expected, atol=0.6 * scale, rtol=0)
    exact = expected.topk(min(8, len(kept)) if int4 else len(kept)).indices
    got, wanted = drafted.scores.gather(1, exact), expected.gather(1, exact)
    torch.testing.assert_close(got, wanted, atol=0.02 * scale, rtol=0)
    assert drafted.top_tokens == drafted.scores.argmax(-1).tolist()
    if int4 and len(kept) > 32:
        assert (drafted.scores - expected)[:, kept].abs().max() > 0.1 * scale


def check(pair, vocabulary, kept, int4=True, least=0.4, **options):
    settings = {"draft_head": "int4"} if int4 else {}
    if kept is not EVERY_TOKEN:
        settings["draft_vocab"] = vocabulary(kept)
    drafted = jobs.run(jobs.draft, pair, settings=settings, **options)
    assert_right_scores(drafted, *drafters.output_layer(pair[0]), list(kept), int4)
    if "Longcat" not in (pair[0] / "config.json").read_text():  # Its layout is not Transformers'.
        assert_decodes_like(drafted.decoded, original(pair[0]), 0.12)
    assert drafted.acceptance >= least
    return drafted


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3", "eagle", "phi"])
def test_both_settings(pair, vocabulary, capsys, name):
    check(pair(name), vocabulary, KEPT)
    line = (
        r"Draft head of \w+: 225 of 300 rows in int4 g64, the best 32 rescored with the full head"
    )
    assert re.search(rf"{line}; [\d.]+ MiB", capsys.readouterr().out)


@pytest.mark.parametrize("on", engines("cpu", "cuda", "npu"))
def test_int4_loses_no_drafts(pair, vocabulary, capsys, on):
    full = jobs.run(jobs.draft, pair("qwen3_next"), on=on)
    assert "Draft head of Qwen3NextMTP: all 300 rows" in capsys.readouterr().out
    check(pair("qwen3_next"), vocabulary, EVERY_TOKEN, least=0.99 * full.acceptance, on=on)
    assert full.acceptance > 0.8


def test_a_vocabulary_without_the_answers(pair, vocabulary):
    drafted = check(pair("llama"), vocabulary, [3, 299], int4=False, least=0)
    assert not {3, 299} & {token for tokens in drafted.decoded.tokens for token in tokens}
    assert drafted.acceptance == 0


def test_two_ranks_share_a_vocabulary_out(pair, vocabulary):
    check(pair("longcat"), vocabulary, KEPT[1:], tensor_parallel_size=2)


def test_on_ascend(pair, vocabulary):
    check(pair("deepseek_v3"), vocabulary, KEPT, on="A2")


def test_on_ascend_in_graphs(pair, vocabulary):
    options = {"on": "A2", "graphs": True, "max_num_seqs": 2, "max_num_batched_tokens": 192}
    drafted = check(pair("eagle"), vocabulary, KEPT, **options)
    assert drafted.decoded.activity["replays"]
    assert not drafted.decoded.activity["waits"]


def test_on_the_v2_runner(pair, vocabulary):
    check(pair("eagle"), vocabulary, KEPT, on="A2", env=V2)


def test_a_drafter_on_one_of_two_ranks(pair, vocabulary):
    """It borrows the target's head, which both ranks hold a shard of."""
    alone = {"draft_tensor_parallel_size": 1}
    check(pair("qwen3_next"), vocabulary, KEPT, on="A2", speculative=alone, tensor_parallel_size=2)
