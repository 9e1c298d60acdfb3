"""A test double of Humming's compiled kernels, and of the two that vLLM's experts call beside them.

Its Python is the real one: schemas, validation, padding and the choice of tiles. The stand-ins keep
codes and scales in their stored order, and narrow a result where the real epilogue does.
"""

import functools
import json
from types import SimpleNamespace

import torch
from scipy.linalg import hadamard
from torch.nn import functional

# An H100's.
_DEVICE = {
    "index": 0,
    "name": "test double",
    "is_ppu": False,
    "sm_count": 132,
    "max_threads_per_block": 1024,
    "max_threads_per_sm": 2048,
    "max_registers_per_sm": 65536,
    "l2_cache_size": 50 * 2**20,
    "l2_cache_size_mb": 50,
    "l1_cache_size": 256 * 2**10,
    "default_smem_size": 48 * 2**10,
    "max_smem_size": 227 * 2**10,
    "memory_bandwidth_gbps": 3350,
    "tensorcore_tops": {"float16": 990, "bfloat16": 990, "int8": 1980, "float8e4m3": 1980},
}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def install(capability):
    from humming import config, device, ops, transform
    from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe as experts

    major, minor = divmod(capability, 10)
    info = SimpleNamespace(**_DEVICE, sm_version=capability, sm_major=major, sm_minor=minor)
    device._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=lambda _: info)
    transform.DeviceInfo = lambda _: info
    config.LayerConfig.check_device = lambda *_: None
    config.LayerConfig.use_native_dequant = False  # It would ask the compiler.
    torch.cuda._exchange_device, torch.cuda._maybe_exchange_device = lambda i: i, lambda i: i
    torch.accelerator.current_device_index, torch.cuda.current_device = lambda: 0, lambda: 0
    properties = SimpleNamespace(name=info.name, multi_processor_count=2)
    torch.cuda.get_device_properties = lambda _: properties
    transform.transform_humming_tensors = functools.partial(_keep, transform.check_and_pad_tensors)
    vars(ops).update(convert_weight=_recode, process_input=_process_input, humming_gemm=_gemm)
    vars(experts).update(moe_align_block_size=_align, moe_fused_mul_sum=_weighted_sum)


def unpack(words, bits):
    """Return the unsigned codes that int32 words hold along their last dimension."""
    return ((words[..., None] >> torch.arange(0, 32, bits)) & (2**bits - 1)).flatten(-2)


def _keep(check_and_pad, config, tensors, **_):
    padded = check_and_pad(config, tensors)
    read = padded.keys() & {"weight", "weight_scale", "weight_scale_2", "zero_point"}
    return {name: padded[name].clone() for name in read}


def _recode(words, source, target, check_only=False, inplace=False):
    """From unsigned codes to a sign and a magnitude, which cannot hold the lowest code."""
    bits = int(source.removeprefix("uint"))
    values = unpack(words, bits) - 2 ** (bits - 1)
    if check_only:
        return values.min() > -(2 ** (bits - 1))
    codes = (values.abs() + (values < 0) * 2 ** (bits - 1)).unflatten(-1, (-1, 32 // bits))
    return (codes << torch.arange(0, 32, bits)).sum(-1).int()


def _process_input(
    inputs, *, quant_dtype, hadamard_block_size, outputs=None, activation_type="none", **rest
):
    assert inputs.ndim == 2 and inputs.is_contiguous() and rest.get("layout", "normal") == "normal"
    x, block, scales = inputs.double(), hadamard_block_size or 1, None
    if activation_type != "none":
        assert activation_type == "binary_split" and rest["activation_impl"] == _silu_times_up()
        gate, up = x.chunk(2, dim=1)
        x = functional.silu(gate) * up
    assert block <= 512 and x.shape[1] % block == 0
    x = (x.reshape(-1, block) @ torch.tensor(hadamard(block) / block**0.5)).view(x.shape)
    if quant_dtype:
        assert (quant_dtype, rest["quant_mode"]) == ("int8", "dynamic_token")
        scales = (x.abs().amax(1, keepdim=True) / 127).float().clamp(1e-30)
    x = (x / scales).round().char() if quant_dtype else x.to(inputs.dtype)
    return x if outputs is None else outputs.copy_(x), None, scales


def _values(kind, weight, zero_point):
    """Return the codes' values, and what each group takes from them."""
    bits = kind.num_bits
    codes, top = unpack(weight, bits), 2 ** (bits - 1)
    if not kind.is_floating_point_type:
        return codes, torch.tensor(top) if zero_point is None else unpack(zero_point.mT, bits).mT
    if (bits, kind.exponent_bits) == (8, 4):
        return codes.byte().view(torch.float8_e4m3fn), torch.tensor(0)
    magnitude = _E2M1[codes % top] if kind.exponent_bits else codes % top
    return magnitude * (1 - 2 * (codes // top)), torch.tensor(0)


def _gemm(layer_config, inputs, weight, weight_scale, weight_scale_2, input_scale, **rest):
    from humming import dtypes

    config = SimpleNamespace(**json.loads(layer_config))
    kind, dtype = dtypes.DataType.from_str(config.b_dtype), weight_scale.dtype
    rows, columns = config.shape_n - config.pad_shape_n, config.shape_k - config.pad_shape_k
    assert inputs.shape[1] == columns and rest["bias"] is None and not rest["locks"].any()
    assert config.pad_shape_n % 8 == 0 and config.pad_shape_k * inputs.element_size() % 16 == 0
    assert inputs.dtype == (torch.int8 if config.a_dtype == "int8" else dtype)
    values, zeros = _values(kind, weight, rest["zero_point"])
    values = values.double().unflatten(-1, (weight_scale.shape[-1], -1)) - zeros[..., None]
    last = weight_scale[..., :rows, 0]
    if config.weight_scale_group_size:
        values, last = values * weight_scale[..., None], torch.ones_like(last)
    values = values.flatten(-2)[..., :rows, :columns]
    x = inputs.double() * (1 if input_scale is None else input_scale)
    factor = torch.ones(len(values)) if weight_scale_2 is None else weight_scale_2
    if not config.num_experts:
        return (x @ values.T * factor[0]).to(dtype) * last
    for block, expert in zip(rest["sorted_ids"], rest["expert_ids"], strict=True):
        product = x[block // rest["top_k"]] @ values[expert].T * factor[expert]
        rest["outputs"][block] = product.to(dtype) * last[expert]
    return rest["outputs"]


def _align(topk_ids, expert_map, **_):
    """Return each expert's picks as a list, which only the stand-in above reads."""
    local = (topk_ids if expert_map is None else expert_map[topk_ids]).flatten()
    present = local[local >= 0].unique()
    return [(local == expert).nonzero().flatten() for expert in present], present, None


def _weighted_sum(inputs, topk_weights, topk_ids, expert_map, outputs, num_valid_tokens):
    here = topk_ids >= 0 if expert_map is None else expert_map[topk_ids] >= 0
    outputs.copy_((inputs.double() * topk_weights[..., None]).where(here[..., None], 0).sum(1))


def _silu_times_up():
    """Return vLLM's C expression for it."""
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.quantization.utils.humming import activation

    return activation._HUMMING_ACTIVATIONS[MoEActivation.SILU]["activation_impl"]
