"""Let ModelOpt write the checkpoint beside this file, and decode it again.

It ran with nvidia-modelopt 0.49.0 and accelerate on a CPU, in an environment of their own.
From the root: `python -m tests.data.modelopt.write`.
"""

import tempfile
from pathlib import Path

import torch
import transformers
from modelopt.torch import quantization
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file

from tests.data import writing


def write(dense: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(dense)
    quantization.quantize(
        model, quantization.NVFP4_DEFAULT_CFG, lambda model: model(writing.token_ids(8, 64))
    )
    folder = Path(__file__).with_name("nvfp4")
    with tempfile.TemporaryDirectory() as written:
        export_hf_checkpoint(model, export_dir=written)
        writing.keep(Path(written), folder)
    stored = load_file(folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
    for name, linear in model.named_modules():
        if f"{name}.weight_scale" in stored:
            codes = NVFP4QTensor(linear.weight.shape, torch.float32, stored[f"{name}.weight"])
            linear.weight.data = codes.dequantize(
                scale=stored[f"{name}.weight_scale"],
                double_scale=stored[f"{name}.weight_scale_2"],
                block_sizes={-1: 16},
            )
    writing.record(folder, model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dense:
        writing.save_llama(dense)
        write(dense)
