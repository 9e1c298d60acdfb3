import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from packaging.specifiers import SpecifierSet

from tests.kernels.cases import using
from tests.support import npu_double
from vllm_ext_ascend.cli import _versions, main
from vllm_ext_ascend.diagnostics import survey, timing
from vllm_ext_ascend.kernels import ascend
from vllm_ext_ascend.kernels.reference import Reference

COMMAND = [Path(sys.executable).with_name("vllm-ext-ascend"), "doctor"]
CPU = torch.device("cpu")
ASCEND = {
    "torch": "2.10.0+cpu",
    "torch-npu": "2.10.0.post7",
    "vllm": "0.30.0+empty",
    "vllm-ascend": "0.30.0rc2",
}


def test_a_healthy_machine():
    done = subprocess.run([*COMMAND, "--json"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["problems"]) == (0, [])
    assert torch.__version__.startswith(report["versions"]["torch"])
    assert report["features"]["Compressed weights"] is None
    assert {found["kernel"] for found in report["kernels"]} == set(survey.FORMATS)
    for found in report["kernels"]:
        assert 0 < found["error"] < (0.1 if "A8" in found["kernel"] else 2**-6)
    for tokens, name in report["fastest"].items():
        speeds = {f["kernel"]: f["speed"] for f in report["kernels"] if str(f["tokens"]) == tokens}
        assert (speeds | {"dense": 1})[name] == max(1, *speeds.values())
    assert list(report["fastest"]) == ["1", "16", "128"]


def test_a_torch_that_does_not_import(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libhccl.so: no such file')")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.getenv('PYTHONPATH', '')}"}
    done = subprocess.run(COMMAND, capture_output=True, text=True, env=env)
    assert done.returncode == 1
    assert "FAILED: the checks stopped at ImportError: libhccl.so" in done.stdout
    assert "transformers" in done.stdout


@pytest.fixture
def examine(monkeypatch, capsys):
    """Run the command on the CPU, with given kernels and a small matrix."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(_versions, "installed", dict)
    monkeypatch.setattr(timing, "POOL_BYTES", 1)
    sizes = {"ROWS": 64, "COLUMNS": 1024, "EXPERTS": 4, "PICKS": 2, "HIDDEN": 256, "INNER": 128}
    for name, value in (sizes | {"_TURN_SECONDS": 0}).items():
        monkeypatch.setattr(survey, name, value)

    def run(kinds, *options, problem=None):
        with using(kinds, problem):
            status = main(["doctor", *options])
        return status, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


def test_a_wrong_kernel_fails(examine):
    class Wrong(Reference):
        name = "wrong"

        def apply(self, *operands):
            return -super().apply(*operands)

    status, lines = examine([Wrong])
    assert status == 1
    assert lines[-1].startswith("FAILED: the wrong kernel failed its check for ")
    assert any(line.startswith("int4 1 portable") for line in lines)


def test_missing_kernels_fail(examine):
    status, lines = examine([], problem="cannot run c++")
    assert (status, lines[-1]) == (1, "FAILED: no tuned kernels: cannot run c++")


@pytest.mark.parametrize(
    ("chip", "names"),
    [
        ("A2", ["weight-quant", "grouped", "quant", "expanded", "rotate-quant"]),
        ("950", ["weight-quant", "paired", "quant", "weight-quant", "matmul + quant"]),
        ("310P", ["expanded", "expanded", "weight-quant", "expanded", "matmul + weight-quant"]),
    ],
)
def test_each_format_is_listed_with_its_ascend_kernel(examine, chip, names):
    with npu_double.installed(chip):
        status, lines = examine(ascend.kernels(CPU), "--dtype", "float16")
    assert status == 0
    for form, name in zip(("int4 g128", "int4", "W8A8", "FP8", "rotated W8A8"), names, strict=True):
        assert any(line.startswith(f"{form} 1 {name} ") for line in lines)
    assert sum(line.startswith("Fastest at") for line in lines) == 3


def test_an_a2_is_timed_on_the_storage_that_serves(examine, monkeypatch):
    monkeypatch.setattr(timing, "POOL_BYTES", 2**20)
    with npu_double.installed("A2") as npu:
        status, lines = examine(ascend.kernels(CPU))
    assert status == 0
    assert set(npu.formats) == {npu_double.NZ}
    assert "npu_grouped_matmul_swiglu_quant" in npu.calls
    rows = [f"block {block} 16 rotate-quant" for block in (128, 256, 512, 1024)]
    rows += [f"{kind} experts 16 vllm-ascend's" for kind in ("W8A8", "int8", "int4")]
    assert all(any(line.startswith(row) and line[-1] == "×" for line in lines) for row in rows)


@pytest.mark.parametrize(
    ("versions", "device", "misfit"),
    [
        (ASCEND, "npu", None),
        ({"torch": "2.10.0a0+nv", "triton": "3.6.0"}, "cuda", None),
        (ASCEND | {"torch": "2.13.0"}, "npu", "install torch-npu 2.13.0"),
        (ASCEND | {"vllm-ascend": "0.35.0rc1"}, "npu", "install vllm-ascend 0.30"),
        (ASCEND, "cpu", "finds no NPU"),
        ({"vllm": "0.30.0"}, "npu", "without vllm-ascend"),
        ({"vllm": "0.30.0"}, "cpu", "check the driver"),
        ({"vllm": "0.29.1"}, "cuda", "vllm 0.29.1 is not supported"),
        ({"triton": "3.2.0"}, "cuda", "install triton>=3.6"),
    ],
)
def test_versions(versions, device, misfit):
    found = list(_versions.misfits(versions, device))
    assert [misfit in line for line in found] == ([True] if misfit else [])


def test_the_supported_vllm_is_the_one_that_setup_names():
    setup = (Path(__file__).parents[2] / "setup.py").read_text()
    (named,) = map(SpecifierSet, re.findall(r'"cuda": \["vllm(.+)"\]', setup))
    for version in (f"0.{minor}.0" for minor in range(28, 38)):
        assert (version in named) == (not list(_versions.misfits({"vllm": version}, "cuda")))
