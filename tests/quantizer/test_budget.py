"""`--max-size`, `--chip` and `--dry-run`."""

import argparse
import re

import pytest
import torch

from tests.quantizer.families import decoded, load, read_config
from tests.support import models, oracle
from vllm_ext_ascend.quantizer import sensitivity
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.recipe import byte_count
from vllm_ext_ascend.quantizer.skeleton import Skeleton
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.weights.scheme import Scheme


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text("The quick brown fox jumps over a lazy dog. " * 12)
    return "--calibrate", path


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def bits(folder, module):
    stored = oracle.stored_tensors(folder)
    if (packed := stored.get(f"{module}.weight_packed")) is None:
        return 8 * stored[f"{module}.weight"].element_size()
    return 32 * packed.shape[1] // int(stored[f"{module}.weight_shape"][1])


@pytest.mark.parametrize(
    ("text", "count"),
    [("120MiB", 120 * 2**20), (" 4.5 gb ", 4.5e9), ("1.5G", 1.5e9), ("2gi", 2**31), ("900B", 900)],
)
def test_sizes_as_users_write_them(text, count):
    assert byte_count(text) == count


@pytest.mark.parametrize("text", ["120", "", "0MB", "-1GB", "1,5GB", "3 bits", "nanGB"])
def test_what_is_no_size(text):
    with pytest.raises(argparse.ArgumentTypeError):
        byte_count(text)


def test_sensitivity_predicts_the_divergence(dense, tmp_path):
    folder, target = dense("llama"), Target(Scheme(4, 32), torch.bfloat16)
    source, model = Source(str(folder)), load(folder)
    ids = torch.randint(300, (16, 64), generator=torch.Generator().manual_seed(0))
    options = {matrix: [target] for matrix in source.matrices}
    skeleton = Skeleton(source, torch.device("cpu"))
    costs = sensitivity.measure(skeleton, ids.tolist(), options, tmp_path)
    assert all(parameter.is_meta for parameter in skeleton.layers.parameters())
    right = model(ids).logits.log_softmax(-1)
    for matrix in source.matrices:
        weight = model.get_parameter(matrix.tensor)
        original = weight.clone()
        steps = original.unflatten(1, (-1, 32)).abs().amax(-1).repeat_interleave(32, 1) / 7.5
        weight.copy_((original / steps).round() * steps)
        kl = (right.exp() * (right - model(ids).logits.log_softmax(-1))).sum(-1).mean()
        weight.copy_(original)
        calibrated = kl * (1 if matrix.is_table else 0.4)
        assert costs[matrix, target] == pytest.approx(float(calibrated), rel=0.4), matrix.module


@pytest.mark.parametrize(("name", "budget"), [("llama", 260), ("llama", 480), ("mixtral", 660)])
def test_a_budget_is_filled(cli, dense, out, text, name, budget):
    source = dense(name)
    cli("quantize", source, "-o", out, "--max-size", f"{budget}KiB", *text)
    assert 0.95 * budget <= size(out) / 1024 <= budget
    for layer in ("model.layers.0", "model.layers.1"):
        assert len({bits(out, f"{layer}.self_attn.{leaf}_proj") for leaf in "qkv"}) == 1
        if name == "mixtral":
            experts = (f"{layer}.block_sparse_moe.experts.{n}.w{m}" for n in (0, 3) for m in (1, 2))
            assert len({bits(out, expert) for expert in experts}) == 1
    ids = torch.arange(10, 50)[None]
    right = load(source)(ids).logits
    assert (load(out, decoded(out))(ids).logits - right).norm() < 0.3 * right.norm()


@pytest.mark.parametrize("faint", [0, 1])
def test_the_bits_go_where_they_matter(cli, dense, out, text, monkeypatch, faint):
    """Once in BF16, as on an accelerator."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bool(faint))
    name = f"model.layers.{faint}.mlp.down_proj.weight"
    models.edit_tensors(source := dense("untied_llama"), lambda tensors: tensors[name].mul_(0.01))
    report = cli("quantize", source, "-o", out, "--max-size", "400KiB", "--keep", "embed", *text)
    found = [bits(out, f"model.layers.{n}.mlp.up_proj") for n in (faint, 1 - faint)]
    assert found == [4, 8]
    assert "plugin" not in report
    load(out, dtype=torch.bfloat16)


def test_the_least_size_is_named_and_can_be_met(cli, dense, out, text):
    options = ["quantize", dense("llama"), "-o", out, *text, "--max-size"]
    least = re.search(r"least size is (\S+ KiB)", cli(*options, "100KiB", fails=True))[1]
    assert "serve it as it is" in cli(*options, "1GB", fails=True)
    assert "needs the vllm-ext-ascend plugin for its int8 embedding" in cli(*options, least)
    assert 0.97 * byte_count(least) < size(out) <= byte_count(least)
    assert bits(out, "model.embed_tokens") == 8


def test_a_dry_run_gives_the_plan_and_writes_nothing(cli, dense, out, text):
    options = [
        "quantize",
        dense("mixtral"),
        "-o",
        out,
        "--max-size",
        "660KiB",
        "--chip",
        "a2",
        *text,
    ]
    plan = cli(*options, "--dry-run")
    assert not [path for path in out.parent.iterdir() if "out" in path.name]
    assert "On A2: vllm-ascend's W4A8 kernel" in plan
    assert "On cuda" not in plan
    kinds = r"(\d+ × int\d[^:\n]*?)(?::|, [\d.]+ KiB)"
    assert sorted(re.findall(kinds, cli(*options))) == sorted(re.findall(kinds, plan))
    assert size(out) == pytest.approx(byte_count(re.search(r"take (\S+ KiB)", plan)[1]), rel=0.02)
    assert "transform_config" in read_config(out)["quantization_config"]


def test_a_dry_run_of_the_default_names_each_chips_kernel(cli, dense):
    plan = cli("quantize", dense("llama"), "--dry-run")
    assert "model.layers.N.mlp.down_proj for N = 0-1" in plan
    assert "On A3: the rotate-quant kernel, once converted to rotated int8" in plan
    assert "On 950: the weight-quant kernel\n" in plan
    plan = cli("quantize", dense("untied_llama"), "--dry-run", "--scheme", "w8a8", "--no-calibrate")
    assert "On A2: a kernel of vllm-ascend, which loads it\n" in plan
    assert "-o DIR" in cli("quantize", "unread", fails=True)
