"""Small random models in the published layouts. Each function saves one to a folder."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tokenizer import tiny_tokenizer

VOCAB = 300  # No multiple of 64, so vLLM pads it.
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# vLLM's CPU kernels for the gated delta net need heads of 128, and BF16.
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# Every token goes to every expert, since BF16 flips the routing of a random model.
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
# Two value heads to a key head, as published. With one, stock vLLM stops on CUDA.
QWEN3_NEXT = SMALL | DELTA_NET | EXPERTS | {"linear_num_value_heads": 4}
VISION = {
    "depth": 2,
    "hidden_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 64,
}
VISION_TOKENS = {
    "vision_start_token_id": 3,
    "vision_end_token_id": 4,
    "image_token_id": 5,
    "video_token_id": 6,
}


def save(model_class, config, folder, seed=0, **options):
    """Give every matrix its own magnitude, so that mixing up two scales shows."""
    torch.manual_seed(seed)
    model = model_class(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5 * 2 ** (torch.rand(()) * 1.5 - 1))
            elif parameter.ndim == 3 and "experts" in name:  # Or they would hardly count.
                sizes = 2 ** torch.linspace(-0.5, 0.25, len(parameter))[:, None, None]
                parameter *= sizes * parameter.shape[2] ** -0.5 / parameter.std()
            elif "norm" in name or name.endswith(".bias"):
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.bfloat16().save_pretrained(folder, **options)
    tiny_tokenizer().save_pretrained(folder)


def llama(folder, seed=0):
    """Tied, with biases, in several shards, and with one KV head, which ranks must share."""
    changes = {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
    config = transformers.LlamaConfig(**SMALL | changes, tie_word_embeddings=True)
    save(transformers.LlamaForCausalLM, config, folder, seed, max_shard_size="150KB")


def untied_llama(folder, seed=0):
    save(transformers.LlamaForCausalLM, transformers.LlamaConfig(**SMALL), folder, seed)


def phi3(folder):
    """Its projections are fused on disk."""
    save(transformers.Phi3ForCausalLM, transformers.Phi3Config(**SMALL), folder)


def phi(folder):
    """Its head has a bias, and its width of 200 forms no groups of 16."""
    config = transformers.PhiConfig(**SMALL | {"intermediate_size": 200, "num_key_value_heads": 4})
    config.n_inner = 200  # The name that vLLM reads.
    save(transformers.PhiForCausalLM, config, folder)


def gemma2(folder):
    """It has no head module, and a soft cap low enough to matter."""
    config = transformers.Gemma2Config(
        **SMALL, final_logit_softcapping=2.0, query_pre_attn_scalar=32
    )
    save(transformers.Gemma2ForCausalLM, config, folder)


def deepseek_v3(folder, seed=0):
    """Latent attention, then a dense layer and one of routed and shared experts."""
    shapes = {k: v for k, v in SMALL.items() if k != "head_dim"} | {"num_key_value_heads": 4}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    config = transformers.DeepseekV3Config(
        **shapes, **experts, moe_intermediate_size=64, first_k_dense_replace=1, q_lora_rank=64
    )
    config.topk_method, config.scoring_func = "noaux_tc", "sigmoid"  # Only vLLM reads these.
    save(transformers.DeepseekV3ForCausalLM, config, folder, seed)


def qwen3_next(folder):
    config = transformers.Qwen3NextConfig(**QWEN3_NEXT)
    save(transformers.Qwen3NextForCausalLM, config, folder)


def qwen3_5(folder, vision_mlp=96, **options):
    """Multimodal and tied."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    config = transformers.Qwen3_5Config(
        text_config=SMALL | DELTA_NET | {"rope_parameters": rope, "tie_word_embeddings": True},
        vision_config=VISION | {"intermediate_size": vision_mlp},
        tie_word_embeddings=True,
        **VISION_TOKENS,
        **options,
    )
    save(transformers.Qwen3_5ForConditionalGeneration, config, folder, save_original_format=False)
    save_processor(folder, tiny_tokenizer())


def save_processor(folder, tokenizer):
    patches = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    size = {"shortest_edge": 32 * 32, "longest_edge": 128 * 128 * 4}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=size, **patches),
        video_processor=transformers.Qwen3VLVideoProcessor(size=size, **patches),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)


def edit_tensors(folder, change):
    """Let `change` edit a model's tensors as one dict, and save them as one file."""
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        shard.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    change(tensors)
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")


def edit_config(folder, **changes):
    """Set keys of config.json; None removes one."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None or key not in changes}
    (folder / "config.json").write_text(json.dumps(kept))
