"""The model of cost: counts that can be worked out by hand, and the bounds that it must keep."""

import pytest

from benchmarks.traffic import FORMATS, TOKENS, against_dense, count

WEIGHTS = 4096 * (6144 + 4096 + 28672 + 14336)


def test_dense_reads_two_bytes_a_weight():
    inputs_and_outputs = 3 * 4096 + 14336 + 6144 + 4096 + 28672 + 4096
    expected = {"operators": 4, "weights": 2 * WEIGHTS, "activations": 8 * 2 * inputs_and_outputs}
    assert +count(None, 8) == expected


@pytest.mark.parametrize(("tokens", "workspace"), [(1, 24 / 128), (64, 4)])
def test_int4_is_one_operator_on_its_stored_bytes(tokens, workspace):
    cost = count(FORMATS["int4 g128"], tokens)
    assert (cost["operators"], cost["weights"]) == (4, WEIGHTS * (1 / 2 + 2 / 128))
    assert cost["workspace"] == workspace * WEIGHTS


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if form.target[1]])
def test_the_fast_formats_move_fewer_bytes(name):
    most, up_to = FORMATS[name].target
    for tokens in (tokens for tokens in TOKENS if tokens <= up_to):
        assert against_dense(count(FORMATS[name], tokens), count(None, tokens), "weights") <= most
