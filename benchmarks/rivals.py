"""The rivals of `benchmarks.calibration`, in int4 with groups of 64. They have their own Python.

Usage: python rivals.py FOLDER llm-compressor OBSERVER [rotated]
       python rivals.py FOLDER auto-round STEPS BATCH

The benchmark's --methods joins the last words with colons. It puts job.json into FOLDER, and reads
each test window's logits and cost.json from there.
"""

import contextlib
import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

GROUP = 64


def llm_compressor(model: Any, job: dict[str, Any], observer: str, rotated: str = "") -> Any:
    peer, datasets = (importlib.import_module(each) for each in ("llmcompressor", "datasets"))
    gptq, transform = (
        importlib.import_module(f"llmcompressor.modifiers.{each}") for each in ("gptq", "transform")
    )
    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP, "observer": observer}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    recipe = [transform.QuIPModifier(precision=torch.float32)] if rotated else []
    ids = job["calibration"]
    peer.oneshot(
        model=model,
        dataset=datasets.Dataset.from_dict(
            {"input_ids": ids, "attention_mask": [[1] * len(window) for window in ids]}
        ),
        recipe=[*recipe, gptq.GPTQModifier(config_groups=groups, ignore=["lm_head"])],
        num_calibration_samples=len(ids),
        max_seq_length=len(ids[0]),
        batch_size=8,
    )
    for module in model.modules():  # The weights are rounded already.
        module.quantization_enabled = False
    return model


def auto_round(model: Any, job: dict[str, Any], steps: str, batch: str) -> Any:
    windows = [torch.tensor([window]) for window in job["calibration"]]
    native = torch.cpu._is_avx512_bf16_supported()  # Its default is BF16, which is slow elsewhere.
    return (
        importlib.import_module("auto_round")
        .AutoRound(
            *(model, transformers.AutoTokenizer.from_pretrained(job["model"])),
            **{"bits": 4, "group_size": GROUP, "iters": int(steps), "batch_size": int(batch)},
            **{"dataset": windows, "nsamples": len(windows), "seqlen": windows[0].shape[1]},
            **{"amp": native, "device_map": "cpu", "low_cpu_mem_usage": False},
        )
        .quantize()[0]
        .float()
    )


def main(folder: str, rival: str, *options: str) -> None:
    job = json.loads(Path(folder, "job.json").read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    # Its file's size: 16 bits for each scale and each dense weight. Rotations are not counted.
    bits = (
        tensor.numel() * (4 + 16 / GROUP if name.endswith("_proj.weight") else 16)
        for name, tensor in model.named_parameters()
    )
    size, start = sum(bits) / 8, time.process_time()
    rivals: dict[str, Any] = {"llm-compressor": llm_compressor, "auto-round": auto_round}
    with contextlib.chdir(folder):  # Both leave logs in the working directory.
        model = rivals[rival](model, job, *options)
    Path(folder, "cost.json").write_text(json.dumps([size, time.process_time() - start]))
    with torch.no_grad():
        for number, window in enumerate(job["tests"]):
            torch.save(model(torch.tensor([window])).logits[0], Path(folder, f"{number}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
