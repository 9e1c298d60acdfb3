"""Fill a Transformers model, built on the meta device, from a checkpoint."""

from torch import nn

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.loading import load_checked, require_exactly
from vllm_ext_ascend.files.shards import Checkpoint
from vllm_ext_ascend.transformers.modules import quantized
from vllm_ext_ascend.weights.fp8_int4 import Fp8Int4, declared_quantization, is_compressed

_UNUSED = ("lm_head.", "mtp.")


def load_checkpoint(model: nn.Module, checkpoint: Checkpoint) -> None:
    """The published checkpoint declares no quantization, so Transformers would use no quantizer."""
    declared = declared_quantization(checkpoint.config) or {}
    headers = {n: h for n, h in checkpoint.headers().items() if not n.startswith(_UNUSED)}
    if (method := declared.get("quant_method", METHOD)) != METHOD and (
        any(name.endswith((".weight_packed", ".qweight")) for name in headers)
        or any(header.dtype == "I8" for header in headers.values())
    ):
        raise InputError(
            f"WeMMEmbedding loads dense and {METHOD} weights, not {method}; serve this checkpoint "
            f"with vLLM, or quantize with --scheme {METHOD}"
        )
    layout = Fp8Int4(declared)
    compressed = any(is_compressed(name, header) for name, header in headers.items())
    modules = layout.read(headers) if compressed else {}
    shapes = {name: header.shape for name, header in headers.items()}
    for name, module in modules.items():
        shapes[f"{name}.weight"] = (module.rows, module.columns)
        del shapes[f"{name}.weight_scale"]
    require_exactly({name: p.shape for name, p in model.named_parameters()}, shapes)
    tensors = load_checked(dict, ((n, t.clone()) for n, t in checkpoint.read_many(headers)))
    for name in modules:
        stored = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        model.set_submodule(name, quantized(name, model.get_submodule(name), *stored))
    model.load_state_dict(tensors, assign=True)
