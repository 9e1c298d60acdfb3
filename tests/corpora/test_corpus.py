"""Corpora, as people save them."""

import bz2
import gzip
import json
import lzma
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.errors import InputError

TEXT = "naïve 文字\n\nsecond line\n"
RECORDS = '{"text": "naïve 文字"}\n\n{"id": NaN, "text": "b\\nc\t"}\n'


@pytest.fixture
def read(save):
    return lambda content, name="corpus", columns=None: list(Corpus([save(content, name)], columns))


@pytest.mark.parametrize("name", ["corpus", "corpus.gz"])
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n\n" + text).encode(),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
    ],
)
def test_ways_of_saving(read, encode, name):
    assert read(encode(TEXT), name) == [TEXT]
    assert read(encode(RECORDS), name) == ["naïve 文字", "b\nc\t"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Où est le café près de la fenêtre? Très tôt, c’est déjà fermé.\n", "cp1252"),
        ("我的卡还没有到，请问什么时候可以收到？\n", "gbk"),
        ("カードがまだ届いていません。いつ届きますか。\n", "cp932"),
        ("카드가 아직 도착하지 않았습니다. 언제 받을 수 있나요?\n", "cp949"),
        ("Моя карта ещё не пришла. Когда я её получу?\n", "cp1251"),
        ("To jest bardzo zły film, ale dzień był ładny.\n", "cp1250"),
        ("Η κάρτα μου δεν ήρθε ακόμα.\n", "cp1253"),
    ],
)
def test_code_pages_are_read_with_a_warning(read, caplog, text, encoding):
    assert read((text * 3).encode(encoding)) == [text * 3]
    assert "is not UTF-8, and is read as" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "文" * 50000,
        "a\n" * 50000 + "é",
        "\x1b[0m\x01\x02Ã©¤§" * 99,
        "a\x1b[0m\n" * 20000 + "é",
        "a" * (2**16 - 1) + "文",
    ],
    ids=len,
)
def test_utf8_is_never_taken_for_a_code_page(read, text):
    assert "".join(read(text)) == text


@pytest.mark.parametrize("encoding", ["iso8859-2", "cp852", "utf-16-le"])
def test_a_named_encoding(save, tmp_path, caplog, encoding):
    save("śnieg\n".encode(encoding), "set/a.txt")
    save(b"\x89PNG\r\n\x1a\n\0\0\0\r", "set/b.png")
    assert list(Corpus([tmp_path / "set"], encoding=encoding)) == ["śnieg\n"]
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_wrong_encoding_stops_even_a_folder(save, encoding):
    with pytest.raises(InputError, match=r"a\.txt.* --encoding"):
        list(Corpus([save("zły".encode("cp1250"), "set/a.txt").parent], encoding=encoding))


def test_pipe():
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(RECORDS.encode()))
    os.close(writer)
    assert list(Corpus([Path(f"/dev/fd/{reader}")])) == ["naïve 文字", "b\nc\t"]
    os.close(reader)


ASKED = [{"role": "user", "content": "q"}]
REPLY = {"id": "1", "choices": [{"message": {"role": "assistant", "content": "a"}, "index": 0}]}
THOUGHT = [{"type": "thinking", "thinking": "q", "signature": "x"}, {"type": "text", "text": "a"}]


@pytest.mark.parametrize(
    "record",
    [
        "q\na",
        {"text": "q\na", "messages": []},
        {"messages": ASKED, "response": "a"},
        {"messages": [{"role": "assistant", "content": THOUGHT}]},
        {"prompt": "q", "messages": [*ASKED, {"role": "assistant", "content": "a"}]},
        {"messages": json.dumps(ASKED), "Response": "a"},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"output": "a", "input": "", "instruction": "q"},
        {"prompt": "q", "completion": "a"},
        {"choices": [{"message": {"reasoning": "q", "reasoning_content": "q", "content": "a"}}]},
        {"prompt": ASKED, "completion": [{"role": "assistant", "content": "a"}]},
        {"request": {"model": "m", "messages": ASKED}, "response": REPLY},
        {"response": {"status_code": 200, "body": {"choices": [{"text": "q\na"}]}}, "error": None},
        {
            "object": "response",
            "text": {"format": {"type": "text"}},
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "q"}]},
                {"type": "message", "content": [{"type": "output_text", "text": "a"}]},
            ],
        },
    ],
)
def test_kinds_of_record(read, record):
    assert read(json.dumps(record), "a.jsonl") == ["q\na"]


def test_chat_messages(read):
    messages = [
        {"role": "user", "content": [{"type": "image_url"}, {"type": "text", "text": "look"}]},
        {"role": "assistant", "reasoning_content": "hm", "content": "cut \ud83d"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]},
    ]
    assert read(json.dumps({"messages": messages})) == ['look\nhm\ncut \n{"name": "f"}']


def test_empty_cells(read):
    assert read('{"id": 1, "text": null}\n{"id": 2, "text": "a"}\n{"id": 3}') == ["a"]


def test_columns(read):
    table = "Title\n\nid,Zh Text,en\n1,文,a\n"
    with pytest.raises(InputError, match=r"has the columns id, zh_text, en; .* --column"):
        read(table, "a.csv")
    assert read(table, "a.csv", ["en", "zh text"]) == ["a\n文"]
    with pytest.raises(InputError, match="but no fr"):
        read(table, "a.csv", ["fr"])


def test_a_folder_and_its_summary(save, tmp_path):
    save("a\n", "set/a.txt")
    save("id,text\n1,bb\n2,\n3,c", "set/deep/b.csv")
    save(b"\x89PNG\r\n\x1a\n\0\0", "set/c.png")
    for name in ("README.md", ".git/config", ".git/HEAD", "state.json"):
        save("no", f"set/{name}")
    save("d\n", "set/state.txt")
    (tmp_path / "set/gone").symlink_to("nowhere")
    (tmp_path / "set/loop").symlink_to(".")
    corpus = Corpus([tmp_path / "set", tmp_path / "set/a.txt"])
    assert list(corpus) == ["a\n", "bb", "c", "d\n"]
    assert corpus.summary().replace(f"{tmp_path}/set/", "").splitlines() == [
        ".git: skipped, as it is hidden",
        "README.md: skipped, as it describes the data",
        "a.txt: read 2 characters of plain text",
        "c.png: skipped, as it is not text",
        "deep/b.csv: read 3 characters from text (2) of 3 CSV records; left out id",
        "gone: skipped, as it is a link to no file, a pipe or a locked folder",
        "loop: skipped, as it is a link to no file, a pipe or a locked folder",
        "state.json: skipped, as it describes the data",
        "state.txt: read 2 characters of plain text",
    ]


def test_a_folder_of_hidden_files(save, tmp_path):
    save("a", ".a.txt")
    with pytest.raises(InputError, match="holds no files to read"):
        Corpus([tmp_path])


def test_a_file_that_is_named_is_read(save, tmp_path):
    readme = save("a", "README.md")
    assert list(Corpus([tmp_path])) == ["a"]
    save("b", "b.txt")
    assert list(Corpus([tmp_path])) == ["b"]
    assert list(Corpus([tmp_path, readme])) == list(Corpus([readme, tmp_path])) == ["a", "b"]


@given(st.lists(st.tuples(st.sampled_from(["a ", "文", "\n", "b\n\n"]), st.integers(0, 5000))))
def test_passages_are_short_and_lose_nothing(tmp_path_factory, runs):
    text = "x" + "".join(piece * count for piece, count in runs)
    for name, content in {"runs.txt": text, "runs.jsonl": json.dumps({"text": text})}.items():
        path = tmp_path_factory.getbasetemp() / name
        path.write_text(content, encoding="utf-8")
        passages = list(Corpus([path]))
        assert "".join(passages) == text
        assert max(map(len, passages)) <= 4000


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (" \n", "a.txt", "holds no text"),
        ("text".encode("utf-16-le"), "a.txt", "binary data; if it is text, name its encoding"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "a.gz", "truncated"),
        ('{"text": "a"}\n{"text": "b', "a.txt", "line 2, is not a whole JSON record"),
        ('{"text": "a"}\n{"txt": "b"}', "a", "line 2, has the columns txt"),
        ('{"messages": [{"role": "user", "said": "a"}]}', "a", "a message without content"),
    ],
)
def test_bad_corpus(read, content, name, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


def test_a_broken_install_does_not_blame_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("Sound text.")
    monkeypatch.setitem(sys.modules, "chardet", None)
    with pytest.raises(ImportError, match="chardet"):
        list(Corpus([path]))
