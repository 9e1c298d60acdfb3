"""`serve` from end to end on a GPU or an NPU, compiled and with graphs, against Transformers."""

import pytest
import requests
import torch
import transformers

from examples.server import COMMAND, serving
from tests.support import models, oracle
from tests.support.engine import PROMPTS
from tests.support.tokenizer import tiny_tokenizer
from vllm_ext_ascend.quantizer.convert import quantize

LABELS = '{"ext_ascend": {"labels": ["A", "B", "C", "7"]}}'


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("compact", [False, True], ids=["full-head", "compact-head"])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("cuda", "npu")]
)
def test_serve(tmp_path, kind, compact):
    # Heads of 128 and float16 suit the attention kernels of every chip.
    config = transformers.LlamaConfig(**models.SMALL | {"head_dim": 128}, tie_word_embeddings=True)
    models.save(transformers.LlamaForCausalLM, config, tmp_path / "dense")
    folder, log = tmp_path / "model", tmp_path / "log"
    quantize(str(tmp_path / "dense"), folder)
    command = [COMMAND, "serve", folder, "--dtype", "float16", "--max-model-len", "256"]
    command += ["--max-num-seqs", "8", "--gpu-memory-utilization", "0.3"]
    body = {"prompt": PROMPTS, "max_tokens": 6, "temperature": 0, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    with serving([*command, *(["--hf-overrides", LABELS] if compact else [])], log) as url:
        reply = requests.post(f"{url}/v1/completions", json=body, timeout=300)
    assert reply.ok, reply.text
    assert f"routes for torch.float16 on {kind}" in log.read_text()
    assert "slower portable" not in log.read_text()
    allowed = tiny_tokenizer().convert_tokens_to_ids(list("ABC7")) if compact else slice(None)
    mask = torch.full((models.VOCAB,), -torch.inf)
    mask[allowed] = 0
    for prompt, choice in zip(PROMPTS, reply.json()["choices"], strict=True):
        tokens = choice["token_ids"]
        logits = oracle.next_logits(folder, [prompt + tokens[:step] for step in range(6)])
        expected = (logits + mask).log_softmax(-1)[range(6), tokens]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=0.03)
