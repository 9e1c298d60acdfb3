import importlib.util
import os

import pytest
import torch
from hypothesis import settings

from tests.support import gpu_engine, host, kinds, models
from tests.support.ascend import ALIASING_IS_AN_ERROR
from tests.support.host.install import install

pytest.register_assert_rewrite("tests.support.oracle", "tests.support.decoding")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")
for variable in ("VLLM_PLUGINS", "JEV_LINEAR_HEAD"):
    os.environ.pop(variable, None)
if host.is_needed() and not host.is_double():
    os.environ.update(host.environment())
    install()


def has_npu():
    return (
        importlib.util.find_spec("torch_npu")
        and importlib.import_module("torch_npu").npu.is_available()
    )


def pytest_configure():
    # Torch's own default depends on the variable CI. See docs/testing.md for Ascend's exception.
    os.environ[ALIASING_IS_AN_ERROR] = "0" if has_npu() else "1"


def pytest_terminal_summary(terminalreporter):
    if gpu_engine.is_double():
        terminalreporter.write_line("No GPU ran: the cuda tests had a test double of an H100.")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    needs = {
        "cuda": ("NVIDIA GPU", torch.cuda.is_available()),
        "npu": ("Ascend NPU", has_npu()),
        "v0_30": ("vLLM 0.30", any(v.version.startswith("0.30.") for v in host.vllm_builds())),
    }
    for item in items:
        if not item.get_closest_marker("engine"):
            item.add_marker("engine" if kinds.starts_vllm(item) else "unit")
        rehearsed = gpu_engine.is_double() and item.get_closest_marker("engine")
        for marker, (name, present) in needs.items():
            if item.get_closest_marker(marker) and not (
                present or (rehearsed and marker == "cuda")
            ):
                item.add_marker(pytest.mark.skip(reason=f"no {name} here"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return the folder of a small random model, built once: `tiny("llama", quantized=True)`."""
    root = tmp_path_factory.mktemp("models")

    def folder(name, quantized=False):
        dense, packed = root / name, root / f"{name}-fp8_int4"
        if not dense.exists():
            getattr(models, name)(dense)
        if quantized and not packed.exists():
            from vllm_ext_ascend.quantizer.convert import quantize

            quantize(str(dense), packed)
        return packed if quantized else dense

    return folder
