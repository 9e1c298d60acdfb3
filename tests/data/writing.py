"""What the writer scripts share: a very small Llama, and the record of a tool's own values."""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support import models

ORACLE = "oracle.npz"
# Its MLP ends in a partial block of 128 along both dimensions.
_SHAPE = {
    "vocab_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def save_llama(folder: str) -> None:
    config = transformers.LlamaConfig(**models.SMALL | _SHAPE, tie_word_embeddings=True)
    models.save(transformers.LlamaForCausalLM, config, folder)


def token_ids(prompts: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(7, _SHAPE["vocab_size"], (prompts, length), generator=generator)


def keep(written: Path, folder: Path) -> None:
    """Copy the weights and their configs as they are."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in ("config.json", "hf_quant_config.json", "model.safetensors"):
        if (written / name).exists():
            shutil.copyfile(written / name, folder / name)


@torch.no_grad()
def record(folder: Path, model: torch.nn.Module) -> None:
    """Store the oracle, from a model that holds the tool's decoded weights.

    It has a few logits with exact inputs, and each linear's product with two columns of signs.
    """
    linears = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    matrices = {name: module.weight.double() for name, module in linears.items()}
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (_SHAPE["intermediate_size"], 2), generator=generator) * 2 - 1
    products = {name: m @ signs[: m.shape[1]].double() for name, m in matrices.items()}
    dense = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**models.SMALL | _SHAPE, tie_word_embeddings=True)
    )
    held = model.state_dict()
    dense.load_state_dict({name: held[name] for name in dense.state_dict()})
    prompts = token_ids(3, 9)
    arrays = {name: product.float() for name, product in products.items()}
    arrays |= {"signs": signs.char(), "prompts": prompts, "logits": dense(prompts).logits[:, -1]}
    np.savez(folder / ORACLE, **{name: tensor.numpy() for name, tensor in arrays.items()})
