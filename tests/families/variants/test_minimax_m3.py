"""MiniMax-M3 over the double, in the forms that `families.flagships` leaves out."""

from dataclasses import replace

import pytest
import torch

from tests.families import planned
from tests.families.flagships import MOST_ERROR, serve
from tests.families.published.minimax_m3 import MODEL, QUANTIZED, save
from tests.support import layouts, oracle

SHORT = replace(MODEL, prompts=MODEL.prompts[:1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("minimax") / "model")


@torch.no_grad()
def test_attention_to_other_blocks_would_show(folder):
    twin, tokens = oracle.transformers_model(layouts.decoded(folder)), MODEL.prompts[1]
    right = twin(torch.tensor([tokens]), use_cache=False).logits[0, -1]
    twin.model.language_model.layers[1].self_attn.indexer.topk_blocks = 16
    wrong = twin(torch.tensor([tokens]), use_cache=False).logits[0, -1]
    assert (wrong - right).norm() > 1.5 * MOST_ERROR * right.norm()


def test_served_on_more_ranks_than_heads_of_keys(tmp_path):
    assert serve(MODEL, save(tmp_path / "model", kv_heads=1), "A2, two ranks").faults == []


def test_served_with_a_dense_indexer(tmp_path):
    """No layer holds both kinds of parts, so its quantized ones are expanded."""
    mixed = save(tmp_path / "model", f"(?!.*index_){QUANTIZED}")
    assert serve(SHORT, mixed, "A2").error < MOST_ERROR


def test_served_in_graphs(folder):
    assert serve(SHORT, folder, "A3", graphs=True).faults == []


def test_served_with_int4_experts(folder):
    overrides = {"ext_ascend": {"weights": "int4"}}
    outcome = serve(SHORT, folder, "A2", hf_overrides=overrides)
    assert outcome.error < 0.3
    assert outcome.held < 0.95


def test_plan_counts_the_indexers_keys(folder):
    found = planned.plan(folder, "--devices", 2, chip="A2")
    # Each rank has a head of keys and one of values in both layers, and all the indexer's keys.
    assert found["cache_bytes_per_token"] == (2 * 2 + 1) * 128 * 2
