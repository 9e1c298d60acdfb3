import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import save_file

from examples.server import COMMAND
from tests.cli.conftest import FP8_INT4
from tests.support import models, oracle

FP8, INT4 = torch.float8_e4m3fn, torch.uint8


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "source")


def test_output_and_report(cli, source, tmp_path):
    (source / "preprocessor_config.json").write_text("{}")
    (source / "pytorch_model.bin").write_text("a second copy of the weights")
    out = tmp_path / "new" / "out"
    report = cli("quantize", source, "-o", out, *FP8_INT4)
    assert {p.name for p in out.iterdir()} - {"README.md"} == {p.name for p in source.iterdir()} - {
        "pytorch_model.bin"
    }
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    config = json.loads((out / "config.json").read_text())
    declared = {"quant_method": "fp8_int4", "format_version": 1, "group_size": 16}
    assert config.pop("quantization_config") == declared
    assert config == json.loads((source / "config.json").read_text())
    stored, decoded = oracle.stored_tensors(out), oracle.decoded_tensors(out)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == stored.keys()
    errors = []
    for name, original in oracle.stored_tensors(source).items():
        if stored[name].dtype == INT4:
            errors.append(float((decoded[name] - original).norm() / original.float().norm()))
        elif stored[name].dtype == FP8:
            assert (decoded[name] - original).norm() < 0.03 * original.float().norm()
        else:
            assert original.ndim == 1
            assert torch.equal(stored[name], original)
    assert f"4 × int4 g16 linear: mean relative error {sum(errors) / 4:.4f}" in report


def save_matrices(folder, shapes, shards=1):
    folder.mkdir()
    (folder / "config.json").write_text('{"num_hidden_layers": 2}')
    for shard in range(shards):
        names = list(shapes)[shard::shards]
        tensors = {f"{n}.weight": torch.rand(shapes[n], dtype=torch.bfloat16) for n in names}
        save_file(tensors, folder / f"part-{shard}.safetensors")
    return folder


def test_which_matrix_gets_which_kind(cli, tmp_path):
    layer, kept = "model.layers.1", torch.bfloat16
    kinds = {
        f"{layer}.mlp.gate_proj": INT4,
        f"{layer}.mlp.shared_expert.up_proj": INT4,
        f"{layer}.mlp.odd_width": FP8,
        f"{layer}.mlp.down_proj": FP8,
        f"{layer}.linear_attn.in_proj_z": FP8,
        f"{layer}.self_attn.kv_b_proj": kept,
        f"{layer}.mlp.asked_for": kept,
        f"{layer}.mlp.experts.3.down_proj": kept,
        f"{layer}.mlp.gate": kept,
        f"{layer}.mlp.shared_expert_gate": kept,
        f"{layer}.mlp.router.classifier": kept,
        "model.layers.2.self_attn.q_proj": kept,
        "mtp.layers.0.self_attn.q_proj": kept,
        "model.mtp.embed_tokens": kept,
        "model.decoder.embed_positions": kept,
        "lm_head": kept,
    }
    source = save_matrices(tmp_path / "in", {n: (4, 24 if "odd" in n else 32) for n in kinds})
    cli("quantize", source, "-o", tmp_path / "out", "--keep", "asked_for", *FP8_INT4)
    stored = oracle.stored_tensors(tmp_path / "out")
    assert {name: stored[f"{name}.weight"].dtype for name in kinds} == kinds


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_head_is_dropped_only_if_it_is_a_copy(cli, source, tmp_path, factor):
    table = "model.embed_tokens.weight"
    models.edit_tensors(source, lambda t: t.update({"lm_head.weight": factor * t[table]}))
    cli("quantize", source, "-o", tmp_path / "out", *FP8_INT4)
    assert ("lm_head.weight" in oracle.stored_tensors(tmp_path / "out")) == (factor != 1)


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def poison(folder):
    name = "model.layers.1.mlp.up_proj.weight"
    models.edit_tensors(folder, lambda tensors: tensors[name][3, 3].fill_(torch.nan))


def list_a_ghost(folder):
    path = folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"]["ghost.weight"] = first_shard(folder).name
    path.write_text(json.dumps(index))


DAMAGE = {
    "model.layers.1.mlp.up_proj.weight holds NaN": poison,
    "ghost.weight is missing": list_a_ghost,
    "is truncated": lambda f: first_shard(f).write_bytes(first_shard(f).read_bytes()[:-9]),
    ".safetensors is missing": lambda folder: first_shard(folder).unlink(),
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "already quantized": lambda f: models.edit_config(f, quantization_config={"bits": 4}),
    "is not a folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_source_leaves_nothing(cli, source, tmp_path, message):
    DAMAGE[message](source)
    assert message in cli("quantize", source, "-o", tmp_path / "out", fails=True)
    assert {path.name for path in tmp_path.iterdir()} <= {"source"}


def test_quantized_source_with_no_quantization_config(cli, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama", quantized=True), tmp_path / "source")
    models.edit_config(folder, quantization_config=None)
    assert "already quantized" in cli("quantize", folder, "-o", tmp_path / "out", fails=True)


def test_keep_must_match(cli, source, tmp_path):
    error = cli("quantize", source, "-o", tmp_path / "out", "--keep", "typo", fails=True)
    assert "--keep typo matches no matrix" in error


def test_it_never_overwrites(cli, source):
    before = {path: path.read_bytes() for path in source.iterdir()}
    assert "already exists" in cli("quantize", source, "-o", source, fails=True)
    assert {path: path.read_bytes() for path in source.iterdir()} == before


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Six shards of 32 MiB."""
    shapes = {f"block.{n}.down_proj": (1024, 4096) for n in range(24)}
    return save_matrices(tmp_path_factory.mktemp("large") / "in", shapes, shards=6)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_checkpoint(large, tmp_path, how):
    process = subprocess.Popen([COMMAND, "quantize", large, "-o", tmp_path / "out", *FP8_INT4])
    while process.poll() is None and not list(tmp_path.glob(".*/out/*.safetensors")):
        time.sleep(0.005)
    process.send_signal(how)
    assert process.wait() != 0
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.rglob("config.json"))
    assert how == signal.SIGKILL or not list(tmp_path.iterdir())


def test_memory_does_not_grow_with_the_number_of_shards(large, tmp_path):
    code = """if True:
        import pathlib, re, sys
        from vllm_ext_ascend.quantizer.convert import quantize
        for source in map(pathlib.Path, sys.argv[2:]):
            quantize(str(source), pathlib.Path(sys.argv[1], f"{source.name}-out"))
            print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    small = save_matrices(tmp_path / "small", {"block.0.down_proj": (64, 4096)})
    peaks = subprocess.check_output([sys.executable, "-c", code, tmp_path, small, large]).split()
    assert int(peaks[1]) - int(peaks[0]) < 2 * 32 * 1024
