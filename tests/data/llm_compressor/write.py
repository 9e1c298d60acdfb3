"""Let llm-compressor write the checkpoints beside this file, from a small random Llama.

It needs llmcompressor 0.13, as later ones dropped `actorder: group`, in an environment of its own.
From the root: `python -m tests.data.llm_compressor.write`.
"""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier

from tests.support import models

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "strategy": "channel"}
RECIPES = {
    "w4a16": {"group_0": {"targets": ["Linear"], "weights": INT4 | {"group_size": 64}}},
    "mixed": {
        "group_0": {
            "targets": [r"re:.*layers\.0\..*_proj$"],
            "weights": INT4 | {"symmetric": False, "actorder": "group"},
        },
        "group_1": {"targets": [r"re:.*layers\.1\.self_attn\..*_proj$"], "weights": INT8},
        "group_2": {
            "targets": [r"re:.*layers\.1\.mlp\..*_proj$"],
            "weights": INT8,
            "input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True},
        },
    },
}


def write(dense, name):
    ids = torch.randint(7, models.VOCAB, (8, 64), generator=torch.Generator().manual_seed(0))
    data = {"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}
    model = transformers.AutoModelForCausalLM.from_pretrained(dense)
    recipe = GPTQModifier(config_groups=RECIPES[name], ignore=["lm_head"])
    oneshot(model=model, dataset=Dataset.from_dict(data), recipe=recipe, num_calibration_samples=8)
    folder = Path(__file__).with_name(name)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_compressed=True)
    (folder / "recipe.yaml").unlink()
    for path in Path(dense).glob("*"):
        if path.name.startswith(("tokenizer", "chat_template")):
            shutil.copyfile(path, folder / path.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dense:
        models.untied_llama(dense)
        for name in RECIPES:
            write(dense, name)
