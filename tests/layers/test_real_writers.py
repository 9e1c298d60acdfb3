"""Checkpoints that llm-compressor, AutoRound, GPTQModel and ModelOpt wrote, against their values.

The scripts beside them in tests/data made both the files and the oracles.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.engine import next_logprobs, run_engine
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Checkpoint
from vllm_ext_ascend.weights.conversion import decoded
from vllm_ext_ascend.weights.layouts import layout_of

DATA = Path(__file__).parents[1] / "data"
OUT, DOWN = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"
# The schemes that each checkpoint holds, and the relative rounding in its oracle's weights.
BF16, FP16, FP32 = 2**-8, 2**-11, 2**-20
SYMMETRIC = {"int4 g64", "int4 g32"}
ASYMMETRIC = {f"{scheme} with zero points" for scheme in SYMMETRIC}
CHECKPOINTS = {
    "llm_compressor/fp8_block": ({"FP8 per channel", "FP8 g32"}, BF16),
    "llm_compressor/fp8_dynamic": ({"FP8 per channel"}, BF16),
    "llm_compressor/nvfp4": ({"FP4 g16"}, BF16),
    "llm_compressor/mxfp4": ({"FP4 g32"}, FP32),
    "llm_compressor/w4a8": ({"int4 per channel"}, BF16),
    "llm_compressor/w4afp8": ({"int4 per channel"}, BF16),
    "modelopt/nvfp4": ({"FP4 g16"}, FP32),
    "modelopt/mxfp8": ({"FP8 g32"}, FP32),
    "modelopt/mixed": ({"FP8 g32", "FP4 g16"}, FP32),
    "modelopt/fp8_block": ({"FP8 per channel", "FP8 g32"}, FP32),
    "gptqmodel/reordered": ({"int4 g32 with zero points"}, FP16),
    "gptqmodel/dynamic": ({"int4 g32", "int8 g32"}, FP16),
    "auto_round/gptq": ({*SYMMETRIC, "int8 g32"}, FP16),
    "auto_round/model_free": ({*SYMMETRIC, "int8 g32"}, FP16),
    "auto_round/plain": ({*ASYMMETRIC, "int8 g32"}, FP16),
    "auto_round/awq": ({*ASYMMETRIC, "int4 per channel with zero points"}, FP16),
}


def declared(name):
    return json.loads((DATA / name / "config.json").read_text())["quantization_config"]


def recorded(name):
    with np.load(DATA / name / "oracle.npz") as arrays:
        return {key: torch.from_numpy(arrays[key]) for key in arrays}


def assert_reads(name, config):
    schemes, rounding = CHECKPOINTS[name]
    layout, checkpoint, oracle = layout_of(config), Checkpoint(str(DATA / name)), recorded(name)
    modules = layout.read(checkpoint.headers())
    dense = {OUT} if "auto_round" in name or "gptqmodel/dynamic" in name else set()
    dense |= {OUT, DOWN} if "/w4a" in name else set()
    assert set(modules) == {key for key in oracle if key.endswith("_proj")} - dense
    assert {str(module.scheme) for module in modules.values()} == schemes
    for key, module in modules.items():
        parts = {}
        for leaf in module.leaves:
            stored = checkpoint.read(f"{key}.{leaf}")
            layout.check(module, leaf, stored)
            parts[leaf] = layout.convert(module, leaf, stored)
        values = decoded(module, parts).double()
        errors = values @ oracle["signs"][: module.columns].double() - oracle[key]
        assert (errors.abs() <= 3 * rounding * values.norm(dim=1, keepdim=True)).all(), key


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_module_has_the_tools_values(name):
    assert_reads(name, declared(name))


def test_modelopts_own_config_file_says_the_same():
    name = "modelopt/nvfp4"
    assert_reads(name, json.loads((DATA / name / "hf_quant_config.json").read_text()))


def test_auto_rounds_entry_for_one_module_is_no_pattern_for_another():
    name = "auto_round/gptq"
    config, headers = declared(name), Checkpoint(str(DATA / name)).headers()
    # A dense router and a quantized module, whose names begin those of two others.
    router, shorter = "model.layers.0.mlp.gate", "model.layers.0.mlp.up"
    headers |= {key.replace(DOWN, shorter): value for key, value in headers.items()}
    extra = {router: {"bits": 16}, shorter: {"bits": 8}, DOWN: {"bits": 8}}
    extra["(gate|up)_proj"] = {"group_size": 64}
    modules = layout_of(config | {"extra_config": extra}).read(headers)
    names = (shorter, f"{shorter}_proj", f"{router}_proj")
    assert [modules[key].scheme.bits for key in names] == [8, 4, 4]


@pytest.mark.parametrize(("name", "on"), [("llm_compressor/w4a8", "A2"), ("modelopt/mixed", "cpu")])
def test_what_neither_host_loads_is_served_with_no_flag(name, on):
    oracle = recorded(name)
    prompts = oracle["prompts"].tolist()
    result = run_engine(next_logprobs, DATA / name, prompts, on=on, skip_tokenizer_init=True)
    torch.testing.assert_close(result, oracle["logits"].log_softmax(-1), atol=0.03, rtol=0)


def test_an_a2_serves_auto_round_with_no_flag(capsys):
    name = "auto_round/plain"
    oracle = recorded(name)
    prompts = oracle["prompts"].tolist()
    result = run_engine(next_logprobs, DATA / name, prompts, on="A2", skip_tokenizer_init=True)
    torch.testing.assert_close(result, oracle["logits"].log_softmax(-1), atol=0.03, rtol=0)
    log = capsys.readouterr().out
    assert "Layer mlp.gate_up_proj: int4 g64 with zero points" in log
    assert "Layer mlp.down_proj: int8 g32" in log
    assert "failed its check" not in log


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 2}, "has 2 bits, but kernels take 4 or 8"),
        ({"extra_config": {DOWN: {"bits": 2}}}, "has 2 bits, but kernels take 4 or 8"),
        ({"data_type": "mx_fp"}, "has mx_fp weights .* only integers"),
        ({"extra_config": {DOWN: {"data_type": "nv_fp"}}}, "has nv_fp weights .* only integers"),
        ({"packing_format": "auto_round:mlx"}, "packing_format auto_round:mlx, but only"),
        ({"rotation_config": {"block_size": 32}}, "has a rotation_config, which is not read"),
        ({"spinquant_config": {"r4": True}}, "has a spinquant_config, which is not read"),
    ],
    ids=["bits", "a layer's bits", "type", "a layer's type", "packing", "rotation", "spinquant"],
)
def test_what_auto_round_can_write_and_no_kernel_takes_is_refused(changes, message):
    name = "auto_round/gptq"
    config, headers = declared(name), Checkpoint(str(DATA / name)).headers()
    extra = config["extra_config"] | changes.get("extra_config", {})
    with pytest.raises(InputError, match=message):
        layout_of(config | changes | {"extra_config": extra}).read(headers)
