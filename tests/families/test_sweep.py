"""A share of the sweep, with a family for each thing that a loader does. `make families` is all."""

import pytest

from tests.families import calibration, checkpoints, sweep
from tests.support import models
from tests.support.engine import in_process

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


def with_swapped_projections(dense, folder):
    """The twin stays right, so only the logits can tell."""
    checkpoints.gptq(dense, folder)

    def swap(tensors):
        for name in [name for name in tensors if "gate_proj" in name]:
            other = name.replace("gate_proj", "up_proj")
            tensors[name], tensors[other] = tensors[other], tensors[name]

    models.edit_tensors(folder, swap)


def verdict_on_swapped_projections():
    sweep.WRITERS[GPTQ] = with_swapped_projections
    return sweep._verdicts("llama", [GPTQ])[GPTQ]


def test_the_sweep_tells_a_wrong_answer():
    assert in_process(verdict_on_swapped_projections).startswith(f"{sweep.WRONG}: off by")
