"""Experts with biases and alternating rows, from dense and MXFP4 stacks, on each path."""

import pytest
import torch
from scipy.linalg import hadamard

from tests.ascend.checks import assert_graphs_ran, case
from tests.families.flagships import worst_error
from tests.families.published import gpt_oss
from tests.layers.test_int8_setting import EXPERT_RANKS, TWO_RANKS
from tests.support import layouts, models, oracle
from tests.support.decoding import decode
from tests.support.engine import EngineError, run_engine
from vllm_ext_ascend.weights.rotation import rotation_matrix

MOST_ERROR = 0.05
SINKS_ON_A_CPU = pytest.mark.v0_30


def weights(setting):
    return {"hf_overrides": {"ext_ascend": {"weights": setting}}, "dtype": "bfloat16"}


def error(decoded, twin):
    return worst_error(decoded, oracle.transformers_model(twin))


@pytest.mark.parametrize(
    ("on", "options"),
    [
        case("A2", graphs=True),
        case("A2", **TWO_RANKS, dtype="float16"),
        case("950"),
        pytest.param("cpu", {"quantization": "ext_ascend"} | EXPERT_RANKS, marks=SINKS_ON_A_CPU),
    ],
)
def test_as_published(tmp_path, on, options):
    gpt_oss.save(folder := tmp_path / "model")
    decoded = run_engine(decode, folder, on=on, **{"dtype": "bfloat16"} | options)
    assert error(decoded, layouts.decoded(folder)) < MOST_ERROR
    assert_graphs_ran(decoded, on, options)


@pytest.mark.parametrize(
    ("on", "options"),
    [case("A3", **EXPERT_RANKS), pytest.param("cpu", TWO_RANKS, marks=SINKS_ON_A_CPU)],
)
def test_dense_as_int8(tmp_path, capsys, on, options):
    gpt_oss.save_dense(tmp_path)
    decoded = run_engine(decode, tmp_path, on=on, **weights("int8"), **options)
    assert error(decoded, tmp_path) < MOST_ERROR
    assert "experts.w13: dense" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("down_block", "kernel", "options"), [(64, "W4A8", {}), (32, "grouped", TWO_RANKS)]
)
def test_dense_as_int4(tmp_path, capsys, down_block, kernel, options):
    """Rotated, each row is int4 codes times a scale, so the right rounding loses nothing."""

    def plant(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            stack, block = tensors[name].mT.float(), down_block if "down" in name else 64
            codes = torch.randint(-7, 8, stack.shape).float().unflatten(2, (-1, block))
            codes[..., 0] = 7
            signs = rotation_matrix(block, 1)[:, 0].sign().float()
            values = (codes @ torch.tensor(hadamard(block)).float() * signs).flatten(2)
            sizes = stack.norm(dim=2, keepdim=True) / values.norm(dim=2, keepdim=True)
            tensors[name] = (values * sizes).mT.bfloat16()

    gpt_oss.save_dense(tmp_path)
    models.edit_tensors(tmp_path, plant)
    decoded = run_engine(decode, tmp_path, on="A2", **weights("int4"), **options)
    assert error(decoded, tmp_path) < MOST_ERROR
    held = [line for line in capsys.readouterr().out.splitlines() if "Layer mlp.experts.w2" in line]
    assert held and all("int4" in line and kernel in line for line in held)


def reloaded(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    return decode(llm)


def test_a_reload_brings_new_biases(tmp_path):
    def negate(tensors):
        tensors.update({n: -t for n, t in tensors.items() if n.endswith("_proj_bias")})

    gpt_oss.save(old := tmp_path / "old")
    gpt_oss.save(new := tmp_path / "new")
    models.edit_tensors(old, negate)
    decoded = run_engine(reloaded, old, new, on="A2", dtype="bfloat16")
    assert error(decoded, layouts.decoded(new)) < MOST_ERROR


@pytest.mark.parametrize(
    ("dropped", "options", "message"),
    [
        ("down_proj_bias", {}, "w2_bias is missing"),
        ("down_proj_scales", {}, "down_proj.weight_scale is missing"),
        (None, {"enable_lora": True}, "have biases, which .* drop --enable-lora"),
    ],
)
def test_what_would_lose_a_tensor_is_refused(tmp_path, dropped, options, message):
    gpt_oss.save(folder := tmp_path / "model")
    models.edit_tensors(folder, lambda t: t.pop(f"model.layers.1.mlp.experts.{dropped}", None))
    with pytest.raises(EngineError, match=message):
        run_engine(decode, folder, on="A2", **options)
