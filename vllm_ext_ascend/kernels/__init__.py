"""Matmuls on quantized weights. They know no file and no vLLM layer.

kernel = select(Matmul.of(weight, dtype), device)    # once, at load
operands = kernel.prepare(weight)
y = matmul(kernel, x, operands, bias)
"""

from vllm_ext_ascend.kernels.base import Kernel, Matmul
from vllm_ext_ascend.kernels.dispatch import matmul
from vllm_ext_ascend.kernels.selection import active, select

__all__ = ["Kernel", "Matmul", "active", "matmul", "select"]
