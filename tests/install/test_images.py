"""The install steps of the container images."""

import os
import subprocess
import sysconfig
import venv

import pytest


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


def test_the_images_install_steps_add_only_the_plugin(clone, bin_folder):
    for arguments in ([], ["--tests"]):
        output(clone / "docker" / "install.sh", *arguments)
    added = output(bin_folder / "pip", "list", "--local", "--format=freeze").split()
    assert {line.partition("==")[0] for line in added} <= {"pip", "setuptools", "vllm-ext-ascend"}
    (package,) = bin_folder.parent.glob("lib/python*/site-packages/vllm_ext_ascend")
    diffs = [sorted(d.name for d in root.glob("patches/*.diff")) for root in (package, clone)]
    assert diffs[0] == diffs[1] != []
    assert "patched" in output(bin_folder / "vllm-ext-ascend", "patch-cpu").lower()
