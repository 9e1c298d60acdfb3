"""Small targets with drafters that are mostly right. Each returns its `speculative_config` too."""

import json
import shutil

import torch
import transformers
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


def dflash(folder, method="dflash", architecture="DFlashDraftModel", **options):
    """It reads two layers' hidden states. Its weights are random, so it is seldom right."""
    target, drafter = folder / "target", folder / "drafter"
    models.untied_llama(target)
    models.edit_tensors(target, lambda tensors: _follow_the_last_token(tensors, 0.1))
    models.save(transformers.Qwen3Model, transformers.Qwen3Config(**models.SMALL), drafter, seed=1)

    def add_inputs(tensors):
        del tensors["embed_tokens.weight"]
        tensors["fc.weight"] = (torch.randn(WIDTH, 2 * WIDTH) / WIDTH**0.5).bfloat16()
        tensors["hidden_norm.weight"] = torch.ones(WIDTH).bfloat16()

    models.edit_tensors(drafter, add_inputs)
    block = {"mask_token_id": 3, "target_layer_ids": [0, 1]} | options
    models.edit_config(drafter, architectures=[architecture], dflash_config=block, **block)
    return target, {"method": method, "model": str(drafter)}


def dflash2(folder):
    """Convolutions join a block's tokens, and a selector picks a path through their candidates."""
    sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 16, "selector_top_k": 4}
    pair = dflash(folder, "dflash", "DFlash2DraftModel", **sizes)
    shapes = {"candidate_selector.hidden_projection.weight": (16, WIDTH)}
    for side in ("predecessor", "successor"):
        shapes[f"candidate_selector.{side}_codebook"] = models.VOCAB, 16
    for conv in (f"layers.{n}.{part}_conv" for n in (0, 1) for part in ("attention", "mlp")):
        shapes |= {
            f"{conv}.base_kernel": (2, 2, WIDTH),
            f"{conv}.kernel_projection.weight": (32, WIDTH),
        }
    added = {name: (torch.randn(shape) / 8).bfloat16() for name, shape in shapes.items()}
    models.edit_tensors(folder / "drafter", lambda tensors: tensors.update(added))
    return pair


def dspark(folder):
    """Its table for the token before is the model's own, and outweighs its layers."""
    target, drafter = dflash(folder, "dspark", "Qwen3DSparkModel", markov_rank=WIDTH)
    its = load_file(target / "model.safetensors")
    first, second = (
        its["model.embed_tokens.weight"] * its["model.norm.weight"],
        its["lm_head.weight"],
    )
    tables = {"markov_head.markov_w1.weight": 8 * first, "markov_head.markov_w2.weight": second}
    models.edit_tensors(folder / "drafter", lambda tensors: tensors.update(tables))
    return target, drafter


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
