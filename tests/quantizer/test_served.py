"""`w4a8`, a budget's int8 embedding and the default, through the engines."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.ascend.checks import assert_graphs_ran, case, obey_graph_rules, on_devices
from tests.quantizer import families
from tests.quantizer.families import decoded, load, read_config
from tests.support import models, oracle, wemm
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import WITHOUT_PLUGIN, EngineError, run_engine
from vllm_ext_ascend.cli import main
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.layouts import layout_of
from vllm_ext_ascend.weights.scheme import INT8, Inputs, Scheme

W4A8 = ("--scheme", "w4a8", "--no-calibrate")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Linear layers and experts. Every token goes to every expert, so no rounding flips one."""
    root = tmp_path_factory.mktemp("w4a8")
    families.mixtral(root / "dense")
    models.edit_config(root / "dense", num_experts_per_tok=4)
    assert not main(["quantize", str(root / "dense"), "-o", str(root / "w4a8"), *W4A8])
    return root / "w4a8"


def test_an_int8_embedding_needs_no_budget(cli, dense, out, tmp_path):
    source = dense("llama")
    options = ["--scheme", "w4a16", "--no-calibrate", "--int8-embedding"]
    assert "needs the vllm-ext-ascend plugin" in cli("quantize", source, "-o", out, *options)
    assert oracle.stored_tensors(out)["model.embed_tokens.weight"].dtype == torch.int8
    assert_decodes_like(run_engine(decode, out), load(out, decoded(out)), 1e-3)
    both = [*options[2:], "--max-size", "1MB", "-o", tmp_path / "other"]
    assert "drop --int8-embedding" in cli("quantize", source, *both, fails=True)


def judged(llm):
    obey_graph_rules(llm)
    return decode(llm)


@pytest.mark.parametrize(
    ("on", "options"),
    [
        case("cpu"),
        case("A2", graphs=True, tensor_parallel_size=2, enable_expert_parallel=True),
        case("A3", dtype="bfloat16"),
        case("950"),
        *on_devices(graphs=True),
    ],
)
def test_w4a8_needs_no_flag(moe, capsys, on, options):
    result = run_engine(judged, moe, on=on, **options)
    assert_decodes_like(result, load(moe, decoded(moe)), 0.2)
    assert_graphs_ran(result, on, options)
    log = capsys.readouterr().out
    assert "failed its check" not in log
    if on in ("A2", "A3", "950"):
        assert log.count("w4a8 kernel") >= 2
        assert log.count("on vllm-ascend's W4A8 kernel") >= 2
        assert "npu_weight_quant_batchmatmul" not in result.activity["calls"]
    if on == "cuda":
        assert "rounded to" not in log
        assert "on vLLM's Humming kernel" in log


@pytest.mark.parametrize("on", ["cpu", "A2"])
def test_a_stock_engine_refuses_w4a8(moe, on):
    with pytest.raises(EngineError, match="the vllm-ext-ascend plugin"):
        run_engine(decode, moe, on=on, env=WITHOUT_PLUGIN)


def test_transformers_refuses_w4a8(moe):
    with pytest.raises(ValueError, match="the vllm-ext-ascend plugin"):
        load(moe)


def test_ranks_may_not_split_a_block(moe, capsys):
    with pytest.raises(EngineError):
        run_engine(decode, moe, on="A2", tensor_parallel_size=2)
    assert "block of 64; pass --enable-expert-parallel" in capsys.readouterr().out


def test_a_gpu_without_humming_holds_rotated_experts_unrotated():
    """vLLM's other kernels would take the codes and drop the rotation."""
    stored = Scheme(4, inputs=Inputs.INT8, rotation=64)
    assert Options("cuda", rotates_experts=False).experts(stored, 256, 128, torch.bfloat16) == INT8


def test_another_rotation_is_refused(moe):
    config = read_config(moe)["quantization_config"]
    config["transform_config"]["config_groups"]["hadamard_64"]["randomize"] = True
    with pytest.raises(InputError, match="no rotation that is read"):
        layout_of(config)


@pytest.mark.parametrize(
    ("width", "kind"), [(96, "2 × int8 per channel linear, for rotated"), (200, "linear: mean")]
)
def test_widths_that_w4a8_cannot_take_get_int8(cli, tmp_path, out, width, kind):
    config = transformers.LlamaConfig(**models.SMALL | {"intermediate_size": width})
    models.save(transformers.LlamaForCausalLM, config, source := tmp_path / "in")
    assert kind in cli("quantize", source, "-o", out, *W4A8)
    ours, name = decoded(out), "model.layers.1.mlp.down_proj.weight"
    original = load_file(source / "model.safetensors")[name].float()
    assert (ours[name] - original).norm() < 0.01 * original.norm()


@pytest.mark.parametrize("on", ["cpu", "A2"])
def test_a_budgets_mixture_with_a_tied_int8_embedding(cli, tiny, out, tmp_path, on):
    options = ["--max-size", "250KiB", "--chip", on, "--calibration-tokens", 32]
    report = cli("quantize", tiny("llama"), "-o", out, *options)
    assert all(
        kind in report for kind in ("int8 per channel embedding", "int4", "int8 per channel l")
    )
    model = load(out, decoded(out))
    if on == "A2":
        assert_decodes_like(run_engine(judged, out, on=on), model, 0.2)
        return
    cli("head", out, "-o", tmp_path / "head", "--labels", "A", "B")
    head = load_file(tmp_path / "head")
    torch.testing.assert_close(
        head["weight"].float(), model.lm_head.weight[head["token_ids"]], atol=0.002, rtol=0.01
    )
    labels = {"ext_ascend": {"labels": ["A", "B"]}}
    result = run_engine(decode, out, [[7, 8, 9, 10]], 1, hf_overrides=labels)
    assert_decodes_like(result, model, 0.01, head["token_ids"])


@pytest.mark.parametrize(("on", "kernel"), [("A2", "rotate-quant"), ("950", "weight-quant")])
def test_the_default_is_int8_and_suits_each_chip(cli, moe, out, capsys, on, kernel):
    source = moe.with_name("dense")
    report = cli("quantize", source, "-o", out)
    assert "24 × int8 per channel expert matrix:" in report
    assert "alibrated" not in report
    assert_decodes_like(run_engine(decode, out, on=on), load(source), 0.2)
    assert f"on the {kernel} kernel" in capsys.readouterr().out


def test_wemm_keeps_its_format(cli, tmp_path, out):
    wemm.save_dense(tmp_path / "dense")
    cli("quantize", tmp_path / "dense", "-o", out)
    assert read_config(out)["quantization_config"]["quant_method"] == "fp8_int4"
