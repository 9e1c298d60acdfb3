"""The model of time: counts that can be worked out by hand, and the targets that it must keep."""

from dataclasses import replace

import pytest

from benchmarks import traffic
from benchmarks.prices import Experts, count, count_experts, microseconds
from benchmarks.traffic import FORMATS, LLAMA, MEASURED, QWQ
from vllm_ext_ascend.kernels.ascend.weight_quant import PerGroup
from vllm_ext_ascend.weights.scheme import W8A8

INPUTS, OUTPUTS = 3 * 4096 + 14336, 6144 + 4096 + 28672 + 4096
WEIGHTS = 4096 * (6144 + 4096 + 28672 + 14336)


def test_dense_reads_two_bytes_a_weight():
    assert count(LLAMA, FORMATS["dense"], 8) == {
        "calls": 4,
        "weight bytes": 2 * WEIGHTS,
        "activation bytes": 8 * 2 * (INPUTS + OUTPUTS),
        "16-bit multiply-adds": 8 * WEIGHTS,
    }


@pytest.mark.parametrize(("tokens", "sums", "expanded"), [(1, 24 / 128, 0), (64, 0, 4)])
def test_int4_is_one_call_on_its_stored_bytes(tokens, sums, expanded):
    cost = count(LLAMA, FORMATS["int4 g128"], tokens)
    assert (cost["calls"], cost["weight bytes"]) == (4, WEIGHTS * (1 / 2 + 2 / 128))
    assert (cost["sum bytes"], cost["expanded bytes"]) == (sums * WEIGHTS, expanded * WEIGHTS)


@pytest.mark.parametrize(("chip", "calls", "block"), [("A2", 8, 768), ("950", 12, 1024)])
def test_a_rotation_costs_its_block_for_each_input(chip, calls, block):
    """On an A2 the rounding hides a block of 256, and one core reads the matrix in 24 µs."""
    cost = count(LLAMA, lambda _: replace(W8A8, rotation=1024), 8, chip)
    assert (cost["calls"], cost["16-bit multiply-adds"]) == (calls, 8 * INPUTS * block)
    assert cost["int8 multiply-adds"] == 8 * WEIGHTS
    assert microseconds({"rotation bytes": cost["rotation bytes"]}) == 4 * 24 * (chip == "A2")


@pytest.mark.parametrize(("tokens", "ranks", "read"), [(1, 1, 2), (64, 1, 16), (64, 4, 4)])
def test_a_rank_multiplies_its_own_picks_by_the_experts_that_get_one(tokens, ranks, read):
    cost = count_experts(Experts(256, 128, number=16, picks=2, ranks=ranks), [W8A8] * 2, tokens)
    # Beside its codes, an expert has float32 scales for one matrix and BF16 for the other.
    assert cost["weight bytes"] == read * (3 * 256 * 128 + 256 * (4 + 2))
    assert cost["int8 multiply-adds"] == tokens * 2 * 3 * 256 * 128 // ranks


def test_experts_rotate_each_token_once():
    experts = Experts(512, 128, number=16, picks=4, ranks=4)
    ours, vendors = (
        count_experts(experts, traffic.HELD[held][1](experts, "A2"), 64)
        for held in ("int8", traffic.VENDORS)
    )
    assert (ours["calls"] - vendors["calls"], ours["16-bit multiply-adds"]) == (1, 64 * 512 * 256)


@pytest.mark.parametrize("served", traffic.SERVED, ids=str)
def test_int8_is_close_to_the_vendors_own(served):
    for tokens in (1, 128, 8192):
        vendors, ours = (traffic.step(served, held, tokens) for held in (traffic.VENDORS, "int8"))
        assert vendors / ours >= 0.85


@pytest.mark.parametrize("served", [("Qwen3-235B-A22B", 1, 8), ("DeepSeek-V3", 4, 4)], ids=str)
def test_large_mixtures_prefill_well_above_dense(served):
    for tokens in (2048, 8192):
        assert traffic.step(served, "dense", tokens) >= 1.4 * traffic.step(served, "int8", tokens)


@pytest.mark.parametrize("served", [s for s in traffic.SERVED if traffic.MODELS[s[0]][1]], ids=str)
def test_int4_experts_beat_int8_ones_in_decoding_and_lose_in_a_long_prefill(served):
    for tokens in (16, 32, 64, 128, 2048, 8192):
        int4, int8 = (traffic.step(served, held, tokens) for held in ("int4", "int8"))
        assert (int4 < int8) == (tokens <= 128)


@pytest.mark.parametrize("name", MEASURED)
def test_it_is_within_a_third_of_each_measured_time_and_speed(name):
    for tokens, measured in MEASURED[name].items():
        ours, dense = (traffic.as_measured(row, tokens) for row in (name, "dense"))
        assert ours == pytest.approx(measured, rel=1 / 3)
        assert dense / ours == pytest.approx(MEASURED["dense"][tokens] / measured, rel=1 / 3)


@pytest.mark.parametrize(
    ("layer", "whole"), [(LLAMA, False), (QWQ, True)], ids=["Llama's linears", "QwQ's layer"]
)
def test_rotated_int8_is_well_above_dense(layer, whole):
    for tokens in (1, 16, 128, 512):
        assert traffic.speed(layer, FORMATS["rotated W8A8"], tokens, whole=whole) >= 1.3


@pytest.mark.parametrize("model", traffic.LAYERS)
def test_w4a8_is_never_slower_than_dense(model):
    for tokens in (1, 17, 512):
        assert traffic.speed(traffic.LAYERS[model], FORMATS["W4A8"], tokens) >= 1


@pytest.mark.parametrize(("name", "tokens"), [("int4 g128", 24), ("int4 g64", 12)])
def test_two_calls_are_made_only_where_they_pay(monkeypatch, name, tokens):
    def one_and_served(linear):
        costs = (count((linear,), FORMATS[name], tokens, one_call=one) for one in (True, False))
        return map(microseconds, costs)

    _, small, _, large = LLAMA
    one, served = one_and_served(large)
    assert served < one
    one, served = one_and_served(small)
    assert served == one
    monkeypatch.setattr(PerGroup, "least_weights_for_two_calls", 0)
    one, served = one_and_served(small)
    assert served > one
