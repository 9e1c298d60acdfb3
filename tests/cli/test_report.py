import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engine import in_process, never_compile
from vllm_ext_ascend.cli import main, report
from vllm_ext_ascend.diagnostics.privacy import anonymous, without_identities

COMMAND = [Path(sys.executable).with_name("vllm-ext-ascend"), "report"]


@pytest.mark.engine
def test_a_healthy_machine(tmp_path):
    done = subprocess.run(COMMAND, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    (file,) = tmp_path.iterdir()
    found = json.loads(text := file.read_text())
    assert [(each["format"], each["problem"]) for each in found["served"]] == [
        ("int8", None),
        ("int4", None),
    ]
    assert all(0 < each["error"] < 0.08 and each["kernels"] for each in found["served"])
    assert all(each["speed"] > 0 for each in found["kernels"])
    assert found["features"]["Compressed weights"] is None
    assert "/" not in text


def test_a_broken_install_still_gives_a_file_with_nothing_private(tmp_path):
    home = tmp_path / "Li Wei"
    home.mkdir()
    message = f"{platform.node()} cannot open {home}/libhccl.so with hunter2"
    (home / "torch.py").write_text(f"raise ImportError({message!r})")
    env = os.environ | {"PYTHONPATH": f"{home}:{os.getenv('PYTHONPATH', '')}", "A_KEY": "hunter2"}
    done = subprocess.run([*COMMAND, "-o", tmp_path / "out"], capture_output=True, env=env)
    assert done.returncode == 1
    problems = json.loads((tmp_path / "out").read_text())["problems"]
    assert problems[0].endswith("ImportError: <private> cannot open <path> with <private>")


def served(folder, form, dtype, swap=False):
    import torch
    from safetensors.torch import load_file, save_file

    from vllm_ext_ascend.diagnostics import served

    never_compile()
    if swap:  # As a kernel would that takes another row's scales.
        quantize = served.quantize

        def swapping(dense, output, **options):
            quantize(dense, output, **options)
            tensors = load_file(file := output / "model.safetensors")
            scales = {n: torch.roll(t, 1, 0) for n, t in tensors.items() if n.endswith("_scale")}
            save_file({n: t.clone() for n, t in (tensors | scales).items()}, file)

        served.quantize = swapping
    return served.check(folder, form, dtype, graphs=False)


@pytest.mark.parametrize(
    ("on", "form", "dtype", "kernel"),
    [
        ("A2", "int8", "bfloat16", "rotate-quant"),
        ("310P", "int4 without experts", "float16", "expanded"),
    ],
)
def test_the_served_check_on_ascend(tmp_path, on, form, dtype, kernel):
    result = in_process(served, tmp_path, form, dtype, on=on)
    assert 0 < result["error"] < report.LIMIT / 2
    assert kernel in " ".join(result["kernels"])


def test_the_served_check_sees_wrong_scales(tmp_path):
    assert in_process(served, tmp_path, "int4", "bfloat16", True)["error"] > 2 * report.LIMIT


def test_an_existing_file_is_refused_at_once(tmp_path, capsys):
    assert main(["report", "-o", str(tmp_path)]) == 1
    assert "already exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("open '/data/My Models/x.so' failed", "open <path> failed"),
        ("no file ~/models/a.bin, stop", "no file <path>, stop"),
        ("no file models/secret-v2", "no file <path>"),
        ("GET https://u:p@mirror.example/x?t=1 failed", "GET <url> failed"),
        ("rank at 192.0.2.7:29500 and 2001:db8::7", "rank at <address>:29500 and <address>"),
        ("token hf_" + "a1" * 17, "token <key>"),
        ("on NPU-Box-7.lab.example, npu-box-7", "on <private>, <private>"),
        (
            "aclnnMatmul failed with 161002 at 12 tokens",
            "aclnnMatmul failed with 161002 at 12 tokens",
        ),
    ],
)
def test_messages_lose_what_identifies_a_machine(monkeypatch, text, left):
    monkeypatch.setattr(platform, "node", lambda: "npu-box-7.lab.example")
    monkeypatch.setenv("MAX_TOKENS", "12")
    assert anonymous(text) == left


def test_a_version_is_not_taken_for_an_address():
    found = {"versions": {"cann": "8.5.0.1"}, "kernels": [{"problem": "at 8.5.0.1"}]}
    assert without_identities(found) == found | {"kernels": [{"problem": "at <address>"}]}
