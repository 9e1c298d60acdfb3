"""Serve a small random model on this machine's engine, and compare it with the host's answers.

It runs in a process of its own: `python -m ... FOLDER FORMAT DTYPE MODE`, and writes `result.json`.
The model is made here, so nothing is downloaded.
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from vllm_ext_ascend import kernels
from vllm_ext_ascend.constants import KEY, LOADER
from vllm_ext_ascend.files.disk import read_json, write_json

_VOCAB, _GROUP, _NEW_TOKENS = 256, 128, 4
# One prompt is multiplied like a decoding step, and the other like a prefill.
_PROMPTS = [[(37 * i + length) % _VOCAB for i in range(length)] for length in (3, 100)]


def _save_model(folder: Path) -> None:
    """One dense layer and one of experts. Each token takes every expert, so rounding flips none."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    layers = {"num_hidden_layers": 2, "mlp_only_layers": [0]}
    experts = {"num_experts": 4, "num_experts_per_tok": 4}
    values: dict[str, Any] = {"vocab_size": _VOCAB, **sizes, **heads, **layers, **experts}
    transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**values)).save_pretrained(folder)


def _on_a_grid(folder: Path) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Replace each projection by int4 codes times scales, so that int4 loses nothing."""
    tensors, grids = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        codes = torch.randint(-7, 8, (rows, columns))
        scales = 2.0 ** torch.randint(-9, -6, (rows, columns // _GROUP))
        tensors[name] = codes * scales.repeat_interleave(_GROUP, dim=1)
        grids[name] = codes, scales
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return grids


def _store_as_int4(folder: Path, grids: dict[str, Any], dtype: torch.dtype, experts: bool) -> None:
    tensors = load_file(folder / "model.safetensors")
    for name, (codes, scales) in grids.items():
        if experts or ".experts." not in name:
            nibbles = (codes + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)
            tensors[f"{name}_packed"] = nibbles.sum(-1).to(torch.int32)
            tensors[f"{name}_scale"] = scales.to(dtype)
            tensors[f"{name}_shape"] = torch.tensor(tensors.pop(name).shape)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": _GROUP}
    declared = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights | {"symmetric": True}}},
        "ignore": ["lm_head", r"re:.*mlp\.gate$", *([] if experts else [r"re:.*\.experts\..*"])],
    }
    config = folder / "config.json"
    write_json(config, read_json(config) | {"quantization_config": declared})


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
    _save_model(folder)
    grids = _on_a_grid(folder)
    host = transformers.Qwen3MoeForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for parameter in host.parameters():  # The file that they map is written again.
        parameter.data = parameter.data.clone()
    options: dict[str, Any] = {"hf_overrides": {KEY: {"weights": "int8"}}}
    if form != "int8":
        _store_as_int4(folder, grids, getattr(torch, dtype), experts=form == "int4")
        options = {"quantization": LOADER}
    options |= {"max_model_len": 128, "max_num_batched_tokens": 256, "max_num_seqs": 2}
    options |= {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.2}
    options |= {"dtype": dtype, "enforce_eager": not graphs, "max_logprobs": -1}
    llm = LLM(str(folder), skip_tokenizer_init=True, **options)
    greedy = SamplingParams(
        temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=_VOCAB, detokenize=False
    )
    outputs = llm.generate([{"prompt_token_ids": p} for p in _PROMPTS], greedy, use_tqdm=False)
    with torch.no_grad():
        error = torch.tensor([_error(host, output) for output in outputs]).max()
    chosen = sorted({f"{kernel.matmul.scheme} on {kernel.name}" for kernel in kernels.active()})
    return {"error": float(error) if error.isfinite() else None, "kernels": chosen}


if __name__ == "__main__":
    place, *arguments, mode = sys.argv[1:]
    result = check(Path(place, "model"), arguments[0], arguments[1], mode == "graphs")
    write_json(Path(place, "result.json"), result)
