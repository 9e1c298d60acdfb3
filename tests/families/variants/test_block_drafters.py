"""DFlash and DSpark beside converted weights, and under the draft settings."""

import json

import pytest
import torch

from tests.draft import drafters, jobs
from tests.families.planned import plan
from tests.layers.test_floats import ROUNDED
from tests.support import float_layouts, layouts, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import EngineError

CHEAP = {"draft_weights": "int8", "draft_head": "int4"}


def _drafter(worker):
    return (getattr(worker.model_runner, "speculator", None) or worker.model_runner.drafter).model


def _watch(worker):
    """Keep what the drafter's output layer gets and gives, the first time that it is called."""
    model = _drafter(worker)

    def keep(_, inputs, logits):
        if inputs[0] is model.lm_head:
            vars(model).setdefault("first", (inputs[1].tolist(), logits.tolist()))

    model.logits_processor.register_forward_hook(keep)


def _found(worker):
    layers = _drafter(worker).named_modules()
    codes = {name.rpartition(".")[2] for name, layer in layers if hasattr(layer, "operand_0")}
    return _drafter(worker).first, codes


def watched(llm):
    llm.collective_rpc(_watch)
    decoded = decode(llm, jobs.PROMPTS[2:], 6)
    (states, logits), codes = llm.collective_rpc(_found)[0]
    return decoded, jobs.acceptance(llm), torch.tensor(states), torch.tensor(logits), codes


@pytest.mark.parametrize("name", ["dflash", "dspark"])
def test_beside_fp8_and_under_the_draft_settings(tmp_path, name):
    dense, drafter = getattr(drafters, name)(tmp_path)
    pair = float_layouts.save(dense, tmp_path / "fp8", block=(64, 64)), drafter
    twin = oracle.transformers_model(layouts.decoded(pair[0]))
    plain, cheap = (jobs.run(watched, pair, settings=s, on="A2") for s in (None, CHEAP))
    for decoded, acceptance, *_ in (plain, cheap):
        assert_decodes_like(decoded, twin, ROUNDED)
        assert acceptance > 0.5 or name == "dflash"
    (*_, states, _, codes), (*_, rounded_states, logits, cheap_codes) = plain, cheap
    assert (codes, cheap_codes) == (set(), {"o_proj", "gate_up_proj", "down_proj"})
    assert 0 < (rounded_states - states).norm() < 0.05 * states.norm()
    exact = rounded_states @ drafters.output_layer(dense)[0].T
    errors = (logits - exact).abs() / exact.std()
    assert errors.gather(1, exact.topk(8).indices).max() < 0.02 and errors.max() > 0.1


@pytest.mark.parametrize("on", ["A3", "cpu"])
def test_the_weights_setting_covers_the_drafter(tmp_path, on):
    pair = drafters.dspark(tmp_path)
    decoded, acceptance, *_, codes = jobs.run(watched, pair, settings={"weights": "int8"}, on=on)
    assert_decodes_like(decoded, oracle.transformers_model(pair[0]), ROUNDED)
    assert acceptance > 0.5 and "down_proj" in codes and "qkv_proj" not in codes


def test_dflash2_gets_the_dense_output_layer_that_it_needs(tmp_path, capsys):
    pair = drafters.dflash2(tmp_path)
    decoded = jobs.run(decode, pair, jobs.PROMPTS, settings={"weights": "int8"}, on="A2")
    assert_decodes_like(decoded, oracle.transformers_model(pair[0]), ROUNDED)
    log = capsys.readouterr().out
    assert "Layer mlp.down_proj: dense" in log and "Layer lm_head" not in log


def test_the_plan_keeps_what_fills_the_cache_dense(tmp_path):
    target, drafter = drafters.dflash(tmp_path)
    flags = "--speculative-config", json.dumps(drafter | {"num_speculative_tokens": 2})
    cheap = "--hf-overrides", json.dumps({"ext_ascend": {"draft_weights": "int8"}})
    before, after = (plan(target, *flags, *more, chip="A2") for more in ((), cheap))
    rows, weights = 128 + 384 + 128, 128 * 128 + 3 * 128 * 192
    saved = before["weight_bytes_per_device"] - after["weight_bytes_per_device"]
    assert saved == 2 * (weights - 4 * rows)


def test_a_quantized_drafter_that_nobody_can_load_is_refused(tmp_path):
    target, drafter = drafters.dflash(tmp_path)
    folder = float_layouts.save(tmp_path / "drafter", tmp_path / "fp8", pattern=".*_proj")
    with pytest.raises(EngineError, match="DFlash and DSpark only from dense files"):
        jobs.run(decode, (target, drafter | {"model": str(folder)}), on="A2")


def test_their_length_is_fixed(tmp_path):
    with pytest.raises(EngineError, match="dflash, which makes all its drafts in one pass"):
        jobs.run(decode, drafters.dflash(tmp_path), settings={"draft_length": "auto"}, on="A2")
