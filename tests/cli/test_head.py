import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.support import models, oracle
from tests.support.heads import DEFAULT_LABELS, ids_of


@pytest.mark.parametrize(
    ("name", "quantized", "tensor"),
    [
        ("untied_llama", False, "lm_head.weight"),
        ("llama", True, "model.embed_tokens.weight"),
        ("qwen3_5", False, "model.language_model.embed_tokens.weight"),
    ],
)
def test_default_labels_and_exact_rows(cli, tiny, tmp_path, name, quantized, tensor):
    folder, path = tiny(name, quantized), tmp_path / "head.safetensors"
    cli("head", folder, "-o", path)
    file, ids = load_file(path), ids_of(DEFAULT_LABELS)
    assert file["token_ids"].tolist() == ids
    assert torch.equal(file["weight"].float(), oracle.decoded_tensors(folder)[tensor][ids])
    metadata = safe_open(path, "pt").metadata()
    assert json.loads(metadata.pop("labels")) == DEFAULT_LABELS
    assert metadata == {"format_version": "1", "vocab_size": "300", "hidden_size": "128"}


def test_only_the_heads_shard_is_needed(cli, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    for other in set(shards.values()) - {shards["model.embed_tokens.weight"]}:
        (folder / other).unlink()
    cli("head", folder, "-o", tmp_path / "head", "--labels", "no", "yes")
    assert load_file(tmp_path / "head")["token_ids"].tolist() == ids_of(["no", "yes"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_labels_file_as_people_save_it(cli, tiny, tmp_path, encoding, newline):
    text = newline.join(["yes", "", " no\t", "α", "", ""])
    (tmp_path / "labels").write_bytes(text.encode(encoding))
    cli("head", tiny("llama"), "-o", tmp_path / "head", "--labels-file", tmp_path / "labels")
    assert load_file(tmp_path / "head")["token_ids"].tolist() == ids_of(["yes", "no", "α"])


def test_a_named_encoding(cli, tiny, tmp_path):
    (labels := tmp_path / "labels").write_bytes("yes\nα".encode("cp737"))
    command = ["head", tiny("llama"), "-o", tmp_path / "head", "--encoding", "cp737"]
    assert "--encoding needs --labels-file or --fit" in cli(*command, fails=True)
    cli(*command, "--labels-file", labels)
    assert load_file(tmp_path / "head")["token_ids"].tolist() == ids_of(["yes", "α"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "label\nyes\nno"),
        ("a.csv", "id;Label\n1;yes\n;\n2;no"),
        ("a.json", '["yes", "no"]'),
    ],
)
def test_a_header_is_no_label(cli, tiny, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    cli("head", tiny("llama"), "-o", tmp_path / "head", "--labels-file", tmp_path / name)
    assert load_file(tmp_path / "head")["token_ids"].tolist() == ids_of(["yes", "no"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"yes\nmaybe", "'maybe' must be one token, but is 5"),
        (b"A\nB\nA", "'A' is a duplicate"),
        (b"\r\n \r\n", "holds no labels"),
    ],
)
def test_bad_labels(cli, tiny, tmp_path, content, message):
    (tmp_path / "labels").write_bytes(content)
    options = ["-o", tmp_path / "head", "--labels-file", tmp_path / "labels"]
    assert message in cli("head", tiny("llama"), *options, fails=True)
    assert not (tmp_path / "head").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda t: t["lm_head.weight"].fill_(torch.inf), "lm_head.weight holds NaN or infinity"),
        (lambda t: t.update({"lm_head.qweight": t.pop("lm_head.weight").int()}), "is quantized"),
    ],
)
def test_bad_model(cli, tiny, tmp_path, change, message):
    folder = shutil.copytree(tiny("untied_llama"), tmp_path / "model")
    models.edit_tensors(folder, change)
    assert message in cli("head", folder, "-o", tmp_path / "head", fails=True)
