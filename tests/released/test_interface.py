"""The first release's commands, flags, settings and names still work."""

import inspect
import json
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import vllm_ext_ascend
from tests.released import RELEASED
from tests.support import oracle
from vllm_ext_ascend import ops, settings
from vllm_ext_ascend.cli import main

ROOT = Path(__file__).parents[2]
DENSE, QUANTIZED = RELEASED / "dense", RELEASED / "quantized"


def assert_same_tensors(written, released):
    ours, theirs = load_file(written), load_file(released)
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, atol=0, rtol=0)


def test_quantize(cli, tmp_path):
    kept = "model.layers.0.mlp.down_proj.weight"
    options = ["--output", tmp_path / "out", "--revision", "main", "--keep", "down_proj"]
    cli(
        "quantize", DENSE, *options, "--scheme", "fp8_int4", "--no-calibrate"
    )  # As the changelog says.
    ours, theirs = (oracle.stored_tensors(folder) for folder in (tmp_path / "out", QUANTIZED))
    assert ours.pop(kept).dtype == torch.bfloat16
    layout = {n: (t.dtype, t.shape) for n, t in theirs.items() if not n.startswith(kept)}
    assert {name: (t.dtype, t.shape) for name, t in ours.items()} == layout


def test_head(cli, tmp_path):
    (tmp_path / "labels.txt").write_text("A\nB\nC\n")
    ways = {"a": ["--labels", *"ABC"], "b": ["--labels-file", tmp_path / "labels.txt"]}
    for name, labels in ways.items():
        cli("head", QUANTIZED, "-o", tmp_path / name, "--revision", "main", *labels)
        assert_same_tensors(tmp_path / name, RELEASED / "head.safetensors")


def test_draft_vocab(cli, tmp_path):
    cli("draft-vocab", DENSE, ROOT / "LICENSE", "--size", 100, "-o", tmp_path / "out")
    assert_same_tensors(tmp_path / "out", RELEASED / "draft_vocab.safetensors")


def test_serve(cli):
    overrides = json.dumps({"head_dtype": "float32"})
    line = cli("serve", QUANTIZED, "--choice", "--hf-overrides", overrides, "--dry-run", "-tp", 2)
    assert f"vllm serve {QUANTIZED} -tp 2" in line
    assert '{"head_dtype": "float32", "ext_ascend": {"labels": true}}' in line


@pytest.mark.parametrize(
    ("command", "flags"), [("doctor", ["--json", "--dtype", "float16"]), ("patch-cpu", [])]
)
def test_slow_commands_take_their_flags(monkeypatch, command, flags):
    monkeypatch.setattr(f"vllm_ext_ascend.cli.{command.replace('-', '_')}.run", lambda _: 7)
    assert main([command, *flags]) == 7


def test_settings(monkeypatch):
    asked = {"labels": ["A"], "draft_vocab": "draft_vocab.safetensors", "draft_head": "int4"}
    found = settings.parse(asked, str(RELEASED))
    assert (found.labels, found.draft_head) == (("A",), "int4")
    assert found.draft_vocab.samefile(RELEASED / "draft_vocab.safetensors")
    monkeypatch.setenv("JEV_LINEAR_HEAD", str(RELEASED / "head.safetensors"))
    found = settings.parse({"labels": True, "head": "head.safetensors"}, str(RELEASED))
    assert found.head.samefile(RELEASED / "head.safetensors")


def test_ops():
    stored, decoded = oracle.stored_tensors(QUANTIZED), oracle.decoded_tensors(QUANTIZED)
    up, table = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight"
    ids = torch.tensor([3, 200])
    x = ops.embedding(ids, stored[table].view(torch.uint8), stored[f"{table}_scale"], torch.float32)
    torch.testing.assert_close(x, decoded[table][ids])
    operands = x, stored[up], stored[f"{up}_scale"], None
    torch.testing.assert_close(ops.linear(*operands, int4=True), x @ decoded[up].T)
    torch.testing.assert_close(ops.backend_for(x.device).linear(*operands, True), x @ decoded[up].T)


def test_wemm_takes_its_arguments():
    model = vllm_ext_ascend.WeMMEmbedding
    options = [
        "dtype",
        "device_map",
        "revision",
        "attn_implementation",
        "torch_dtype",
        "trust_remote_code",
    ]
    assert {"model", *options} <= inspect.signature(model.from_pretrained).parameters.keys()
    assert [*inspect.signature(model.embedding).parameters][1:3] == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("name", ["ext_ascend", "jev_linear"])
def test_entry_points(name):
    (general,) = metadata.entry_points(group="vllm.general_plugins", name=name)
    (endpoint,) = metadata.entry_points(group="vllm.endpoint_plugins", name=name)
    assert general.load() is vllm_ext_ascend.register
    assert hasattr(endpoint.load(), "attach_router")


@pytest.mark.parametrize(
    ("target", "command"),
    {
        "setup": "scripts/setup_env.py .venv",
        "demo": "-m examples.demo",
        "test": ".venv/bin/pytest",
        "test-install": "pytest tests/install",
        "test-next": ".venv-next/bin/pytest",
        "lint": "ruff check",
        "bench": "-m benchmarks",
        "chart": "-m benchmarks.chart",
        "lock": "pip compile",
    }.items(),
)
def test_make_would_run_each_target(tmp_path, target, command):
    """From a fresh clone, where a missing prerequisite stops make. Nothing is run."""
    for name in ("Makefile", "setup.py", "scripts", "requirements"):
        (tmp_path / name).symlink_to(ROOT / name)
    assert command in subprocess.check_output(
        ["make", "--dry-run", target], cwd=tmp_path, text=True
    )
