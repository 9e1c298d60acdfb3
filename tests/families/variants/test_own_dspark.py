"""DeepSeek-V4's DSpark, in its own FP8 and MXFP4 files, against stock on the decoded twin."""

import json
import re

import pytest
import torch

from tests.draft import jobs
from tests.families import planned
from tests.families.published import deepseek_v4
from tests.families.variants.test_block_drafters import watched
from tests.support import layouts, models
from tests.support.engine import WITHOUT_PLUGIN

SIZES = {"dspark_block_size": 2, "dspark_target_layer_ids": [0, 1], "dspark_markov_rank": 32}
SIZES |= {"dspark_num_mtp_layers": 2, "dspark_noise_token_id": 3}


def two_stages(tensors):
    """Each attends as the first layer, and routes as the last."""
    own = {
        "0.main_proj.weight": torch.randn(1024, 2048) / 45,
        "1.confidence_head.proj.weight": torch.randn(1, 1024 + 32) / 32,
        **{f"1.markov_head.markov_w{n}.weight": torch.randn(models.VOCAB, 32) / 8 for n in (1, 2)},
        **dict.fromkeys(("0.main_norm.weight", "1.norm.weight"), tensors["norm.weight"]),
    }
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"layers\.(?:0\.(attn\..*)|2\.(?!attn\.)(.*))", name):
            own |= {f"{stage}.{match[match.lastindex]}": tensor for stage in (0, 1)}
        elif name.startswith("hc_head"):
            own[f"1.{name}"] = tensor
    return {f"mtp.{name}": tensor.clone() for name, tensor in own.items()}


def _held(worker):
    both = worker.get_model(), worker.model_runner.speculator.model
    return planned.parameter_bytes(torch.nn.ModuleList(both))


def held_and_watched(llm):
    return llm.collective_rpc(_held)[0], *watched(llm)


def test_its_states_are_those_of_the_dense_drafter(tmp_path):
    deepseek_v4.save(folder := tmp_path / "model", drafter=two_stages)
    found = []
    for each, env in ((folder, None), (layouts.decoded(folder), WITHOUT_PLUGIN)):
        models.edit_config(each, **SIZES)
        pair = each, {"method": "dspark"}
        found.append(
            jobs.run(held_and_watched, pair, on="A2", env=env, **deepseek_v4.MODEL.options)
        )
    (held, *_, states, _, codes), (*_, expected, _, _) = found
    assert codes == {"gate_up_proj", "down_proj", "wo_b"}
    assert (states - expected).norm() < 0.1 * expected.norm()
    drafts = json.dumps({"method": "dspark", "num_speculative_tokens": 2})
    plan = planned.plan(folder, "--speculative-config", drafts, chip="A2")
    assert plan["weight_bytes_per_device"] == pytest.approx(held, rel=planned.TOLERANCE)
