"""Let llm-compressor write checkpoints of its presets beside this file, and decode them again.

`make test-writers` runs it in an environment of its own.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

from tests.data import writing

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
RECIPES: dict[str, dict[str, Any]] = {
    "fp8_block": {"scheme": "FP8_BLOCK"},
    "fp8_dynamic": {"scheme": "FP8_DYNAMIC", "kv_cache_scheme": FP8_CACHE},
    "nvfp4": {"scheme": "NVFP4"},
    "mxfp4": {"scheme": "MXFP4"},
    # Their groups of 128 do not divide these layers' columns.
    "w4a8": {"scheme": "W4A8", "ignore": ["lm_head", "re:.*(down|o)_proj"]},
    "w4afp8": {"scheme": "W4AFP8", "ignore": ["lm_head", "re:.*(down|o)_proj"]},
}


def write(dense: str, name: str) -> None:
    ids = writing.token_ids(8, 64)
    data = {"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}
    model = transformers.AutoModelForCausalLM.from_pretrained(dense)
    recipe = QuantizationModifier(targets="Linear", **{"ignore": ["lm_head"]} | RECIPES[name])
    oneshot(model=model, dataset=Dataset.from_dict(data), recipe=recipe, num_calibration_samples=8)
    folder = Path(__file__).with_name(name)
    with tempfile.TemporaryDirectory() as written:
        model.save_pretrained(written, save_compressed=True)
        writing.keep(Path(written), folder)
    decoded = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=decoded)
    writing.record(folder, model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dense:
        writing.save_llama(dense)
        for name in RECIPES:
            write(dense, name)
