"""`w8a8`, on models whose inputs have been given the huge channels of real ones."""

import pytest
import torch

from tests.quantizer.families import decoded, load, read_config
from tests.support import models, oracle
from tests.support.engine import PROMPTS, WITHOUT_PLUGIN, EngineError, next_logprobs, run_engine

IDS = torch.tensor([PROMPTS[2]])
OPTIONS = ("--scheme", "w8a8", "--calibration-tokens", 128)
HUGE = 128


def with_outliers(tensors, offset=0):
    """The model computes the same, but three kinds of input have a huge channel."""
    for name, tensor in tensors.items():
        if name.endswith("input_layernorm.weight"):
            tensor[3] = (tensor[3].float() + offset) * HUGE - offset
        elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            tensor[:, 3] /= HUGE
        if name.endswith(("up_proj.weight", "up_proj.bias", "w3.weight")) or ".v_proj." in name:
            tensor[5] *= HUGE
        elif name.endswith(("down_proj.weight", "w2.weight")):
            tensor[:, 5] /= HUGE
        elif name.endswith("o_proj.weight"):  # Each head that shares the first values.
            values = len(tensors[name.replace("o_proj", "v_proj")])
            tensor[:, 5 : 32 * tensor.shape[1] // values : 32] /= HUGE


def halve_the_experts(tensors):
    """At full size, int8 weights alone have an error of 0.026, with no outlier at all."""
    for name in [name for name in tensors if name.endswith("w2.weight")]:
        tensors[name] /= 2


class Int8Inputs(torch.overrides.TorchFunctionMode):
    """As a stock engine rounds them: one scale a token, and no rotation."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function is torch.nn.functional.linear and 4 < len(args[1]) < models.VOCAB + 100:
            steps = args[0].abs().amax(-1, keepdim=True) / 127
            args = (args[0] / steps).round() * steps, *args[1:]
        return function(*args, **kwargs or {})


def error(folder, right, rounding=Int8Inputs):
    model = load(folder, decoded(folder), experts_implementation="eager")
    with rounding():
        return float((model(IDS).logits - right).norm() / right.norm())


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.parametrize(("name", "offset"), [("llama", 0), ("mixtral", 0), ("gemma2", 1)])
def test_it_keeps_the_function_and_makes_inputs_fit(
    cli, tmp_path, dense, out, monkeypatch, name, offset, in_bfloat16
):
    """An accelerator computes in the checkpoint's dtype."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: in_bfloat16)
    source = dense(name)
    if name == "mixtral":  # Any rounding would flip some of a random router's choices.
        models.edit_config(source, num_experts_per_tok=read_config(source)["num_local_experts"])
        models.edit_tensors(source, halve_the_experts)
    models.edit_tensors(source, lambda tensors: with_outliers(tensors, offset))
    cli("quantize", source, "-o", plain := tmp_path / "plain", *OPTIONS[:2], "--no-calibrate")
    report = cli("quantize", source, "-o", out, *OPTIONS)
    assert "(SmoothQuant)" in report
    assert "LoRA adapter" in report
    assert oracle.stored_tensors(out).keys() == oracle.stored_tensors(plain).keys()
    right = load(source)(IDS).logits
    assert error(out, right, torch.no_grad) < 0.03
    assert error(out, right) < min(0.05, error(plain, right) / 5)


def test_a_kept_layer_follows_its_norm(cli, dense, out):
    models.edit_tensors(
        source := dense("qwen3_next"),
        lambda t: t["model.layers.1.post_attention_layernorm.weight"][3].fill_(30),
    )
    cli("quantize", source, "-o", out, *OPTIONS, "--keep", "mlp.experts")
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    assert not oracle.stored_tensors(out)[name].equal(oracle.stored_tensors(source)[name])
    assert error(out, load(source)(IDS).logits, torch.no_grad) < 0.05


def test_inputs_that_nothing_can_smooth_stay_in_16_bits(cli, dense, out):
    """Phi's activation lies between its two projections, so the first cannot take a factor."""

    def spoil(tensors):
        tensors["model.layers.1.mlp.fc1.bias"][5] = 1000
        tensors["model.layers.1.mlp.fc2.weight"][:, 5] /= 1000

    models.edit_tensors(source := dense("phi"), spoil)
    assert "1 layers stay in 16 bits" in cli("quantize", source, "-o", out, *OPTIONS)
    assert "model.layers.1.mlp.fc2" in read_config(out)["quantization_config"]["ignore"]
    stored = oracle.stored_tensors(out)
    assert [stored[f"model.layers.{n}.mlp.fc2.weight"].dtype for n in (0, 1)] == [
        torch.int8,
        torch.bfloat16,
    ]


def test_stock_vllm_ascend_serves_it(cli, dense, out):
    models.edit_tensors(source := dense("untied_llama"), with_outliers)
    cli("quantize", source, "-o", out, *OPTIONS, "--keep", "1.mlp.down_proj")
    got = run_engine(next_logprobs, out, on="A2", env=WITHOUT_PLUGIN, dtype="bfloat16")
    expected = oracle.next_logits(source, PROMPTS).log_softmax(-1)
    torch.testing.assert_close(got, expected, atol=0.2, rtol=0)


def test_an_adapter_is_refused(cli, dense, out):
    cli("quantize", dense("llama"), "-o", out, *OPTIONS)
    with pytest.raises(EngineError, match="is smoothed, so a LoRA adapter"):
        run_engine(next_logprobs, out, enable_lora=True)
