"""Drafters that are quantized checkpoints, and quantized heads to rescore with."""

import json
import shutil

import pytest
import requests
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.draft import jobs
from tests.draft.test_head import EVERY_TOKEN, KEPT, assert_right_scores, original
from tests.support import models, oracle
from tests.support.decoding import assert_decodes_like
from tests.support.server import forked_server
from vllm_ext_ascend.quantizer.convert import quantize

INT4 = {"draft_head": "int4"}


def drafting(folder, method):
    return {"method": "draft_model", "model": str(folder), "quantization": method}


@pytest.mark.parametrize(("on", "quantized"), [("cpu", False), ("A2", True)])
def test_an_fp8_int4_drafter_rescores_with_its_fp8_table(tiny, on, quantized):
    drafter, target = tiny("llama", quantized=True), tiny("llama", quantized=quantized)
    drafted = jobs.run(jobs.draft, (target, drafting(drafter, "fp8_int4")), settings=INT4, on=on)
    table = oracle.decoded_tensors(drafter)["model.embed_tokens.weight"].float()
    assert_right_scores(drafted, table, 0, list(EVERY_TOKEN), int4=True)
    assert_decodes_like(drafted.decoded, oracle.transformers_model(target), 0.12)
    assert drafted.acceptance > 0.4


@pytest.fixture(scope="module")
def w8a16(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafter") / "w8a16"
    quantize(str(tiny("untied_llama")), folder, scheme="w8a16")
    return folder


def test_a_head_that_cannot_be_read_by_rows(tiny, w8a16, vocabulary, tmp_path, capsys):
    drafter, target = shutil.copytree(w8a16, tmp_path / "drafter"), tiny("untied_llama")
    head = torch.empty(models.VOCAB, 128)

    def quantize_head(tensors):
        weight = tensors.pop("lm_head.weight").float()
        scale = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
        codes = (weight / scale).round().clamp(-127, 127)
        head.copy_(codes * scale)
        tensors["lm_head.weight_packed"] = (codes + 128).byte().view(torch.int32)
        tensors["lm_head.weight_scale"] = scale
        tensors["lm_head.weight_shape"] = torch.tensor(weight.shape)

    models.edit_tensors(drafter, quantize_head)
    config = json.loads((drafter / "config.json").read_text())["quantization_config"]
    config["ignore"].remove("lm_head")
    for group in config["config_groups"].values():
        group["targets"].append("lm_head")
    models.edit_config(drafter, quantization_config=config)
    settings = INT4 | {"draft_vocab": vocabulary(KEPT)}
    drafted = jobs.run(jobs.draft, (target, drafting(drafter, "ext_ascend")), settings=settings)
    assert "rescored with a copy of those rows" in capsys.readouterr().out
    assert_right_scores(drafted, head, 0, KEPT, int4=True)
    assert_decodes_like(drafted.decoded, original(target), 0.12)
    assert drafted.acceptance > 0.4


def test_a_server_shows_its_features_and_kernels(tiny, w8a16, tmp_path):
    asked = json.dumps(drafting(w8a16, "ext_ascend") | {"num_speculative_tokens": 2})
    flags = ["--speculative-config", asked, "--hf-overrides", json.dumps({"ext_ascend": INT4})]
    with forked_server(tiny("untied_llama"), tmp_path / "log", *flags, plain=True) as url:
        request = {"prompt": jobs.PROMPTS[1], "max_tokens": 12, "temperature": 0}
        requests.post(f"{url}/v1/completions", json=request, timeout=60).raise_for_status()
        text = requests.get(f"{url}/metrics").text
    samples = {family.name: family.samples for family in text_string_to_metric_families(text)}
    active = [sample.labels for sample in samples["vllm:ext_ascend_active"] if sample.value == 1]
    features = {labels["name"] for labels in active if labels["kind"] == "feature"}
    assert features == {"draft_head", "quantized_weights"}
    schemes = {labels["scheme"] for labels in active if labels["kind"] == "kernel"}
    assert schemes == {"int4 g64", "int8 per channel"}
    assert samples["vllm:spec_decode_num_accepted_tokens"][0].value > 4
