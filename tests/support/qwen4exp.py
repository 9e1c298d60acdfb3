"""A small Qwen4Exp, dense and in its two published layouts. Nothing of the plugin."""

import functools
import json
import re

import torch
import transformers

from tests.support import float_layouts, layouts, models, near_ties, oracle
from tests.support.tokenizer import tiny_tokenizer

LAYERS = "model.language_model.layers"
TABLE = f"{LAYERS}.0.ple.ple_embedding.ngram_embedding"
OPTIONS = {"language_model_only": True, "max_num_batched_tokens": 64, "max_num_seqs": 3}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_TEXT = models.QWEN3_NEXT | {
    "head_dim": 128,
    "rope_parameters": _ROPE | {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
    "moe_intermediate_size": 1024,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 16,
    "mtp_num_hidden_layers": 1,
    # Four heads of 64 columns, in three shards, of which two ranks share the second.
    **{"ple_layer_ids": [1], "heads_per_ngram": 2, "ple_embed_dim": 256},
    **{"ngram_vocab_size_base": 500, "split_ngram_parts": 3},
    # A query attends to four groups of four tokens, and to the group that it has begun.
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    **{"indexer_budget": 16, "indexer_compress_ratio": 4},
}


def save(folder, planted=False):
    """It needs the Transformers of `.venv-next`.

    A `planted` model leans on its last token, so that its drafter is often right.
    """
    vision = models.VISION | {"intermediate_size": 96}
    config = transformers.Qwen4ExpConfig(
        text_config=_TEXT, vision_config=vision, **models.VISION_TOKENS
    )
    models.save(transformers.Qwen4ExpForConditionalGeneration, config, folder)
    models.save_processor(folder, tiny_tokenizer())
    models.edit_tensors(folder, functools.partial(_strengthen_and_add_a_drafter, planted=planted))


def _strengthen_and_add_a_drafter(tensors, planted):
    for name, tensor in list(tensors.items()):
        if name.endswith("conv1d.weight"):
            tensor.normal_(std=0.1 if ".ple." in name else 0.5)
        elif name.endswith("embed_tokens.weight"):
            tensor *= 16 if planted else 2
        elif name.endswith(("self_attn.o_proj.weight", "ple.value_proj.weight")):
            tensor *= 3
        elif ".experts." in name and "down_proj" in name:
            tensor *= 2
        elif name.endswith("A_log"):
            tensor.fill_(-2)
        if name.startswith(f"{LAYERS}.1."):
            twin = tensor + 0.3 * tensor.std() * torch.randn_like(tensor)
            tensors[name.replace(f"{LAYERS}.1", "mtp.layers.0")] = twin
        elif ".hyper_connection_mixer." in name:
            tensors[name.replace("model.language_model", "mtp")] = tensor.clone()
    own = {
        "fc_embedding": torch.eye(128) + 0.01 * torch.randn(128, 128),
        "fc_hidden": 0.02 * torch.randn(128, 128),
        "pre_fc_norm_embedding": 0.1 * torch.randn(128),
        "pre_fc_norm_hidden": 0.1 * torch.randn(512),
    }
    tensors |= {f"mtp.{name}.weight": tensor.bfloat16() for name, tensor in own.items()}


def publish(folder, kind, planted=False):
    """In Qwen's "fp8" or NVIDIA's "nvfp4", with the decoded twin at `layouts.decoded(folder)`."""
    save(dense := folder.with_name(f"{folder.name}-dense"), planted)
    experts = r".*\.mlp\.experts\.\d+\."
    if kind == "fp8":
        float_layouts.save(dense, folder, "fp8-block", experts)
    else:
        float_layouts.save(dense, folder, "modelopt", f"model{experts}")
        (folder / "hf_quant_config.json").unlink()
    values = {}

    def quantize_the_rest(tensors):
        shards = [name for name in tensors if name.startswith(TABLE)]
        scale = (max(tensors[name].abs().max() for name in shards) / 448).reshape(1)
        tensors[f"{TABLE}.weight_scale"] = scale
        for name in shards:
            codes = (tensors[name].float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[name], values[name] = codes, codes.float() * scale
        for name, tensor in list(tensors.items()):
            if re.match(f"mtp{experts}", name) and tensor.dtype == torch.bfloat16:
                parts = float_layouts.fp8(tensor.float(), (128, 128), torch.bfloat16)
                tensors[name], tensors[f"{name}_scale_inv"], values[name] = parts

    models.edit_tensors(folder, quantize_the_rest)
    models.edit_tensors(layouts.decoded(folder), lambda tensors: tensors.update(values))
    models.edit_config(folder, quantization_config=_declared(kind, oracle.stored_tensors(folder)))
    return folder


def _declared(kind, tensors):
    dense = sorted(n.removesuffix(".weight") for n, t in tensors.items() if _is_dense_matrix(t))
    if kind == "fp8":
        blocks = {"weight_block_size": [128, 128], "activation_scheme": "dynamic"}
        return {"quant_method": "fp8", "modules_to_not_convert": dense, **blocks}
    layers = {f"{LAYERS}.{n}.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16} for n in "01"}
    layers["mtp.layers.0.mlp.experts"] = {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}
    layers[TABLE] = {"quant_algo": "FP8"}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return {"quant_method": "modelopt", "ignore": dense, **mixed}


def _is_dense_matrix(tensor):
    return tensor.dtype == torch.bfloat16 and min(tensor.shape, default=0) > 2 == tensor.ndim


def reference(twin):
    model = oracle.transformers_model(twin)
    return near_ties.either_way(model, model.model.language_model.layers[1].self_attn.indexer)


@torch.no_grad()
def draft_logits(twin, tokens):
    """Return the first draft's logits after `tokens`, the last of which the target has chosen.

    Transformers has no MTP for this model. The drafter is one of its layers, behind a sum of two
    projections: of the next token's embedding, and of each of the target's streams.
    """
    target, drafter = oracle.transformers_model(twin), oracle.transformers_model(twin)
    stored = oracle.decoded_tensors(twin)
    body, own = target.model.language_model, drafter.model.language_model
    streams = []
    body.layers[1].register_forward_hook(lambda _, __, output: streams.append(output))
    target(torch.tensor([tokens[:-1]]), use_cache=False)

    def projected(x, name):
        gain = 1 + stored[f"mtp.pre_fc_norm_{name}.weight"]
        normed = torch.nn.functional.rms_norm(x, x.shape[-1:], gain, 1e-6)
        return normed.unflatten(-1, (-1, 128)) @ stored[f"mtp.fc_{name}.weight"].T

    following = torch.tensor([tokens[1:]])
    mixed = projected(body.embed_tokens(following), "embedding") + projected(streams[0], "hidden")
    own.layers[0].register_forward_hook(lambda *_: mixed.flatten(-2))
    for prefix, module in (("layers.0", own.layers[1]), ("hyper_connection_mixer", None)):
        for name, parameter in (module or own.hyper_connection_mixer).named_parameters():
            parameter.copy_(_stacked(stored, f"mtp.{prefix}.{name}"))
    return drafter(following, use_cache=False).logits[0, -1]


def _stacked(stored, name):
    if name in stored:
        return stored[name]
    block, _, leaf = name.rpartition(".")
    parts = leaf.split("_")[:-1]
    experts = ([stored[f"{block}.{n}.{part}_proj.weight"] for part in parts] for n in range(4))
    return torch.stack([*map(torch.cat, experts)])


def save_config(folder):
    """Save a config alone, for any Transformers, and return an output layer for it."""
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
