"""Random Qwen3-Next and LongCat-Flash checkpoints with MTP tensors, in the published layouts.

Their drafters are planted. Every block's output is scaled by `mixing`, and the drafter's first
projection mostly passes the embedding on, so both models mostly follow the last token alone.
"""

import json
import random

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import models

LONGCAT = {
    "vocab_size": models.VOCAB,
    "hidden_size": 128,
    "num_layers": 2,
    "num_attention_heads": 4,
    "ffn_hidden_size": 256,
    "expert_ffn_hidden_size": 64,
    "n_routed_experts": 6,
    "zero_expert_num": 3,
    "moe_topk": 3,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,  # The one size that vLLM's CPU kernel has.
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,  # As published. CUDA takes only a few such shapes.
    "max_position_embeddings": 512,
}
_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight")


def qwen3_next(folder, mixing, **changes):
    config = transformers.Qwen3NextConfig(**models.QWEN3_NEXT | changes)
    models.save(transformers.Qwen3NextForCausalLM, config, folder)
    source = f"model.layers.{config.layer_types.index('full_attention')}."

    def add_drafter(tensors):
        _weaken(tensors, mixing)
        for name, tensor in tensors.items():  # A long memory, so that a wrong state shows.
            if name.endswith("conv1d.weight"):
                tensor.normal_(std=0.5)
            elif name.endswith("A_log"):
                tensor.fill_(-2)
        for index in range(changes.get("num_nextn_predict_layers", 1)):
            tensors |= _twins(tensors, source, f"mtp.layers.{index}.")
        tensors["mtp.fc.weight"] = _projection(config.hidden_size, mixing)
        tensors["mtp.norm.weight"] = _nudged(tensors["model.norm.weight"], mixing)
        for name in ("mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight"):
            tensors[name] = _nudged(torch.zeros(config.hidden_size), mixing)

    models.edit_tensors(folder, add_drafter)


def longcat(folder, mixing, own_embedding=False, published=True):
    """Unless `published`, the config and the experts stay as Transformers saves them."""
    config = transformers.LongcatFlashConfig(**LONGCAT)
    models.save(transformers.LongcatFlashForCausalLM, config, folder)
    layer = "model.mtp.layers.0."

    def add_drafter(tensors):
        _weaken(tensors, mixing)
        for name, tensor in list(tensors.items()):
            if name.endswith("e_score_correction_bias"):
                tensors[name] = 0.05 * torch.randn(tensor.shape)
            elif name.endswith("post_attention_layernorm.0.weight"):  # Identity experts pass it on.
                tensors[name] = _nudged(torch.ones(tensor.shape), mixing)
            elif published and any(f".experts.{identity}." in name for identity in (6, 7, 8)):
                del tensors[name]
        for part in ("self_attn", "input_layernorm", "post_attention_layernorm"):
            tensors |= _twins(tensors, f"model.layers.0.{part}.1.", f"{layer}{part}.")
        tensors |= _twins(tensors, "model.layers.0.mlps.0.", f"{layer}transformer_layer.mlp.")
        tensors[f"{layer}eh_proj.weight"] = _projection(config.hidden_size, mixing)
        tensors["model.mtp.norm.weight"] = _nudged(tensors["model.norm.weight"], mixing)
        for name in (f"{layer}enorm.m.weight", f"{layer}hnorm.m.weight"):
            tensors[name] = _nudged(torch.ones(config.hidden_size), mixing)
        table = tensors["model.embed_tokens.weight"]
        tensors["model.mtp.embed_tokens.weight"] = _nudged(table, 1.0 if own_embedding else 0.0)

    models.edit_tensors(folder, add_drafter)
    if published:
        models.edit_config(
            folder,
            num_hidden_layers=None,
            rope_parameters=None,
            rope_theta=1e7,
            zero_expert_type="identity",
            mla_scale_q_lora=True,
            mla_scale_kv_lora=True,
        )


def shuffle_shards(folder, count=5):
    """Deal the tensors out at random, so that no layer is whole in any shard."""
    tensors = load_file(folder / "model.safetensors")
    names = random.Random(0).sample(sorted(tensors), len(tensors))
    shard_of = {name: f"model-{index % count}.safetensors" for index, name in enumerate(names)}
    for shard in set(shard_of.values()):
        save_file({n: tensors[n] for n in names if shard_of[n] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


def to_block_fp8(folder, chosen, ignored):
    """Store the `chosen` projections in FP8 blocks of 128 by 128, as the FP8 releases do."""

    def convert(tensors):
        for name in [n for n, t in tensors.items() if t.ndim == 2 and chosen(n)]:
            rows, columns = tensors[name].shape
            scale = 2.0 ** -torch.randint(6, 10, (-(-rows // 128), -(-columns // 128)))
            spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
            tensors[name] = (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale

    torch.manual_seed(0)
    models.edit_tensors(folder, convert)
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    blocks = {"weight_block_size": [128, 128], "ignored_layers": ignored}
    models.edit_config(folder, quantization_config=method | blocks)


def _weaken(tensors, mixing):
    table = tensors["model.embed_tokens.weight"]
    table /= table.std()
    for name in tensors:
        if name.endswith(_OUTPUTS):
            tensors[name] *= mixing


def _twins(tensors, source, prefix):
    """Return tensors shaped and scaled like those under `source`, with their values shuffled."""
    return {
        prefix + name.removeprefix(source): t.flatten()[torch.randperm(t.numel())].view(t.shape)
        for name, t in tensors.items()
        if name.startswith(source)
    }


def _projection(width, mixing):
    noise = torch.randn(width, 2 * width) * 0.5 * mixing / (2 * width) ** 0.5
    return (torch.eye(width, 2 * width) + noise).bfloat16()


def _nudged(tensor, mixing):
    return (tensor + 0.3 * mixing * torch.randn(tensor.shape)).bfloat16()
