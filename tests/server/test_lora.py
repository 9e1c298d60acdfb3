import json
import shutil

import requests
import torch
from pytest import approx
from safetensors.torch import save_file

from tests.server.expected import by_text
from tests.support import models
from tests.support.server import forked_server

LAYER = "model.layers.1.self_attn.o_proj"
OPTIONS = ["red", "blue", "grey"]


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
    expected = {None: by_text(base, "Q", "", OPTIONS), "tuned": by_text(merged, "Q", "", OPTIONS)}
    assert expected[None] != approx(expected["tuned"], abs=0.06)

    options = ["--enable-lora", "--lora-modules", f"tuned={adapter}", "--dtype", "bfloat16"]
    with forked_server(base, tmp_path / "log", *options) as url:
        for model, probabilities in expected.items():
            body = {"question": "Q", "options": OPTIONS, "method": "text", "model": model}
            reply = requests.post(f"{url}/v1/choice", json=body, timeout=120).json()
            assert [o["probability"] for o in reply["options"]] == approx(probabilities, abs=0.02)
