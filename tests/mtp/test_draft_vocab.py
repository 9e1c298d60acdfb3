"""The `draft-vocab` command."""

import json

import pytest
from safetensors import safe_open

from tests.support.tokenizer import SPECIAL, tiny_tokenizer
from vllm_ext_ascend import cli


@pytest.fixture
def command(checkpoint, tmp_path, capsys):
    def run(texts, size):
        corpus, output = tmp_path / "corpus.jsonl", tmp_path / "vocab.safetensors"
        if texts is not None:
            corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        arguments = [checkpoint("longcat"), corpus, "--size", size, "-o", output]
        capsys.readouterr()
        if cli.main(["draft-vocab", *map(str, arguments)]):
            assert not output.exists()
            return None, capsys.readouterr().err
        with safe_open(output, "pt") as file:
            ids = file.get_tensor("token_ids").tolist()
        return tiny_tokenizer().convert_ids_to_tokens(ids), capsys.readouterr().out

    return run


def test_keeps_the_special_and_the_commonest_tokens(command):
    tokens, report = command(["xxxyyz"] * 9 + ["xyyqqqqqzz"], size=11)
    assert sorted(tokens) == sorted([*SPECIAL, "<think>", "</think>", "x", "y"])
    assert "covers 30.0% of 10 held-out tokens" in report
    assert "read 64 characters from text of 10 JSON records" in report


def test_fills_up_with_the_lowest_ids(command):
    tokens, report = command(["z"], size=12)
    assert sorted(tokens) == sorted([*SPECIAL, "<think>", "</think>", "z", "!", '"'])
    assert "2 that it lacks" in report
    assert "coverage is unknown" in report


def test_a_model_whose_text_config_has_the_vocabulary(tiny, tmp_path, capsys):
    corpus, output = tmp_path / "corpus.txt", tmp_path / "vocab.safetensors"
    corpus.write_text("xxxyyz")
    arguments = [tiny("qwen3_5"), corpus, "--size", 20, "-o", output]
    assert cli.main(["draft-vocab", *map(str, arguments)]) == 0
    assert "20 of 300 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("texts", "size", "message"),
    [
        (["a"], 9, "--size is 9"),
        (["a"], 300, "--size is 300"),
        ([""], 20, "holds no text"),
        (None, 20, "is not a file"),
    ],
)
def test_bad_arguments(command, texts, size, message):
    assert message in command(texts, size)[1]
