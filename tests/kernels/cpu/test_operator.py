"""The operator by which a compiled model calls the kernels, and the matmul of a dense head."""

import weakref

import pytest
import torch

from tests.kernels.cases import CPU, random_weight
from tests.ops.cases import assert_product
from vllm_ext_ascend import kernels
from vllm_ext_ascend.kernels import Matmul
from vllm_ext_ascend.kernels.base import HALVES
from vllm_ext_ascend.kernels.cpu.dense import DenseLinear
from vllm_ext_ascend.weights.scheme import Scheme


def prepared(scheme):
    weight, dense = random_weight(scheme, 40, 128)
    kernel = kernels.select(Matmul.of(weight, torch.bfloat16), CPU)
    return kernel, kernel.prepare(weight), dense


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("scheme", [Scheme(4, 32, True), Scheme(8)], ids=str)
def test_a_compiled_call_runs_no_python(scheme, biased, monkeypatch):
    kernel, operands, dense = prepared(scheme)
    bias = torch.randn(40).bfloat16() if biased else None
    monkeypatch.setattr(kernel, "has_operator", True)  # Even where torch's matmul wins some counts.
    monkeypatch.setattr(kernel, "apply", None)
    torch.compiler.reset()
    call = torch.compile(kernels.matmul, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (2, 150):
        x = torch.randn(128, tokens, 2).bfloat16().permute(1, 2, 0)
        assert_product(call(kernel, x, operands, bias), x, dense, bias)


def test_it_keeps_no_tensor_and_refuses_inputs_that_do_not_fit():
    kernel, operands, _ = prepared(Scheme(8))
    x = torch.randn(3, 128).bfloat16()
    out = kernel.call_operator(x, operands, None)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, out)]
    assert kernel.call_operator(x[:0], operands, None).shape == (0, 40)
    with pytest.raises(ValueError, match="do not fit"):
        kernel.call_operator(x.float(), operands, None)
    with pytest.raises(ValueError, match="do not fit"):
        kernel.call_operator(x[:, :100], operands, None)
    with pytest.raises(ValueError, match="contiguous"):
        kernel.call_operator(x, [tensor.mT for tensor in operands], None)
    del x, out
    assert [storage() for storage in storages] == [None, None]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_dense_head(dtype):
    torch.manual_seed(0)
    weight, bias = torch.randn(75, 133).to(dtype), torch.randn(75).to(dtype)
    linear = DenseLinear(weight)
    for tokens in (1, 2, 5, 70):
        x = torch.randn(tokens, 133).to(dtype)
        assert_product(linear(x, weight, bias), x, weight.double(), bias)
    assert_product(linear(x, weight[:9], None), x, weight[:9].double(), None)
