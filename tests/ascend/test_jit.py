"""Outside vllm-ascend's worker, nothing else turns the 310P's JIT off."""

import pytest
import torch

from tests.support import npu_double
from tests.support.ascend.graphs import Graph
from vllm_ext_ascend import WeMMEmbedding, ops
from vllm_ext_ascend.cli import _versions, main
from vllm_ext_ascend.diagnostics import survey
from vllm_ext_ascend.kernels.ascend import chips

CPU = torch.device("cpu")


@pytest.fixture
def double(monkeypatch):
    """A 310P whose tensors are the CPU's."""
    monkeypatch.setattr(chips, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: CPU)
    with npu_double.installed("310P") as double:
        assert double.jit
        yield double


def capture(*_):
    """A stand-in for `doctor`'s survey, which times graphs on a device."""
    graph = Graph()
    graph.capture_begin()
    graph.capture_end()
    return []


def test_doctor_can_capture_a_graph(double, monkeypatch):
    with pytest.raises(npu_double.Refused, match="under JIT"):
        capture()
    monkeypatch.setattr(survey, "survey", capture)
    monkeypatch.setattr(_versions, "installed", dict)
    assert main(["doctor"]) == 0
    assert double.npu.config.allow_internal_format, "or it would time W8A8 without NZ"


def test_calibration(double, tiny, tmp_path):
    (tmp_path / "corpus.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    options = ["--calibrate", str(tmp_path / "corpus.txt"), "-o", str(tmp_path / "model")]
    assert main(["quantize", str(tiny("llama")), *options]) == 0
    assert not double.jit


def test_wemm_without_vllm(double, dense):
    WeMMEmbedding.from_pretrained(dense, dtype="float16")
    assert not double.jit


def test_the_public_operators(double):
    ops.Backend(CPU)
    assert not double.jit


def test_other_chips_and_devices_are_left_alone(monkeypatch):
    with npu_double.installed("310P") as double:
        chips.turn_jit_off(CPU)
        assert double.jit
    monkeypatch.setattr(chips, "DEVICE_TYPE", "cpu")
    with npu_double.installed("A2") as double:
        double.npu.set_compile_mode(jit_compile=True)
        chips.turn_jit_off(CPU)
        assert double.jit
