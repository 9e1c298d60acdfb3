import json
import os
import shutil
import subprocess
import sysconfig
import venv

import pytest
import requests

from examples.server import serving
from tests.support.server import ENV, QUICK


@pytest.fixture
def bin_folder(tmp_path, monkeypatch):
    """An environment outside the checkout that sees vLLM, but not the plugin's source."""
    venv.create(tmp_path / "env", symlinks=True, with_pip=True)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "engine.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}/env/bin:{os.environ['PATH']}")
    return tmp_path / "env" / "bin"


def output(*command):
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_quantize_serve_and_doctor(source, clone, bin_folder, tiny, tmp_path):
    pip, command = bin_folder / "pip", bin_folder / "vllm-ext-ascend"
    package = f"git+file://{clone}"
    if source == "wheel":
        output(pip, "wheel", "--no-deps", clone)
        (package,) = tmp_path.glob("*.whl")
    output(pip, "install", "--no-deps", "--force-reinstall", package)
    shutil.rmtree(clone)
    output(
        command, "quantize", tiny("llama"), "-o", "model", "--scheme", "fp8_int4", "--no-calibrate"
    )
    kernels = json.loads(output(command, "doctor", "--json"))["kernels"]
    variants = {kernel["route"].split()[0] for kernel in kernels}
    assert variants & {"stream", "panel"}
    assert "portable" not in variants
    with serving([command, "serve", "model", "--choice", *QUICK], tmp_path / "log", ENV) as url:
        body = {"question": "Which?", "options": ["this", "that"]}
        assert requests.post(f"{url}/v1/choice", json=body, timeout=60).json()["options"]


def test_the_images_install_steps_add_only_the_plugin(clone, bin_folder):
    for arguments in ([], ["--tests"]):
        output(clone / "docker" / "install.sh", *arguments)
    added = output(bin_folder / "pip", "list", "--local", "--format=freeze").split()
    assert {line.partition("==")[0] for line in added} <= {"pip", "setuptools", "vllm-ext-ascend"}
    (package,) = bin_folder.parent.glob("lib/python*/site-packages/vllm_ext_ascend")
    diffs = [
        sorted(d.name for d in root.rglob("*.diff")) for root in (package, clone / package.name)
    ]
    assert diffs[0] == diffs[1] != []
    assert "patched" in output(bin_folder / "vllm-ext-ascend", "patch-cpu").lower()
