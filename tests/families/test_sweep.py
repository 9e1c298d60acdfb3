"""A share of the sweep, with a family for each thing that a loader does. `make families` is all."""

import pytest

from tests.families import calibration, catalog, sweep

OURS, GPTQ, AWQ, INT8 = sweep.COLUMNS
# Each family with its columns, and lines that the log must have.
SHARE = {
    "gemma4_text with experts": ((OURS, GPTQ), ["experts.w13: int4", "router.proj: int4 g32 exp"]),
    "gemma4_text with K as V": ((OURS,), ["self_attn.qkv_proj: int4"]),
    "gemma3n_text with shared KV": ((OURS, GPTQ, INT8), ["modality_router: int4 g32 expanded"]),
    "falcon_h1": ((OURS,), ["qkv_proj: int4", "in_proj: int4 per channel"]),
    "granitemoehybrid": ((GPTQ,), ["in_proj: int4 g32 on the"]),
    "gpt_neox": ((OURS, AWQ), ["query_key_value: int4 per channel"]),
    "llama4_text": ((AWQ,), ["self_attn.q_proj: int4 g32"]),
}


@pytest.mark.parametrize("name", SHARE)
def test_a_family_answers_as_its_decoded_twin(name, capsys):
    columns, lines = SHARE[name]
    assert sweep.verdicts(name, columns) == dict.fromkeys(columns, sweep.RIGHT)
    log = capsys.readouterr().out
    assert [line for line in lines if line not in log] == []


@pytest.mark.parametrize("name", ["llama4_text", "gemma4_text with shared KV", "falcon", "mamba2"])
def test_a_family_gains_from_calibration(name):
    assert calibration.verdict(name) == calibration.GAINS


def test_the_manual_has_every_family_and_no_wrong_answer():
    table = sweep.table()
    assert table.keys() == catalog.FAMILIES.keys()
    assert [name for name, row in table.items() if sweep.WRONG in str(row)] == []
