"""Serve a small random model on this machine's engine, and compare it with the host's answers.

The model is made here, so nothing is downloaded.
"""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from vllm_ext_ascend import kernels
from vllm_ext_ascend.constants import KEY, LOADER
from vllm_ext_ascend.quantizer.convert import quantize

_VOCAB, _GROUP, _NEW_TOKENS = 256, 128, 4
# One prompt is multiplied like a decoding step, and the other like a prefill.
_PROMPTS = [[(37 * i + length) % _VOCAB for i in range(length)] for length in (3, 100)]


def _random_model() -> Any:
    """One dense layer and one of experts. Each token takes every expert, so rounding flips none."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    layers = {"num_hidden_layers": 2, "mlp_only_layers": [0]}
    experts = {"num_experts": 4, "num_experts_per_tok": 4}
    values: dict[str, Any] = {"vocab_size": _VOCAB, **sizes, **heads, **layers, **experts}
    config = transformers.Qwen3MoeConfig(**values)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "_proj" in name:  # int4 codes times scales, so that int4 loses nothing.
            groups = parameter.view(-1, _GROUP)
            scales = 2.0 ** torch.randint(-9, -6, (len(groups), 1))
            groups.copy_(torch.randint(-7, 8, groups.shape) * scales)
    return model.eval()


def _error(host: Any, output: Any) -> float:
    """Return the largest error of a step's logits, relative to their spread."""
    prompt, answer = output.prompt_token_ids, output.outputs[0]
    ids = torch.tensor([[*prompt, *answer.token_ids[:-1]]])
    expected = host(ids).logits[0, len(prompt) - 1 :]
    found = torch.tensor([[step[i].logprob for i in range(_VOCAB)] for step in answer.logprobs])
    return float(((found - expected).std(dim=1) / expected.std(dim=1)).max())


def check(folder: Path, form: str, dtype: str, graphs: bool) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    torch.manual_seed(0)
    host, model = _random_model(), folder / "dense"
    copy.deepcopy(host).to(getattr(torch, dtype)).save_pretrained(model)
    options: dict[str, Any] = {"hf_overrides": {KEY: {"weights": "int8"}}}
    if form != "int8":
        dense, model = model, folder / "int4"
        quantize(str(dense), model, keep=["experts"] * (form != "int4"), scheme="w4a16")
        options = {"quantization": LOADER}
    options |= {"max_model_len": 128, "max_num_batched_tokens": 256, "max_num_seqs": 2}
    options |= {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.2}
    options |= {"dtype": dtype, "enforce_eager": not graphs, "max_logprobs": -1}
    llm = LLM(str(model), skip_tokenizer_init=True, **options)
    greedy = SamplingParams(
        temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=_VOCAB, detokenize=False
    )
    outputs = llm.generate([{"prompt_token_ids": p} for p in _PROMPTS], greedy, use_tqdm=False)
    error = torch.tensor([_error(host, output) for output in outputs]).max()
    chosen = sorted({f"{kernel.matmul.scheme} on {kernel.name}" for kernel in kernels.active()})
    return {"error": float(error) if error.isfinite() else None, "kernels": chosen}
