"""The `draft-vocab` command, and the corpora that it reads."""

import bz2
import gzip
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from tests.support.tokenizer import SPECIAL, tiny_tokenizer
from vllm_ext_ascend import cli
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.corpus import read_passages

TEXT = "naïve 文字\n\nsecond line\n"
RECORDS = '{"text": "naïve 文字"}\n\n{"id": 2, "text": "b\\nc"}\n'


@pytest.fixture
def read(tmp_path):
    def passages(content, name="corpus"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_passages(tmp_path / name))

    return passages


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n\n" + text).encode(),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
    ],
)
def test_ways_of_saving(read, save):
    assert read(save(TEXT)) == [TEXT]
    assert read(save(RECORDS)) == ["naïve 文字", "b\nc"]


def test_empty_cell(read):
    assert read('{"text": null}\n{"text": "a"}') == ["", "a"]


def test_chat_messages(read):
    messages = [
        {"role": "user", "content": [{"type": "image_url"}, {"type": "text", "text": "look"}]},
        {"role": "assistant", "reasoning_content": "hm", "content": "cut \ud83d"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]},
    ]
    assert read(json.dumps({"messages": messages})) == ['look\nhm\ncut \n{"name": "f"}']


@given(st.lists(st.tuples(st.sampled_from(["a ", "文", "\n", "b\n\n"]), st.integers(0, 5000))))
def test_passages_are_short_and_lose_nothing(tmp_path_factory, runs):
    path = tmp_path_factory.getbasetemp() / "runs.txt"
    text = "x" + "".join(piece * count for piece, count in runs)
    path.write_text(text, encoding="utf-8")
    passages = list(read_passages(path))
    assert "".join(passages) == text
    assert max(map(len, passages)) <= 4000


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (" \n", "a.txt", "holds no text"),
        ("ok\ncafé".encode("cp1252"), "a.txt", "line 2, is not UTF-8"),
        ("text".encode("utf-16-le"), "a.txt", "line 1, is not UTF-8"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "a.gz", "truncated"),
        ('{"text": "a"}\n{"text": "b', "a.txt", "line 2, is not a whole JSON record"),
        ('[\n{"text": "a"}\n]', "a.json", "line 1, is not a whole JSON record"),
        ('{"prompt": "a", "text": 3}', "a", "the keys prompt, text, but no text"),
        ('{"messages": [{"role": "user", "value": "a"}]}', "a", "a message without content"),
    ],
)
def test_bad_corpus(read, content, name, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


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


def test_fills_up_with_the_lowest_ids(command):
    tokens, report = command(["z"], size=12)
    assert sorted(tokens) == sorted([*SPECIAL, "<think>", "</think>", "z", "!", '"'])
    assert "2 that it lacks" in report
    assert "coverage is unknown" in report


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
