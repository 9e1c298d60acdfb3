"""compressed-tensors output, as other tools read it."""

import pytest
import torch
import transformers

from tests.quantizer import families
from tests.quantizer.families import decoded, load, read_config
from tests.support import models, oracle
from tests.support.engine import PROMPTS, WITHOUT_PLUGIN, next_logits, run_engine

IDS = torch.tensor([PROMPTS[1]])
PLAIN = "--no-calibrate"


def distance(ours, right):
    return float((ours.float() - right.float()).norm() / right.float().norm())


def schemes(folder):
    """Return the bits and the group size of each compressed module."""
    stored, found = oracle.stored_tensors(folder), {}
    for name in [n.removesuffix(".weight_shape") for n in stored if n.endswith("_shape")]:
        columns = int(stored[f"{name}.weight_shape"][1])
        words, groups = (stored[f"{name}.weight_{end}"].shape[1] for end in ("packed", "scale"))
        found[name] = 32 * words // columns, columns // groups
    return found


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        *(("llama", scheme) for scheme in ("w4a16", "w8a16", "w8a8")),
        *((name, "w4a16") for name in ("phi", "gemma3", "qwen3_5", "mixtral", "deepseek_v3")),
        ("qwen3_next", "w8a16"),
    ],
)
def test_transformers_loads_it(cli, dense, out, name, scheme):
    source = dense(name)
    assert "Transformers 5.14 cannot" not in cli(
        "quantize", source, "-o", out, "--scheme", scheme, PLAIN
    )
    tensors, original = decoded(out), load(source).state_dict()
    expected = load(out, tensors)
    for key, tensor in expected.state_dict().items():
        assert distance(tensor + 1e-9, original[key] + 1e-9) < (0.11 if "4" in scheme else 0.008)
    logits = load(out, dtype=torch.bfloat16)(IDS).logits
    assert distance(logits, expected(IDS).logits) < 0.05


@pytest.mark.parametrize(
    ("width", "options", "up", "down"),
    [
        (256, [], (4, 128), (4, 128)),
        (192, [], (4, 128), (4, 64)),
        (96, [], (4, 128), (4, 32)),
        (200, [], (4, 128), (8, 200)),
        (192, ["--group-size", 32], (4, 32), (4, 32)),
        (192, ["--group-size", 128], (4, 128), (8, 192)),
        (192, ["--scheme", "W8A16"], (8, 128), (8, 192)),
        (192, ["--scheme", "w8a16", "--group-size", 64], (8, 64), (8, 64)),
    ],
)
def test_group_sizes(cli, tmp_path, out, width, options, up, down):
    config = transformers.LlamaConfig(**models.SMALL | {"intermediate_size": width})
    models.save(transformers.LlamaForCausalLM, config, tmp_path / "in")
    cli("quantize", tmp_path / "in", "-o", out, "--scheme", "w4a16", PLAIN, *options)
    found = schemes(out)
    assert len(found) == 14
    assert [found[f"model.layers.1.mlp.{leaf}_proj"] for leaf in ("up", "down")] == [up, down]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--scheme", "w4a16", "--group-size", 48], "use 16, 32, 64, 128"),
        (["--scheme", "w4a16", "--group-size", 0], "use 16, 32, 64, 128"),
        (["--scheme", "w8a8", "--group-size", 64], "drop --group-size"),
        (["--scheme", "w4a8", "--group-size", 64], "drop --group-size"),
        (["--scheme", "fp8_int4", "--group-size", 64], "use --scheme w4a16"),
        (["--scheme", "w4a16", "--column", "text"], "--column needs --calibrate CORPUS"),
        (["--calibrate", "--no-calibrate"], "contradict each other"),
        (["--max-size", "1MB", "--no-calibrate"], "drop --no-calibrate"),
        (["--max-size", "1MB", "--scheme", "w8a8"], "cannot mix w8a8"),
        (
            ["--chip", "ascend 910B4", "--scheme", "w4a16"],
            "not fast on --chip A2; use --scheme w4a8",
        ),
        (["--chip", "310p", "--group-size", 64], "not fast on --chip 310P"),
        (["--device", "cpu"], "--device needs --calibrate"),
    ],
)
def test_options_that_cannot_work(cli, out, options, message):
    assert message in cli("quantize", "unread", "-o", out, *options, fails=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_experts_give_what_single_ones_give(cli, dense, out, tmp_path, transposed):
    source = dense("qwen3_next")
    if transposed:  # As in Qwen3-VL and Llama 4, but in no Qwen3-Next.
        models.edit_config(source, architectures=["New"])
    cli("quantize", source, "-o", out, "--scheme", "w4a16", PLAIN)
    models.edit_tensors(source, lambda tensors: families.fuse_experts(tensors, transposed))
    cli("quantize", source, "-o", tmp_path / "fused", "--scheme", "w4a16", PLAIN)
    torch.testing.assert_close(
        oracle.stored_tensors(tmp_path / "fused"), oracle.stored_tensors(out), rtol=0, atol=0
    )
    found = schemes(out)
    assert [found[name] for name in found if name.startswith("mtp.")] == [(4, 64)] * 12
    assert not [name for name in found if name.endswith(("gate", "in_proj_ba"))]


def test_granites_experts(cli, dense, out):
    source = dense("granite")
    report = cli("quantize", source, "-o", out, "--scheme", "w8a8", PLAIN)
    assert "24 × int8 per channel expert matrix" in report
    assert "Transformers 5.14 cannot" in report
    block, ours = "model.layers.1.block_sparse_moe", decoded(out)
    original = oracle.stored_tensors(source)
    expected = [*original[f"{block}.input_linear.weight"][3].chunk(2)]
    expected.append(original[f"{block}.output_linear.weight"][3])
    for leaf, matrix in zip(("gate", "up", "down"), expected, strict=True):
        assert distance(ours[f"{block}.experts.3.{leaf}_proj.weight"], matrix) < 0.008


def test_keep_takes_fused_projections_along(cli, dense, out):
    keep = ["--keep", "layers.0.self_attn.k_proj", "--keep", "1.block_sparse_moe.experts.2.w2"]
    cli("quantize", dense("mixtral"), "-o", out, "--scheme", "w4a16", PLAIN, *keep)
    found = [name.removeprefix("model.layers.") for name in schemes(out)]
    assert [name for name in found if name.startswith("0.self_attn")] == ["0.self_attn.o_proj"]
    assert [name[0] for name in found if "experts" in name] == ["0"] * 12


def test_the_advice_and_the_model_card(cli, dense, out, tmp_path):
    source = dense("mixtral")
    (source / "README.md").write_bytes(b"---\r\nlicense: mit\r\n---\r\n# Title \xff\r\n")
    report = cli("quantize", source, "-o", out, "--scheme", "fp8_int4", PLAIN)
    assert "82% of the weights stay dense" in report
    assert "--scheme w4a16" in report
    assert report.endswith(f"vllm-ext-ascend compare {source} {out} CORPUS\n")
    before, note, after = (out / "README.md").read_bytes().partition(b"\n> `mixtral`, quantized")
    assert note
    assert before == b"---\r\nlicense: mit\r\n---\r\n"
    assert b"`fp8_int4`" in after
    assert after.endswith(b"\n\n# Title \xff\r\n")
    assert "stay dense" not in cli(
        "quantize", source, "-o", tmp_path / "w4", "--scheme", "w4a16", PLAIN
    )
    assert "`w4a16`" in (tmp_path / "w4" / "README.md").read_text(errors="replace")
    assert read_config(tmp_path / "w4")["quantization_config"]["format"] == "pack-quantized"


@pytest.mark.parametrize(
    ("name", "scheme"), [("gemma3", "fp8_int4"), ("gemma3", "w4a16"), ("mistral", "w8a8")]
)
def test_vllm_serves_it(cli, dense, out, name, scheme):
    """Stock vLLM does, where `serve` finds that it has a kernel for this CPU."""
    cli("quantize", dense(name), "-o", out, "--scheme", scheme, PLAIN)
    if "--quantization ext_ascend" in cli("serve", out, "--dry-run"):
        options = {"quantization": "ext_ascend"}
    else:
        options = {} if scheme == "fp8_int4" else {"env": WITHOUT_PLUGIN}
    logits = run_engine(next_logits, out, dtype="bfloat16", **options)
    model = load(out, decoded(out))
    expected = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS])
    assert distance(logits, expected) < 0.05
