"""`draft_vocab` and `draft_head` through the engine."""

import pytest
import torch
from safetensors.torch import save_file

from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import oracle
from tests.support.engine import EngineError
from tests.support.tokenizer import tiny_tokenizer
from vllm_ext_ascend.draft.vocab import write_draft_vocab

both_models = pytest.mark.parametrize("name", ["qwen3_next", "longcat"])
# Far enough from the limit that the drafter always runs.
PROMPTS = [prompt[-5:] for prompt in checks.PROMPTS[2:8]]


@pytest.fixture
def vocabulary(tmp_path):
    def write(token_ids):
        """In the published form: no metadata, and any order."""
        path = tmp_path / f"{len(token_ids)}.safetensors"
        save_file({"token_ids": torch.tensor(sorted(token_ids, reverse=True)).int()}, path)
        return str(path)

    return write


@both_models
def test_acceptance_follows_the_vocabulary(checkpoint, vocabulary, name):
    folder = checkpoint(name, mixing=0.01)

    def run(settings):
        return checks.run(checks.generate, folder, PROMPTS, drafts=1, settings=settings)

    full = run(None)
    answers = {token for tokens in full.tokens for token in tokens}
    assert len(answers) < 150
    covering = run({"draft_vocab": vocabulary(answers)})
    missing = run({"draft_vocab": vocabulary(set(range(300)) - answers)})
    assert full.acceptance > 0.8
    assert covering.acceptance > 0.8
    assert missing.acceptance < 0.05
    checks.assert_same_text(covering, full)
    checks.assert_same_text(missing, full)
    checks.assert_right_draft(covering.draft, Reference(folder), sorted(answers))


def int4_rows(worker):
    head = worker.model_runner.drafter.model.draft_head
    return head.weight.tolist(), head.scale.tolist()


def generate_and_read_head(llm):
    ranks = llm.collective_rpc(int4_rows)
    rows = [oracle.decode(torch.tensor(w).byte(), torch.tensor(s)) for w, s in ranks]
    return checks.generate(llm, PROMPTS), rows


@pytest.mark.parametrize(
    ("name", "kept", "ranks"),
    [("qwen3_next", range(300), 1), ("longcat", range(1, 300, 4), 2)],
    ids=["alone", "with 75 rows on two ranks"],
)
def test_int4_head(checkpoint, vocabulary, name, kept, ranks):
    folder, kept = checkpoint(name, mixing=0.01), list(kept)
    settings = {"draft_head": "int4"} | ({"draft_vocab": vocabulary(kept)} if ranks > 1 else {})
    outcome, shares = checks.run(
        generate_and_read_head, folder, drafts=2, settings=settings, tensor_parallel_size=ranks
    )
    assert [len(share) for share in shares] == [-(-len(kept) // ranks)] * ranks
    reference = Reference(folder)
    checks.assert_right_text(outcome, reference, PROMPTS)
    head, rows = reference.tensors["lm_head.weight"].clone(), torch.cat(shares)[: len(kept)].float()
    assert (rows - head[kept]).norm() < 0.09 * head[kept].norm()
    head[kept] = rows
    reference.tensors["lm_head.weight"] = head
    checks.assert_right_draft(outcome.draft, reference, kept)
    assert ranks > 1 or outcome.acceptance > 0.6


def top_tokens_and_logits(worker):
    drafter, hidden = worker.model_runner.drafter.model, torch.randn(6, 128)
    return drafter.get_top_tokens(hidden).tolist(), drafter.compute_logits(hidden).argmax(
        -1
    ).tolist()


def both_ways_to_the_top(llm):
    return llm.collective_rpc(top_tokens_and_logits)[0]


@pytest.mark.parametrize("reduced", [False, True])
def test_local_argmax(checkpoint, vocabulary, reduced):
    direct, scattered = checks.run(
        both_ways_to_the_top,
        checkpoint("longcat"),
        drafts=1,
        settings={"draft_vocab": vocabulary(range(100, 300, 3))} if reduced else None,
        speculative={"use_local_argmax_reduction": True},
    )
    assert direct == scattered


@pytest.mark.parametrize(
    ("token_ids", "message"),
    [([], "is empty"), ([4, 9, 4], "duplicate id 4"), ([4, 300], "300, out of range")],
)
def test_bad_vocabulary(checkpoint, vocabulary, token_ids, message):
    settings = {"draft_vocab": vocabulary(token_ids)}
    with pytest.raises(EngineError, match=message):
        checks.run(checks.generate, checkpoint("qwen3_next"), drafts=1, settings=settings)


def test_vocabulary_of_another_tokenizer(checkpoint, tmp_path):
    other, path = tiny_tokenizer(), tmp_path / "vocab.safetensors"
    other.add_tokens(["<new>"])
    write_draft_vocab(path, [5, len(other) - 1], 300, other)
    with pytest.raises(EngineError, match="belongs to another tokenizer"):
        checks.run(
            checks.generate, checkpoint("longcat"), drafts=1, settings={"draft_vocab": str(path)}
        )


@pytest.mark.parametrize(
    ("settings", "drafts", "message"),
    [
        ({"draft_head": "int4"}, 0, "draft_head needs MTP"),
        ({"draft_vocab": "config.json"}, 0, "draft_vocab needs MTP"),
        ({"draft_head": "int8"}, 1, 'draft_head must be "int4"'),
        ({"draft_vocab": "absent"}, 1, "draft_vocab names absent"),
    ],
)
def test_bad_settings(checkpoint, settings, drafts, message):
    with pytest.raises(EngineError, match=message):
        checks.run(checks.generate, checkpoint("qwen3_next"), drafts=drafts, settings=settings)
