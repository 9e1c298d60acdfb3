"""The published head's model on a CPU, up to its logits. tests/families runs it whole."""

import pytest
import torch

from tests.support.engine import configured, in_process
from tests.support.heads import assert_restricted, ids_of, save_published_head
from tests.support.qwen4exp import load_head_and_score, save_config

IDS = ids_of("0aA")


def build_and_score(folder, setting, table, hidden):
    overrides = {"ext_ascend": setting}
    with configured(folder, dtype="bfloat16", hf_overrides=overrides) as config:
        return load_head_and_score(config, table, hidden)


@pytest.mark.parametrize("source", ["labels", "head"])
def test_compute_logits(tmp_path, source):
    table, hidden = save_config(tmp_path), torch.randn(2, 128).bfloat16()
    setting, used = {"labels": list("0aA")}, table
    if source == "head":
        used = table.flip(1)
        setting = {"head": save_published_head(tmp_path / "head", used[IDS], IDS)}
    name, tables, logits = in_process(build_and_score, tmp_path, setting, table, hidden)
    assert name == "Qwen4ExpForConditionalGeneration"
    assert tables == ["language_model.model.embed_tokens.weight"]
    assert_restricted(logits.float(), hidden.float() @ used.float().T, IDS, 2**-7)
