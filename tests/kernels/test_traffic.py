"""The model of time: counts that can be worked out by hand, and the targets that it must keep."""

import pytest

from benchmarks import traffic
from benchmarks.traffic import FORMATS, LLAMA, MEASURED, QWQ, Linear, count, microseconds
from vllm_ext_ascend.kernels.ascend.weight_quant import PerGroup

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


@pytest.mark.parametrize(("chip", "calls"), [("A2", 8), ("950", 12)])
def test_a_rotation_costs_its_block_for_each_input(chip, calls):
    cost = count(LLAMA, traffic.BLOCK_RULES["up to 1,024"], 8, chip)
    assert (cost["calls"], cost["16-bit multiply-adds"]) == (calls, 8 * INPUTS * 1024)
    assert cost["int8 multiply-adds"] == 8 * WEIGHTS


@pytest.mark.parametrize(("tokens", "read"), [(1, 2), (64, 16)])
def test_only_the_experts_that_get_a_token_are_read(tokens, read):
    cost = count((Linear("down_proj", 256, 128, experts=16, picks=2),), FORMATS["W8A8"], tokens)
    # Beside its codes, an expert has BF16 scales and an int64 count of its tokens.
    assert cost["weight bytes"] == read * (256 * 128 + 256 * 2 + 8)
    assert cost["int8 multiply-adds"] == tokens * 2 * 256 * 128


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
