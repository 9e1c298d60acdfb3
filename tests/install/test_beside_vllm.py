"""The plugin outside the checkout, beside nothing but the newest vLLM's official wheel."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from examples.server import serving
from tests.ascend.test_decisions import assert_decides_like, post
from tests.install.conftest import ROOT
from tests.support import host, layouts, oracle
from tests.support.server import ENV, counter

UV = Path(sys.executable).with_name("uv")
PROMPT = [20, 51, 82]
GREEDY = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0}
GREEDY |= {"ignore_eos": True, "return_token_ids": True}
SMALL = ["--enforce-eager", "--dtype=float32", "--max-model-len=128", "--max-num-seqs=2"]


def output(*command):
    return subprocess.check_output(command, text=True)


def packages(bin_folder):
    return set(output(UV, "pip", "freeze", "-q", "-p", bin_folder / "python").splitlines())


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """What `pip install vllm` gives, at the locked versions, and a copy of the test double."""
    root = tmp_path_factory.mktemp("plain")
    output(UV, "venv", "-q", "--seed", "-p", sys.executable, root / "env")
    lock = ROOT / "requirements" / "next.lock"
    output(UV, "pip", "install", "-q", "-p", root / "env", "--constraints", lock, "vllm")
    shutil.copytree(ROOT / "tests" / "support", root / "double" / "tests" / "support")
    (root / "double" / "tests" / "__init__.py").touch()
    yield root, packages(root / "env" / "bin")
    shutil.rmtree(root)  # Gigabytes, unless uv could link them.


@pytest.fixture
def bin_folder(engine, tmp_path, monkeypatch):
    root, _ = engine
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{root}/env/bin:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    yield root / "env" / "bin"
    output(root / "env/bin/pip", "uninstall", "-qy", "vllm-ext-ascend")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_replaces_nothing_and_serves(source, engine, clone, bin_folder, tiny, tmp_path):
    (root, before), pip, command = engine, bin_folder / "pip", bin_folder / "vllm-ext-ascend"
    package = f"git+file://{clone}"
    if source == "wheel":
        output(pip, "wheel", "--no-deps", clone)
        (package,) = tmp_path.glob("*.whl")
    output(pip, "install", package)
    shutil.rmtree(clone)
    assert before < packages(bin_folder)

    dense = tiny("untied_llama")
    int4 = layouts.save(dense, tmp_path / "int4", "compressed-tensors", layouts.Spec())
    drafter = {"method": "draft_model", "model": str(dense), "num_speculative_tokens": 2}
    flags = [*SMALL, "--speculative-config", json.dumps(drafter), "--quantization=ext_ascend"]
    flags += ["--hf-overrides", json.dumps({"ext_ascend": {"draft_head": "int4"}})]
    env, log = ENV | host.environment(root / "double"), tmp_path / "log"
    model = oracle.transformers_model(layouts.decoded(int4))
    with serving([command, "serve", int4, *flags], log, env) as url:
        assert_decides_like(url, model)
        (choice,) = post(f"{url}/v1/completions", GREEDY)["choices"]
        metrics = requests.get(f"{url}/metrics", timeout=60).text
    tokens = choice["token_ids"]
    starts = [PROMPT + tokens[:count] for count in range(8)]
    assert tokens == oracle.next_logits(layouts.decoded(int4), starts).argmax(1).tolist()
    assert counter(metrics, "vllm:spec_decode_num_accepted_tokens_total") > 0
    assert "300 rows in int4" in log.read_text()
    assert "int4 g32 on the cpu kernel" in log.read_text()  # So its C++ source was installed too.
