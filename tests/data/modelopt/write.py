"""Let ModelOpt write the checkpoints beside this file, and decode them again.

`make test-writers` runs it in an environment of its own.
"""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from modelopt.torch import quantization
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file

from tests.data import writing


def _mixed() -> dict[str, Any]:
    """NVFP4, but for attention in MXFP8."""
    config = copy.deepcopy(quantization.NVFP4_DEFAULT_CFG)
    for entry in quantization.MXFP8_DEFAULT_CFG["quant_cfg"]:
        if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            name = f"*self_attn{entry['quantizer_name']}"
            config["quant_cfg"].append(entry | {"quantizer_name": name})
    return config


RECIPES = {
    "nvfp4": quantization.NVFP4_DEFAULT_CFG,
    "mxfp8": quantization.MXFP8_DEFAULT_CFG,
    "mixed": _mixed(),
    "fp8_block": quantization.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
}


def decode(shape: torch.Size, stored: dict[str, torch.Tensor], name: str) -> torch.Tensor:
    codes, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
    if codes.dtype == torch.uint8:
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=stored[f"{name}.weight_scale_2"], block_sizes={-1: 16}
        )
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
    return FP8QTensor(shape, torch.float32, codes).dequantize(
        scale=scale.view(-(-shape[0] // 128), -1), block_sizes={-1: 128, -2: 128}
    )


def write(dense: str, recipe: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(dense)
    quantization.quantize(model, RECIPES[recipe], lambda model: model(writing.token_ids(8, 64)))
    folder = Path(__file__).with_name(recipe)
    with tempfile.TemporaryDirectory() as written:
        export_hf_checkpoint(model, export_dir=written)
        writing.keep(Path(written), folder)
    stored = load_file(folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
    for name, linear in model.named_modules():
        if f"{name}.weight_scale" in stored:
            linear.weight.data = decode(linear.weight.shape, stored, name)
    writing.record(folder, model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dense:
        writing.save_llama(dense)
        for recipe in RECIPES:
            write(dense, recipe)
