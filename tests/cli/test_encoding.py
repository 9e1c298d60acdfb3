"""`--encoding` on the commands that read a corpus."""

import pytest

from vllm_ext_ascend.cli import main


@pytest.mark.parametrize("command", ["quantize", "compare", "draft-vocab"])
def test_it_reaches_the_corpus(cli, tiny, tmp_path, command):
    (corpus := tmp_path / "a.txt").write_text("one\nzły\n", encoding="utf-8")
    model, output = tiny("llama"), ["-o", tmp_path / "out"]
    arguments = {
        "quantize": [*output, "--calibrate", corpus],
        "compare": [model, corpus],
        "draft-vocab": [corpus, *output, "--size", 100],
    }
    error = cli(command, model, *arguments[command], "--encoding", "ascii", fails=True)
    assert "a.txt, line 2, is not ascii text" in error


@pytest.mark.parametrize("name", ["ansi-ish", "hex", ""])
def test_an_unknown_name(capsys, name):
    with pytest.raises(SystemExit):
        main(["draft-vocab", "model", "corpus", "-o", "out", "--encoding", name])
    assert f"{name!r} is not a text encoding" in capsys.readouterr().err
