"""llm-compressor's GPTQ, for `benchmarks.calibration`. It runs in an environment of its own.

Usage: python peer_gptq.py MODEL WINDOWS.json OBSERVER OUTPUT.pt
"""

import importlib
import json
import sys
from pathlib import Path

import torch
import transformers


def main(name: str, windows: str, observer: str, output: str) -> None:
    peer, datasets = (importlib.import_module(each) for each in ("llmcompressor", "datasets"))
    modifiers = importlib.import_module("llmcompressor.modifiers.gptq")
    ids = json.loads(Path(windows).read_text())
    weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 64}
    weights |= {} if observer == "default" else {"observer": observer}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    peer.oneshot(
        model=model,
        dataset=datasets.Dataset.from_dict(
            {"input_ids": ids, "attention_mask": [[1] * len(window) for window in ids]}
        ),
        recipe=modifiers.GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        num_calibration_samples=len(ids),
        max_seq_length=len(ids[0]),
    )
    # It leaves the rounded values in the weights.
    rounded = {n: t for n, t in model.state_dict().items() if n.endswith("_proj.weight")}
    torch.save(rounded, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
