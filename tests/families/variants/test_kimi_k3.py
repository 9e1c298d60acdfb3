"""Kimi-K3 under the `weights` setting, which also rounds its fused and partly replicated layers."""

import json

import pytest

from tests.families import planned
from tests.families.flagships import MOST_ERROR, worst_error
from tests.families.published.kimi_k3 import MODEL
from tests.layers.test_int8_setting import INT8, TWO_RANKS
from tests.support import layouts
from tests.support.decoding import decode
from tests.support.engine import PROMPTS, run_engine


def _held(worker):
    model, token = worker.get_model(), planned.cache_bytes(worker.vllm_config)[0]
    states = (layer.kv_cache for layer in model.modules() if hasattr(layer, "A_log"))
    return planned.parameter_bytes(model), (
        token,
        sum(x[0].nbytes for pair in states for x in pair),
    )


def decoded_and_held(llm):
    return decode(llm, PROMPTS[:2]), llm.collective_rpc(_held)[0]


def test_int8_on_two_ranks_answers_and_is_planned_rightly(tmp_path, capsys):
    MODEL.save(folder := tmp_path / "model")
    options = MODEL.options | INT8 | TWO_RANKS
    decoded, (weights, caches) = run_engine(decoded_and_held, folder, on="A2", **options)
    log = capsys.readouterr().out
    flags = "--language-model-only", "--tensor-parallel-size", 2
    plan = planned.plan(
        folder, *flags, "--hf-overrides", json.dumps(INT8["hf_overrides"]), chip="A2"
    )
    error = worst_error(decoded, MODEL.oracle(layouts.decoded(folder)))
    assert error < MOST_ERROR
    assert "in_proj_qkvgfab: dense" in log and "fused_qkv_a_proj: dense" in log
    assert plan["weight_bytes_per_device"] == pytest.approx(weights, rel=planned.TOLERANCE)
    assert (plan["cache_bytes_per_token"], plan["state_bytes_per_request"]) == caches
