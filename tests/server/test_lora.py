import json
import shutil

import requests
import torch
from pytest import approx
from safetensors.torch import save_file

from tests.server.expected import by_text, fit_endings
from tests.support import models
from tests.support.server import error_message, forked_server

LAYER = "model.layers.1.self_attn.o_proj"
QUESTION, OPTIONS = "What colour is the sky?", ["red", "blue", "grey"]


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
    heads = {"ext_ascend": {"heads": {"ending": str(fit_endings(base, tmp_path))}}}
    options += ["--hf-overrides", json.dumps(heads)]
    with forked_server(base, tmp_path / "log", *options) as url:
        for model, probabilities in expected.items():
            body = {"question": QUESTION, "options": OPTIONS, "method": "text", "model": model}
            reply = requests.post(f"{url}/v1/choice", json=body, timeout=120).json()
            assert [o["probability"] for o in reply["options"]] == approx(probabilities, abs=0.02)
        body = {"question": QUESTION, "options": ["xxx", "yyy"], "head": "ending", "model": "tuned"}
        reply = requests.post(f"{url}/v1/choice", json=body, timeout=120)
        assert "fitted without this LoRA adapter" in error_message(reply)
