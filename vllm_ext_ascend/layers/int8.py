"""Round `fp8_int4` weights again as they load, where int8 has the faster kernel."""

import functools

import torch

from vllm_ext_ascend import kernels
from vllm_ext_ascend.kernels.ascend.operands import VendorKernel
from vllm_ext_ascend.layers.options import VARIABLE, Options
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.weights.scheme import INT8
from vllm_ext_ascend.weights.weight import QuantizedWeight


def maybe_int8(weight: QuantizedWeight, dtype: torch.dtype, options: Options) -> QuantizedWeight:
    if not options.as_int8(weight.scheme, dtype):
        return weight
    matmul = kernels.Matmul(INT8, weight.rows, weight.columns, dtype, dtype)
    if not isinstance(kernels.select(matmul, weight.codes.device, repack=False), VendorKernel):
        size = f"{weight.rows} × {weight.columns}"
        _say(f"{weight.scheme} weights of {size} stay exact: no int8 kernel takes them")
        return weight
    _say(f"{weight.scheme} linears are rounded to {INT8}; {VARIABLE}=none keeps them exact")
    return weight.to_int8(dtype)


@functools.cache
def _say(line: str) -> None:
    logger.info(line)
