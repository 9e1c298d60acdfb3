"""Let vLLM 0.36 take this machine for a GPU, with a test double of its compiled matmuls.

The selectors, the schemes and all the Python that pads and permutes a weight are vLLM's own. The
stand-ins keep codes in the order in which they get them, where the real kernels shuffle them.
"""

import sys
from unittest import mock

import torch

from tests.support import humming_double
from tests.support.humming_double import unpack


def pose_as(capability):
    """For the rest of the process. `capability` is 80, 90 or 100."""
    from vllm.platforms import PlatformEnum, current_platform

    type(current_platform)._enum = PlatformEnum.CUDA
    supply(capability)


def supply(capability):
    """Add a GPU's operators and properties, and leave the platform's kind as it is."""
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.worker.workspace import init_workspace_manager

    sys.modules["vllm.vllm_flash_attn"] = mock.MagicMock()  # It would load CUDA's library.
    platform, found = type(current_platform), DeviceCapability(*divmod(capability, 10))
    platform.get_device_capability = classmethod(lambda *_, **__: found)
    platform.num_compute_units = classmethod(lambda *_, **__: 2)
    _supply_operators(capability)
    torch.cuda.get_device_capability = lambda *_: tuple(found)
    humming_double.install(capability)
    init_workspace_manager(torch.device("cpu"))


def _supply_operators(capability):
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    def cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
        if capability >= 100:
            raise RuntimeError(f"Int8 not supported on SM{capability}")
        assert a.dtype == b.dtype == torch.int8 and b.stride(0) == 1
        assert bias is None or (bias.dtype, bias.numel()) == (out_dtype, b.shape[1])
        product = a.double() * scale_a @ b.double() * scale_b.view(1, -1)
        return (product if bias is None else product + bias).to(out_dtype)

    vars(ops).update(
        gptq_marlin_repack=_marlin_repack,
        machete_prepack_B=_machete_prepack,
        machete_mm=_machete,
        scaled_int8_quant=_int8_inputs,
        cutlass_scaled_mm=cutlass_scaled_mm,
    )
    marlin_utils.get_marlin_workspace = lambda _: None
    torch.ops._C.marlin_gemm = _marlin


def _product(x, codes, scales, offset):
    """`codes` are columns x rows, and the others groups x rows."""
    groups = codes.double().unflatten(0, (len(scales), -1))
    weight = groups * scales.double()[:, None] + offset.double()[:, None]
    return (x.double() @ weight.flatten(0, 1)).to(x.dtype)


def _fp8(codes):
    return codes.byte().view(torch.float8_e4m3fn)


def _int8_inputs(x, scale, zero, symmetric):
    assert (scale, zero, symmetric) == (None, None, True)
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().char(), scale, None


def _marlin_repack(b_q_weight, size_k, size_n, num_bits):
    assert b_q_weight.shape == (size_k * num_bits // 32, size_n) and b_q_weight.is_contiguous()
    assert size_k % 16 == 0 and size_n % 64 == 0
    return b_q_weight.reshape(size_k // 16, -1).clone()


def _marlin(x, out, weight, bias, scales, factor, zeros, workspace, kind, m, n, k, *_):
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms
    from vllm.scalar_type import ScalarType

    kind, groups = ScalarType.from_id(kind), len(scales)
    assert x.shape == (m, k) and scales.dtype == x.dtype and bias is None
    assert (n % 64 == 0 and k % 128 == 0) or (n % 128 == 0 and k % 64 == 0)
    codes = unpack(weight.view(-1, n).T, kind.size_bits).T
    grouped, single = (torch.tensor(order).argsort() for order in get_scale_perms())
    order = grouped if groups > 1 else single
    scales, offset = scales.view(-1, len(order))[:, order].view(groups, n).double(), kind.bias
    if kind.is_floating_point():  # Its scales carry the difference between the exponents' biases.
        codes, scales = _fp8(codes), scales / 2.0 ** (120 if x.dtype == torch.bfloat16 else 8)
    elif zeros is not None and zeros.numel():
        zeros = unpack(zeros, kind.size_bits).reshape(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]]
        offset = zeros.reshape(-1, 64)[:, grouped].view(groups, n)
    return _product(x, codes, scales, -offset * scales)


def _machete_prepack(words, a_type, b_type, group_scales_type):
    assert words.stride(0) == 1 and words.shape[1] % 128 == 0
    return words.clone()


def _machete(a, b_q, b_type, b_group_zeros, b_group_scales, b_group_size):
    assert b_group_scales.dtype == a.dtype and b_group_scales.is_contiguous()
    offset = -b_type.bias * b_group_scales.double() if b_group_zeros is None else b_group_zeros
    return _product(a, unpack(b_q.T, b_type.size_bits).T, b_group_scales, offset)
