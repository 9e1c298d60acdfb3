"""Every reader of a remote model follows `VLLM_USE_MODELSCOPE` and `HF_ENDPOINT`, on doubles."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

from examples.server import COMMAND
from tests.released import RELEASED
from tests.support import models
from tests.support.engine import in_process
from tests.support.hub_doubles import NAME, ModelScopeDouble, hub_server, modelscope_installed
from vllm_ext_ascend import settings
from vllm_ext_ascend.cli import main
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.files.shards import INDEX, SINGLE, Checkpoint, model_headers


def split(folder):
    tensors = load_file(folder / SINGLE)
    (folder / SINGLE).unlink()
    shards = {name: f"part {i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        part = {name: tensors[name] for name in shards if shards[name] == shard}
        save_file(part, folder / shard, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))


@pytest.fixture
def branches(tmp_path):
    """The published WeMM is like `master`: only its headers show that it is quantized."""
    sources = {"master": "quantized", "dense": "dense", "sharded": "quantized"}
    found = {name: shutil.copytree(RELEASED / s, tmp_path / name) for name, s in sources.items()}
    models.edit_config(found["master"], quantization_config=None)
    split(found["sharded"])
    for folder in found.values():
        (folder / "heads").mkdir()
        shutil.copy(RELEASED / "head.safetensors", folder / "heads/a.safetensors")
    return found


@pytest.fixture
def address(branches):
    with hub_server(branches) as address:
        yield address


@pytest.fixture
def modelscope(address, branches, tmp_path):
    double = ModelScopeDouble(address, branches, tmp_path / "cache")
    with modelscope_installed(double):
        yield double


@pytest.mark.parametrize("revision", [None, "sharded"])
def test_headers_come_without_the_weights(modelscope, branches, revision):
    assert model_headers(NAME, revision) == model_headers(str(branches[revision or "master"]))
    assert not list(modelscope.cache.rglob("*.safetensors"))


def test_another_revision_in_the_cache_is_not_read(modelscope, branches):
    for revision in ("master", "dense"):
        expected = model_headers(str(branches[revision]))
        assert model_headers(NAME, revision) == expected
        assert Checkpoint(NAME, revision).headers() == expected


@pytest.mark.parametrize(
    ("first", "then", "left"), [("sharded", "dense", INDEX), ("dense", "sharded", SINGLE)]
)
def test_a_file_that_only_another_revision_has_is_refused(modelscope, first, then, left):
    Checkpoint(NAME, first).headers()
    shutil.copy(RELEASED / "head.safetensors", modelscope.cache / "a head.safetensors")
    with pytest.raises(InputError, match=f"holds {left}, which revision {then} .* delete that"):
        model_headers(NAME, then)


def test_offline_the_cache_is_read(modelscope, branches, monkeypatch):
    expected = Checkpoint(NAME).headers()
    modelscope.branches = {}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert model_headers(NAME) == expected


def test_a_setting_names_a_file_of_the_model(modelscope):
    asked = settings.parse({"head": "heads/a.safetensors"}, NAME)
    assert asked.head == modelscope.cache / "heads/a.safetensors"
    with pytest.raises(InputError, match="head names b, which is not a file"):
        settings.parse({"head": "b"}, NAME)


def test_serve_detects_the_format_and_prints_only_its_command(modelscope, capsys):
    assert main(["serve", NAME, "--dry-run"]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert line.endswith(f"vllm serve {NAME} --quantization fp8_int4")


@pytest.mark.parametrize(
    "command",
    [["quantize"], ["head", "--labels", "A", "B"]],
    ids=" ".join,
)
def test_a_command_writes_what_it_would_from_a_folder(
    modelscope, branches, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    models.edit_config(branches["dense"], ext_ascend={"head": "heads/a.safetensors"})
    name, *options = command
    assert main([name, NAME, "--revision", "dense", *options, "-o", "remote"]) == 0
    assert main([name, "dense", *options, "-o", "local"]) == 0
    remote, local = (
        load_file(f"{out}/{SINGLE}" if name == "quantize" else out) for out in ("remote", "local")
    )
    assert remote.keys() == local.keys()
    assert all(remote[key].float().equal(local[key].float()) for key in local)


def test_faults_are_named(modelscope, branches, monkeypatch):
    with pytest.raises(InputError, match=r"lookup on ModelScope failed: .* no revision: v9"):
        hub.locate(NAME, "v9")
    (branches["master"] / SINGLE).write_text("<html>Please log in</html>")
    with pytest.raises(InputError, match=f"{SINGLE} is not a safetensors file"):
        model_headers(NAME)
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", None)
    with pytest.raises(InputError, match=r"^VLLM_USE_MODELSCOPE is set.*pip install modelscope"):
        hub.locate(NAME)


def headers_for_vllm(double):
    with modelscope_installed(double):
        return model_headers(NAME, "sharded")


def test_the_loader_reads_headers_from_modelscope(address, branches, tmp_path):
    double = ModelScopeDouble(address, branches, tmp_path / "cache")
    assert in_process(headers_for_vllm, double) == model_headers(str(branches["sharded"]))


THROUGH_A_MIRROR = f"""
from vllm_ext_ascend import settings
from vllm_ext_ascend.files.shards import Checkpoint, model_headers

headers = model_headers("{NAME}")
assert headers == Checkpoint("{NAME}").headers()
print(len(headers), settings.parse({{"head": "heads/a.safetensors"}}, "{NAME}").head.is_file())
"""


def test_a_mirror_of_hugging_face(address, branches, tmp_path):
    """Its client reads the variable as it is imported, so this takes a process of its own."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env = kept | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home")}
    output = subprocess.check_output([sys.executable, "-c", THROUGH_A_MIRROR], env=env, text=True)
    assert output.split()[-2:] == [str(len(model_headers(str(branches["master"])))), "True"]


def test_offline_a_cache_with_only_what_vllm_fetched_is_read(address, branches, tmp_path):
    (branches["master"] / "README.md").write_text("A model")
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env = kept | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home")}
    patterns = ["*.json", "*.safetensors"]
    fetch = f"import huggingface_hub as h; h.snapshot_download({NAME!r}, allow_patterns={patterns})"
    subprocess.run([sys.executable, "-c", fetch], env=env, check=True)
    command = [COMMAND, "serve", NAME, "--dry-run"]
    line = subprocess.check_output(command, env=env | {"HF_HUB_OFFLINE": "1"}, text=True)
    assert line.endswith(f"vllm serve {NAME} --quantization fp8_int4\n")
