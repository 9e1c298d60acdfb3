"""The right answers, from torch's float8 type and from Transformers. Nothing of the plugin."""

import torch
import transformers
from safetensors.torch import load_file


def decode(weight, scale):
    """Return the float64 values of a stored weight: float8_e4m3fn, or uint8 for int4."""
    if weight.dtype == torch.float8_e4m3fn:
        return weight.double() * scale.double()
    nibbles = torch.empty(weight.shape[0], 2 * weight.shape[1], dtype=torch.float64)
    nibbles[:, 0::2], nibbles[:, 1::2] = weight % 16, weight // 16
    nibbles[nibbles >= 8] -= 16
    return nibbles * scale.double().repeat_interleave(16, dim=1)


def stored_tensors(folder):
    return {n: t for shard in folder.glob("*.safetensors") for n, t in load_file(shard).items()}


def decoded_tensors(folder):
    tensors = stored_tensors(folder)
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        weight = name.removesuffix("_scale")
        tensors[weight] = decode(tensors[weight], tensors.pop(name))
    return {name: t if t.dtype == torch.int64 else t.float() for name, t in tensors.items()}


def transformers_model(folder):
    """Return a float32 Transformers model that holds the checkpoint's decoded weights."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        None,
        config=config,
        state_dict=decoded_tensors(folder),
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    return model.eval()


@torch.no_grad()
def next_logits(folder, prompts):
    model = transformers_model(folder)
    return torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts])
