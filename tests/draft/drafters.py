"""Small targets with drafters that are mostly right. Each returns its `speculative_config` too."""

import json
import shutil

import torch
from safetensors.torch import load_file

from tests.support import models, mtp_models

MTP = {"method": "mtp"}
WIDTH = models.SMALL["hidden_size"]


def qwen3_next(folder):
    mtp_models.qwen3_next(folder, 0.01)
    return folder, MTP


def erring_qwen3_next(folder):
    """Its drafter is often right and often wrong, and its recurrent states matter."""
    # Wide attention heads and a small state keep the cache's blocks short.
    heads = {"head_dim": 128, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    mtp_models.qwen3_next(folder, 0.25, **heads)
    return folder, MTP


def longcat(folder):
    mtp_models.longcat(folder, 0.01)
    return folder, MTP


def qwen3_5(folder):
    models.qwen3_5(folder)

    def add_drafter(tensors):
        _follow_the_last_token(tensors)
        tensors |= _copies(tensors, "model.language_model.layers.1.", "mtp.layers.0.")
        tensors["mtp.fc.weight"] = torch.eye(WIDTH, 2 * WIDTH).bfloat16()
        tensors["mtp.norm.weight"] = tensors["model.language_model.norm.weight"].clone()
        for part in ("embedding", "hidden"):
            tensors[f"mtp.pre_fc_norm_{part}.weight"] = torch.zeros(WIDTH).bfloat16()
        tensors["lm_head.weight"] = (torch.randn(models.VOCAB, WIDTH) / WIDTH**0.5).bfloat16()

    models.edit_tensors(folder, add_drafter)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    untied = {"tie_word_embeddings": False}
    models.edit_config(folder, text_config=text | untied | {"mtp_num_hidden_layers": 1}, **untied)
    return folder, MTP


def deepseek_v3(folder, mixing=0.01):
    models.deepseek_v3(folder)

    def add_drafter(tensors):
        _follow_the_last_token(tensors, mixing)
        layer = "model.layers.2."
        tensors |= _copies(tensors, "model.layers.1.", layer)
        tensors |= _copies(tensors, "model.embed_tokens.", f"{layer}embed_tokens.")
        tensors |= _copies(tensors, "model.norm.", f"{layer}shared_head.norm.")
        tensors |= _copies(tensors, "lm_head.", f"{layer}shared_head.head.")
        tensors[f"{layer}eh_proj.weight"] = torch.eye(WIDTH, 2 * WIDTH).bfloat16()
        for norm in ("enorm", "hnorm"):
            tensors[f"{layer}{norm}.weight"] = torch.ones(WIDTH).bfloat16()

    models.edit_tensors(folder, add_drafter)
    models.edit_config(folder, num_nextn_predict_layers=1)
    return folder, MTP


def attentive_deepseek_v3(folder):
    return deepseek_v3(folder, 0.25)


def eagle(folder, mixing=0.01):
    target, drafter = folder / "target", folder / "drafter"
    models.untied_llama(target)
    models.edit_tensors(target, lambda tensors: _follow_the_last_token(tensors, mixing))
    shutil.copytree(target, drafter)

    def keep_one_layer(tensors):
        kept = _copies(tensors, "model.layers.0.", "layers.0.")
        del kept["layers.0.input_layernorm.weight"]
        kept["fc.weight"] = tensors["model.norm.weight"][:, None] * torch.eye(WIDTH, 2 * WIDTH)
        tensors.clear()
        tensors |= kept

    models.edit_tensors(drafter, keep_one_layer)
    models.edit_config(drafter, num_hidden_layers=1)
    return target, {"method": "eagle", "model": str(drafter)}


def attentive_eagle(folder):
    """What it drafts depends on its cache."""
    return eagle(folder, 0.5)


def eagle3(folder):
    """It reads three layers' hidden states. Its weights are random, so it is seldom right."""
    target, drafter = attentive_eagle(folder)

    def widen(tensors):
        torch.manual_seed(0)
        for name in [name for name in tensors if name.startswith("layers.0.")]:
            tensor = tensors.pop(name)
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                tensor = torch.cat([tensor, tensor.roll(1, 1)], 1)
            tensors[name.replace("layers.0.", "midlayer.")] = tensor
        for norm in ("midlayer.input_layernorm", "midlayer.hidden_norm", "norm"):
            tensors[f"{norm}.weight"] = torch.ones(WIDTH)
        tensors["fc.weight"] = torch.randn(WIDTH, 3 * WIDTH) / (3 * WIDTH) ** 0.5
        tensors["lm_head.weight"] = torch.randn(models.VOCAB, WIDTH) / WIDTH**0.5

    models.edit_tensors(folder / "drafter", widen)
    models.edit_config(
        folder / "drafter",
        architectures=["LlamaForCausalLMEagle3"],
        draft_vocab_size=models.VOCAB,
        eagle_aux_hidden_state_layer_ids=[0, 1, 2],
    )
    return target, drafter | {"method": "eagle3"}


def _its_own_drafter(build):
    def pair(folder):
        build(folder)
        return folder, {"method": "draft_model", "model": str(folder)}

    return pair


llama, phi = _its_own_drafter(models.untied_llama), _its_own_drafter(models.phi)


def output_layer(folder):
    """Return a checkpoint's head and its bias."""
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= load_file(shard)
    weight = tensors.get("lm_head.weight", tensors.get("model.embed_tokens.weight"))
    return weight.float(), tensors.get("lm_head.bias", torch.zeros(())).float()


def _follow_the_last_token(tensors, mixing=0.01):
    for name, tensor in tensors.items():
        if name.endswith("embed_tokens.weight"):
            tensor /= tensor.std()
        elif name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            tensor *= mixing


def _copies(tensors, source, prefix):
    found = {name: tensor for name, tensor in tensors.items() if name.startswith(source)}
    return {prefix + name.removeprefix(source): tensor.clone() for name, tensor in found.items()}
