"""Let GPTQModel write the checkpoints beside this file, and decode them again.

`make test-writers` runs it in an environment of its own.
"""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

from tests.data import writing

RECIPES: dict[str, dict[str, Any]] = {
    "reordered": {"desc_act": True, "sym": False, "act_group_aware": False},
    "dynamic": {"dynamic": {r"-:.*o_proj": {}, r"+:.*down_proj": {"bits": 8}}},
}


def write(dense: str, name: str) -> None:
    model = GPTQModel.load(dense, QuantizeConfig(bits=4, group_size=32, **RECIPES[name]))
    rows = writing.token_ids(16, 64).tolist()
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows])
    folder = Path(__file__).with_name(name)
    with tempfile.TemporaryDirectory() as written:
        model.save(written)
        writing.keep(Path(written), folder)
        loaded = GPTQModel.load(written, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
        decoded = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
        for path, module in loaded.model.named_modules():
            if hasattr(module, "qweight"):
                decoded.get_submodule(path).weight.data = module.dequantize_weight().T.float()
    writing.record(folder, decoded)


if __name__ == "__main__":
    # GPTQModel leaves logs in the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        writing.save_llama(dense := f"{scratch}/dense")
        for name in RECIPES:
            write(dense, name)
