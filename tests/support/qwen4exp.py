"""A small Qwen4Exp. Transformers has no such class, so only its tables get weights."""

import json

import torch

from tests.support import models
from tests.support.tokenizer import tiny_tokenizer


def save_config(folder):
    """Return an output layer for it."""
    text = models.SMALL | models.DELTA_NET | models.EXPERTS | {"hc_lowrank": 16}
    text["output_gate_type"] = "sigmoid"
    config = {
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "model_type": "qwen4_exp",
        "text_config": text,
        "vision_config": models.VISION | {"intermediate_size": 96, "deepstack_visual_indexes": []},
        **models.VISION_TOKENS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    models.save_processor(folder, tiny_tokenizer())
    torch.manual_seed(0)
    return torch.randn(models.VOCAB, 128).bfloat16() / 16


def load_head_and_score(config, table, hidden):
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(torch.bfloat16):
        model = get_model_loader(config.load_config).create_model(config, config.model_config)
    embedding = ("model.language_model.embed_tokens.weight", -table)
    model.load_weights([embedding, ("lm_head.weight", table)])
    tables = [name for name, p in model.named_parameters() if p.shape[:1] == (320,)]
    return type(model).__name__, tables, model.compute_logits(hidden)
