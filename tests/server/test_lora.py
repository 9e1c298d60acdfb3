import json
import shutil

import requests
import torch
from pytest import approx
from safetensors.torch import save_file

from tests.server.expected import by_text, fit_endings
from tests.support import models
from tests.support.server import error_message, forked_server, until

LAYER = "model.layers.0.self_attn.o_proj"
# It fills a block of the prefix cache, and the adapter changes that block's second layer.
QUESTION, OPTIONS = "so " * 50 + "what colour is the sky?", ["red", "blue", "grey"]


def test_an_adapter_answers_with_its_own_priors(tiny, tmp_path):
    base, adapter = tiny("untied_llama"), tmp_path / "adapter"
    torch.manual_seed(0)
    down, up = (torch.randn(8, 128) / 4).bfloat16(), (torch.randn(128, 8) / 4).bfloat16()
    adapter.mkdir()
    tensors = {f"base_model.model.{LAYER}.lora_{n}.weight": t for n, t in (("A", down), ("B", up))}
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    merged = shutil.copytree(base, tmp_path / "merged")
    models.edit_tensors(merged, lambda stored: stored[f"{LAYER}.weight"].add_(up @ down))
    expected = {
        None: by_text(base, QUESTION, "", OPTIONS),
        "tuned": by_text(merged, QUESTION, "", OPTIONS),
    }
    assert expected[None] != approx(expected["tuned"], abs=0.06)

    options = ["--enable-lora", "--lora-modules", f"tuned={adapter}", "--dtype", "bfloat16"]
    (tmp_path / "heads").mkdir()
    heads = {"ext_ascend": {"heads": str(tmp_path / "heads"), "allow_fitting": True}}
    options += ["--hf-overrides", json.dumps(heads)]
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with forked_server(base, tmp_path / "log", *options, env=env) as url:

        def post(route, **body):
            return requests.post(f"{url}/v1/{route}", json=body, timeout=120)

        def ask(model):
            reply = post("choice", question=QUESTION, options=OPTIONS, method="text", model=model)
            return [option["probability"] for option in reply.json()["options"]]

        for model, probabilities in expected.items():
            assert ask(model) == approx(probabilities, abs=0.02)

        # Under the same name and path comes an adapter that changes nothing, and then the first.
        assert post("unload_lora_adapter", lora_name="tuned").ok
        for scale, like, inplace in ((0, None, False), (1, "tuned", True)):
            save_file(
                {n: scale * t for n, t in tensors.items()}, adapter / "adapter_model.safetensors"
            )
            source = {"lora_path": str(adapter), "load_inplace": inplace}
            assert post("load_lora_adapter", lora_name="tuned", **source).ok
            assert ask("tuned") == approx(expected[like], abs=0.02)

        fit_endings(base, tmp_path / "heads" / "ending.safetensors", "--url", url)
        until(lambda: post("choice", state="S", head="ending").ok)
        reply = post("choice", state="S", head="ending", model="tuned")
        assert "fitted without this LoRA adapter" in error_message(reply)
