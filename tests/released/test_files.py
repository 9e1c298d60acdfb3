"""Each release's files serve with its answers, even from within the model's folder."""

import json
import shutil

import pytest
import requests
import torch
from safetensors.torch import load_file

from tests.mtp import checks
from tests.released import RELEASED
from tests.support import mtp_models, oracle
from tests.support.engine import next_logits, next_logprobs, run_engine
from tests.support.server import forked_server

ANSWERS = json.loads((RELEASED / "answers.json").read_text())


def with_side_files(folder):
    for name in ("head.safetensors", "draft_vocab.safetensors"):
        shutil.copy(RELEASED / name, folder)
    return folder


@pytest.fixture
def quantized(tmp_path):
    return with_side_files(shutil.copytree(RELEASED / "quantized", tmp_path / "model"))


def test_checkpoint(quantized):
    logits = run_engine(next_logits, quantized, ANSWERS["prompts"])
    torch.testing.assert_close(logits, torch.tensor(ANSWERS["logits"]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("scheme", "error"), [("w4a16", 1e-3), ("w8a16", 1e-3), ("w8a8", 0.06)])
def test_compressed_tensors(scheme, error):
    """The release's `w8a8` ran on exact inputs. A CPU with VNNI rounds them, in either release."""
    folder = RELEASED / "compressed"
    released = torch.tensor(json.loads((folder / "logits.json").read_text())[scheme])
    logits = run_engine(next_logits, folder / scheme, ANSWERS["prompts"], quantization="ext_ascend")
    torch.testing.assert_close(logits, released, atol=error, rtol=0)


@pytest.mark.parametrize("on", ["cpu", "A2"])
def test_w4a8_with_experts(on):
    """Both matmuls of an expert are rotated. The release ran on a CPU, and both round inputs."""
    folder = RELEASED / "compressed"
    released = torch.tensor(json.loads((folder / "logits.json").read_text())["w4a8"])
    found = run_engine(next_logprobs, folder / "w4a8", ANSWERS["prompts"], on=on)
    torch.testing.assert_close(found, released.log_softmax(-1), atol=0.1, rtol=0)


def test_head_file_by_the_published_launch_line(quantized, tmp_path):
    env = {"VLLM_PLUGINS": "jev_linear", "JEV_LINEAR_HEAD": "head.safetensors"}
    flags = ["--dtype", "float32", "--quantization", "fp8_int4"]
    with forked_server(quantized, tmp_path / "log", *flags, plain=True, env=env) as url:
        reply = requests.post(f"{url}/v1/choice", json=ANSWERS["choice"]["request"]).json()
    released = ANSWERS["choice"]["reply"]
    for key in ("input_tokens", "selected_index"):
        assert reply[key] == released[key]
    for option, before in zip(reply["options"], released["options"], strict=True):
        assert {key: option[key] for key in before} == pytest.approx(before, abs=1e-4)


FITTED = json.loads((RELEASED / "fitted.json").read_text())


def decide(llm):
    from vllm_ext_ascend import Decider

    answers = Decider(llm).decide(FITTED["states"], FITTED["questions"])
    return [answer["q"]["probabilities"] for answer in answers]


@pytest.mark.parametrize("beside", [False, True])
def test_fitted_head(beside):
    file = str(RELEASED / "fitted.safetensors")
    settings = {"heads": {"q": file}} if beside else {"head": file}
    found = run_engine(decide, RELEASED / "dense", hf_overrides={"ext_ascend": settings})
    assert found == [pytest.approx(each, abs=1e-4) for each in FITTED["probabilities"]]


def test_draft_vocabulary(tmp_path):
    mtp_models.longcat(tmp_path, mixing=0.25)
    settings = {"draft_vocab": "draft_vocab.safetensors"}
    folder = with_side_files(tmp_path)
    draft = checks.run(checks.first_draft, folder, drafts=1, settings=settings)
    assert draft.logits[0].isfinite().nonzero().flatten().tolist() == ANSWERS["draft_vocab"]


def test_side_files_do_not_hide_weights_in_the_older_format(tmp_path):
    folder = with_side_files(shutil.copytree(RELEASED / "dense", tmp_path / "model"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    expected = oracle.next_logits(RELEASED / "dense", ANSWERS["prompts"])
    logits = run_engine(next_logits, folder, ANSWERS["prompts"])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
