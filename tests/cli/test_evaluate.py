import json
import random

import pytest
import torch
from safetensors import safe_open

from tests.server.expected import by_text, command
from tests.support.engine import engines, in_process
from vllm_ext_ascend.cli import main

ROWS = [("ab"[n % 2] * (1 + n // 2) + end * 12, end) for end in "xy" for n in range(10)]


def save(path, rows):
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    return path


@pytest.mark.parametrize("on", engines("cpu", "cuda", "npu"))
def test_a_task_that_only_a_head_learns(tiny, tmp_path, on):
    # The classes' names say nothing, but their texts differ.
    names = {"x": "first", "y": "second"}
    file = save(tmp_path / "a.csv", [(text, names[end]) for text, end in ROWS])
    words = tiny("llama"), file, "--question", "End?", "--json", "--dtype", "float32"
    words += "-o", tmp_path / "head"
    result = json.loads(in_process(command, "evaluate", *words, on=on))
    found = torch.tensor([by_text(tiny("llama"), t, "End?", names.values()) for t, _ in ROWS])
    right = (found.argmax(1) == torch.arange(20) // 10).float().mean().item()
    assert result["methods"]["text"]["accuracy"] == pytest.approx(right)
    assert result["methods"]["head"]["accuracy"] == 1
    assert (result["chance"]["accuracy"], result["best"]) == (0.5, "head")
    assert list(result["methods"]) == ["text", "labels", "head"]
    assert result["verdict"].startswith("Use a fitted head")
    about = safe_open(tmp_path / "head", "pt").metadata()
    assert (about["question"], json.loads(about["classes"])) == ("End?", ["first", "second"])


def test_labels_at_random_on_ascend(tiny, tmp_path):
    labels = random.Random(0).sample(["yes", "no"] * 4, 8)
    file = save(tmp_path / "a.csv", zip("abcdefgh", labels, strict=True))
    words = tiny("llama"), file, "--question", "Is it?", "--dtype", "float16", "--max-num-seqs", 8
    lines = in_process(
        command, "evaluate", *words, "--gpu-memory-utilization", 0.3, on="A2"
    ).splitlines()
    assert [line.split()[0] for line in lines[-6:-2]] == ["text", "labels", "head", "chance"]
    assert not any("cannot run" in line for line in lines)
    assert lines[-1] == "No method beats chance on these 8 examples."


def test_bad_input_is_refused_before_an_engine_starts(cli, tmp_path):
    words = "evaluate", "./no-model", save(tmp_path / "a.csv", ROWS[:10]), "--question", "End?"
    assert "1 distinct labels" in cli(*words, fails=True)
    assert "exists" in cli(*words, "-o", tmp_path / "a.csv", fails=True)
    assert "--samples is 0" in cli(*words, "--samples", 0, fails=True)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [('{"weight": "int8"}', "unknown key 'weight'"), ('"int8"', "must be an object")],
)
def test_a_wrong_setting_is_refused(tiny, tmp_path, capsys, asked, cause):
    words = tiny("llama"), save(tmp_path / "a.csv", ROWS), "--question", "End?", "--hf-overrides"
    assert in_process(main, ["evaluate", *map(str, words), f'{{"ext_ascend": {asked}}}']) == 1
    assert cause in capsys.readouterr().out
