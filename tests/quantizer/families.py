"""Small random models, each with something that `quantize` must get right."""

import json

import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.transform import TransformConfig
from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix
from compressed_tensors.utils.match import match_name
from safetensors.torch import save_file

from tests.support import models, mtp_models, oracle
from tests.support.models import SMALL, deepseek_v3, gemma2, llama, phi, qwen3_5, untied_llama
from tests.support.tokenizer import tiny_tokenizer

__all__ = ["deepseek_v3", "gemma2", "llama", "phi", "qwen3_5", "untied_llama"]
CONSOLIDATED = "consolidated.safetensors"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def gemma3(folder, vision_mlp=144):
    """It has old tensor names, and vLLM builds a vision MLP of this width dense."""
    vision = {"hidden_size": 64, "intermediate_size": vision_mlp, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = SMALL | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    special = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image")}
    tiny_tokenizer().save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=special)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up.
    tokens = {f"{key}_index": getattr(tokenizer, f"{key}_id") for key in special}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, **tokens
    )
    models.save(transformers.Gemma3ForConditionalGeneration, config, folder)
    models.edit_tensors(folder, _name_the_tower_as_published)
    images = transformers.Gemma3ImageProcessor(size={"height": 28, "width": 28})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(folder)


def _name_the_tower_as_published(tensors):
    for name in [name for name in tensors if ".vision_model." not in name]:
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)


def mistral(folder):
    """It has a second copy of everything in Mistral's own format."""
    config = transformers.MistralConfig(**SMALL, sliding_window=None)
    models.save(transformers.MistralForCausalLM, config, folder, max_shard_size="300KB")
    save_file({"layers.0.attention.wq.weight": torch.ones(8, 64)}, folder / CONSOLIDATED)
    (folder / "params.json").write_text('{"dim": 128}')
    (folder / "tokenizer.model.v3").write_text("Mistral's own tokenizer")


def mixtral(folder):
    config = transformers.MixtralConfig(**SMALL, **EXPERTS)
    models.save(transformers.MixtralForCausalLM, config, folder)


def granite(folder):
    """Its experts are fused in three dimensions, under names of its own."""
    config = transformers.GraniteMoeConfig(**SMALL, **EXPERTS, initializer_range=0.1)
    models.save(transformers.GraniteMoeForCausalLM, config, folder)


def qwen3_next(folder):
    mtp_models.qwen3_next(folder, 0.3)


def longcat(folder):
    mtp_models.longcat(folder, 0.3)


def fuse_experts(tensors, transposed=False):
    """For `edit_tensors`: store each layer's experts in three dimensions."""
    end = ".0.down_proj.weight"
    for block in [name.removesuffix(end) for name in tensors if name.endswith(f"experts{end}")]:
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.{n}.{leaf}_proj.weight") for n in range(4)])
            for leaf in ("gate", "up", "down")
        )
        for leaf, fused in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
            tensors[f"{block}.{leaf}"] = fused.mT if transposed else fused


def decoded(folder):
    """Return a checkpoint's float32 tensors, as compressed-tensors or the oracle decodes them."""
    if (config := read_config(folder)["quantization_config"])["quant_method"] == "fp8_int4":
        return oracle.decoded_tensors(folder)
    tensors = oracle.stored_tensors(folder)
    for name in [n.removesuffix("_scale") for n in tensors if n.endswith(".weight_scale")]:
        scales = tensors.pop(f"{name}_scale").float()
        if (packed := tensors.pop(f"{name}_packed", None)) is not None:
            shape = torch.Size(tensors.pop(f"{name}_shape").tolist())
            tensors[name] = unpack_from_int32(packed, 32 * packed.shape[1] // shape[1], shape)
        codes = tensors[name]
        tensors[name] = codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)
        tensors[name] = _turned_back(name.removesuffix(".weight"), tensors[name], config)
    return {name: tensor.float() for name, tensor in tensors.items()}


def _turned_back(module, weight, config):
    transforms = TransformConfig(**config.get("transform_config", {"config_groups": {}}))
    for transform in transforms.config_groups.values():
        (on_inputs,) = (each for each in transform.apply if each.is_online())
        if any(match_name(module, target) for target in on_inputs.targets):
            block = transform.head_dim
            matrix = deterministic_hadamard_matrix(block, torch.float32) / block**0.5
            weight = (weight.unflatten(1, (-1, block)) @ matrix.T).flatten(1)
    return weight


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def load(folder, tensors=None, **options):
    """Load a folder in Transformers, or its config with these dense tensors."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if tensors:
        vars(config).pop("quantization_config", None)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        None if tensors else folder,
        config=config,
        state_dict=tensors,
        output_loading_info=True,
        **{"dtype": torch.float32} | options,
    )
    assert not report["missing_keys"]
    return model.eval().requires_grad_(False)
