"""A hub name behaves as a folder does, on a test double of the hub's downloads."""

import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest

from tests.released import RELEASED
from vllm_ext_ascend import settings
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Checkpoint, model_headers

NAME = "owner/model"


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(RELEASED / "quantized", tmp_path / "repository")
    for name in ("head.safetensors", "heads/a.safetensors", "2_Dense/model.safetensors"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(RELEASED / "head.safetensors", folder / name)
    (folder / "2_Dense/config.json").write_text("{}")
    return folder


@pytest.fixture
def snapshot(folder, tmp_path, monkeypatch):
    snapshot = tmp_path / "commit"

    def download_double(model, revision, allow_patterns=("*",), ignore_patterns=()):
        assert model == NAME and revision in ("v2", "commit")
        allowed = [allow_patterns] if isinstance(allow_patterns, str) else allow_patterns
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            name = str(path.relative_to(folder))
            if any(fnmatch(name, p) for p in allowed) > any(
                fnmatch(name, p) for p in ignore_patterns
            ):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, snapshot / name)
        return str(snapshot)

    def file_double(model, name, revision):
        download_double(model, revision, [name])
        return str((snapshot / name).resolve(strict=True))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_double)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", file_double)
    return snapshot


def test_weights_and_small_layers(folder, snapshot):
    assert Checkpoint(NAME, "v2").headers() == Checkpoint(str(folder)).headers()
    assert model_headers(NAME, "v2") == model_headers(str(folder))
    assert (snapshot / "2_Dense/model.safetensors").exists()
    assert not (snapshot / "heads").exists()


def test_a_mirror_that_cannot_list_a_branch(folder, snapshot, monkeypatch):
    download = huggingface_hub.snapshot_download

    def mirror_double(model, revision, **patterns):
        if revision != "commit":
            raise OSError("404 Not Found")
        return download(model, revision, **patterns)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", mirror_double)
    assert Checkpoint(NAME, "v2").headers() == Checkpoint(str(folder)).headers()


def test_relative_files(folder, snapshot):
    asked = {"head": "heads/a.safetensors", "draft_vocab": "head.safetensors"}
    for model, home in ((NAME, snapshot), (str(folder), folder)):
        found = settings.parse(asked, model, "v2")
        assert [found.head, found.draft_vocab] == [home / name for name in asked.values()]
        with pytest.raises(InputError, match="head names b, which is not a file"):
            settings.parse({"head": "b"}, model, "v2")


def test_a_head_file_is_not_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    assert Checkpoint(str(folder)).shards == ["weights.safetensors"]
