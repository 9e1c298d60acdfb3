"""MTP tensors that are missing, surplus, misshapen or in block FP8."""

import dataclasses
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import models, mtp_models
from tests.support.engine import EngineError

LAYER = "model.mtp.layers.0"
WORKER = "tests.mtp.block_fp8_double.Worker"


def drop(pattern):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(pattern, name)]


def put(name, *shape, value=1.0):
    return lambda tensors: tensors.update({name: torch.full(shape, value).bfloat16()})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen3_next", drop("^mtp"), "has no MTP tensors"),
        ("qwen3_next", drop("mtp.*k_proj"), "mtp.layers.0.self_attn.k_proj.weight is missing"),
        ("qwen3_next", drop(r"mtp.*experts\.2"), r"experts.2.gate_proj.weight is missing \(and 2"),
        ("qwen3_next", put("mtp.fc.bias", 128), "mtp.fc.bias is surplus"),
        ("qwen3_next", put("mtp.norm.weight", 128, value=torch.nan), "mtp.norm.weight holds NaN"),
        ("longcat", drop("mtp"), "has no MTP tensors"),
        ("longcat", drop("hnorm"), f"{LAYER}.hnorm.m.weight is missing"),
        ("longcat", put("model.mtp.layers.1.eh_proj.weight", 128, 256), "layers.1.* is surplus"),
        ("longcat", put(f"{LAYER}.eh_proj.weight", 256, 256), r"eh_proj.weight has shape \(256"),
    ],
)
def test_bad_tensors(copy_of, name, change, message):
    folder = copy_of(name)
    models.edit_tensors(folder, change)
    with pytest.raises(EngineError, match=message):
        checks.run(checks.generate, folder, drafts=1)


def test_missing_tensor_in_a_checkpoint_without_headers(copy_of):
    folder = copy_of("longcat")
    models.edit_tensors(folder, drop("mtp.*up_proj"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(EngineError, match=r"InputError: .*mlp\.up_proj\.weight is missing"):
        checks.run(checks.generate, folder, drafts=1)


def generate_and_list_tensors(llm):
    return checks.generate(llm, checks.PROMPTS[3:4]), llm.collective_rpc(checks.drafter_tensors)[0]


def fp8_copy(copy_of, name, chosen, ignored=()):
    """Routed experts stay BF16, since vLLM's FP8 ones need AMX on a CPU."""
    whole_blocks = {"num_key_value_heads": 4, "shared_expert_intermediate_size": 128}
    folder = copy_of(name, **whole_blocks if name == "qwen3_next" else {})
    experts = [f"{stack}.layers.{i}.mlp.experts" for stack in ("model", "mtp") for i in (0, 1)]
    mtp_models.to_block_fp8(
        folder, lambda n: re.search(chosen, n) and ".experts." not in n, [*experts, *ignored]
    )
    return folder


@pytest.mark.parametrize(
    ("name", "chosen", "ignored", "disabled", "fp8_layers"),
    [
        ("longcat", "_proj", [], None, 6),
        ("longcat", r"(?<!eh)_proj", [f"{LAYER}.eh_proj"], None, 5),
        ("longcat", r"^model\.layers.*_proj", [], ["mtp"], 0),
        (
            "qwen3_next",
            "_proj(?!_ba)",
            ["mtp.fc", "model.layers.0.linear_attn.in_proj_ba"],
            None,
            4,
        ),
    ],
    ids=["all", "eh_proj ignored", "disable_quant_module", "fc ignored"],
)
@pytest.mark.v0_30
def test_block_fp8(copy_of, name, chosen, ignored, disabled, fp8_layers):
    folder = fp8_copy(copy_of, name, chosen, ignored)
    models.edit_config(folder, disable_quant_module=disabled)
    outcome, tensors = checks.run(
        generate_and_list_tensors, folder, drafts=2, dtype="bfloat16", worker_cls=WORKER
    )
    checks.assert_right_draft(outcome.draft, Reference(folder))
    # With AMX, latent attention keeps `kv_b_proj` in a form of its own.
    dtypes = [dtype for key, (dtype, _) in tensors.items() if "kv_b_proj" not in key]
    assert dtypes.count("torch.float8_e4m3fn") == fp8_layers


@pytest.mark.v0_30
def test_an_int8_drafter_beside_a_model_on_vllms_own_fp8(copy_of):
    ignored = ["mtp.fc", "model.layers.0.linear_attn.in_proj_ba"]
    folder = fp8_copy(copy_of, "qwen3_next", "_proj(?!_ba)", ignored)
    options = {"hf_overrides": {"ext_ascend": {"draft_weights": "int8"}}, "worker_cls": WORKER}
    outcome, tensors = checks.run(
        generate_and_list_tensors, folder, drafts=2, dtype="bfloat16", **options
    )
    checks.assert_right_draft(dataclasses.replace(outcome.draft, tolerance=0.2), Reference(folder))
    dtypes = {dtype for dtype, _ in tensors.values()}
    assert "torch.int8" in dtypes
    assert "torch.float8_e4m3fn" not in dtypes


@pytest.mark.parametrize(
    ("chosen", "ignored", "message"),
    [
        (r"(?<!eh)_proj", [], "no scales for the drafter's .*eh_proj"),
        ("_proj", [f"{LAYER}.eh_proj"], "eh_proj.weight_scale_inv .* is surplus or misshapen"),
    ],
)
@pytest.mark.v0_30
def test_block_fp8_that_its_config_misdescribes(copy_of, chosen, ignored, message):
    folder = fp8_copy(copy_of, "longcat", chosen, ignored)
    with pytest.raises(EngineError, match=message):
        checks.run(checks.generate, folder, drafts=1, dtype="bfloat16", worker_cls=WORKER)
