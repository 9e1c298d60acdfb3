import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from packaging.specifiers import SpecifierSet

from tests.support import npu_double
from vllm_ext_ascend import ops
from vllm_ext_ascend.cli import _versions, main
from vllm_ext_ascend.ops import npu, survey, timing
from vllm_ext_ascend.ops.backends import Backend
from vllm_ext_ascend.ops.formats import Form
from vllm_ext_ascend.ops.routes import PORTABLE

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
    assert {found["kernel"] for found in report["kernels"]} >= {"int4", "FP8", "FP8 embedding"}
    for found in report["kernels"]:
        assert 0 < found["error"] < 2**-6
        assert found["speed"] > 0


def test_a_torch_that_does_not_import(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libhccl.so: no such file')")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(COMMAND, capture_output=True, text=True, env=env)
    assert done.returncode == 1
    assert "FAILED: the checks stopped at ImportError: libhccl.so" in done.stdout
    assert "transformers" in done.stdout


@pytest.fixture
def examine(monkeypatch, capsys):
    """Run the command on the CPU, with given routes and a small matrix."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(_versions, "installed", dict)
    monkeypatch.setattr(timing, "POOL_BYTES", 1)
    for name, value in {"ROWS": 64, "COLUMNS": 128, "_TURN_SECONDS": 0}.items():
        monkeypatch.setattr(survey, name, value)

    def run(backend, *options):
        monkeypatch.setattr(ops, "backend_for", lambda _: backend)
        status = main(["doctor", *options])
        return status, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


def test_a_wrong_kernel_fails(examine):
    sound = PORTABLE[Form.INT4]
    wrong = dataclasses.replace(sound, name="fused", run=lambda *given: -sound.run(*given))
    status, lines = examine(Backend(CPU, [wrong]))
    assert status == 1
    assert lines[-1].startswith("FAILED: the int4 fused route failed its check: its error is")
    assert any(line.startswith("int4 1 portable") for line in lines)


def test_missing_kernels_fail(examine):
    status, lines = examine(Backend(CPU, problem="cannot run c++"))
    assert (status, lines[-1]) == (1, "FAILED: no tuned kernels: cannot run c++")


@pytest.mark.parametrize("chip", npu_double.SOC_VERSIONS)
def test_every_ascend_route_is_listed(examine, monkeypatch, chip):
    monkeypatch.setattr(survey, "_CPU_TOKENS", survey._DEVICE_TOKENS)
    with npu_double.installed(chip):
        routes = npu.routes(CPU)
        status, lines = examine(Backend(CPU, routes), "--dtype", "float16")
    assert status == 0
    for route in routes:
        assert any(line.startswith(route.form.value) and route.name in line for line in lines)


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
