"""WeMM on what vLLM uses for a GPU alone."""

import torch

from tests.support import oracle
from tests.support.engine import configured, in_process

BACKBONE = "Qwen3_5ForConditionalGeneration"


def graphs_on_cuda(folder):
    from vllm.config import vllm as module

    overrides = {"architectures": ["WeMMEmbedding"]}
    with configured(folder, runner="pooling", hf_overrides=overrides) as config:
        module.default_breakable_cudagraph_architectures = lambda: module._QWEN3_5_ARCHITECTURES
        return config.model_config.architecture, config._uses_breakable_cudagraph_by_default()


def test_its_own_name_keeps_the_graphs_of_its_backbone(dense):
    assert in_process(graphs_on_cuda, dense) == ("WeMMEmbedding", True)


@torch.inference_mode()
def read_back(folder):
    """Return what each compressed layer makes of an identity matrix, or of all ids."""
    from vllm import ModelRegistry
    from vllm.model_executor.model_loader import get_model

    ModelRegistry.register_model(BACKBONE, f"vllm.models.qwen3_5.nvidia.model:{BACKBONE}")
    with configured(folder, dtype="bfloat16", runner="pooling", quantization="fp8_int4") as config:
        model = get_model(vllm_config=config)
    found = {}
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if type(method).__name__ == "QuantizedLinearMethod":
            matrix = method.apply(layer, torch.eye(layer.input_size, dtype=torch.bfloat16)).T
            parts = matrix.split([part.rows for part in method.parts])
            found |= {p.name: m for p, m in zip(method.parts, parts, strict=True)}
        elif type(method).__name__ == "QuantizedEmbeddingMethod":
            found["embed_tokens"] = method.embedding(layer, torch.arange(layer.org_vocab_size))
    return found


def test_it_loads_into_the_classes_that_cuda_uses(published):
    stored, decoded = oracle.stored_tensors(published), oracle.decoded_tensors(published)
    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith("_scale")]
    expected = {
        "embed_tokens" if "embed_tokens" in name else name: decoded[f"{name}.weight"].bfloat16()
        for name in modules
    }
    torch.testing.assert_close(in_process(read_back, published), expected, atol=0, rtol=2**-7)
