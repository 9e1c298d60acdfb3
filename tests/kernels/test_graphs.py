"""Every kernel inside a CUDA or ACL graph."""

import pytest
import torch

from tests.kernels.cases import SCHEMES, random_weight
from tests.ops.cases import assert_product
from vllm_ext_ascend import kernels
from vllm_ext_ascend.diagnostics.timing import capture, usual_dtype
from vllm_ext_ascend.weights.scheme import FP8


@pytest.fixture(params=[pytest.param(k, marks=getattr(pytest.mark, k)) for k in ("cuda", "npu")])
def device(request):
    return torch.device(request.param, 0)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_replayed_matmul_reads_new_inputs(device, scheme):
    (weight, dense), dtype = random_weight(scheme, 256, 1024), usual_dtype(device)
    kernel = kernels.select(kernels.Matmul.of(weight, dtype), device)
    operands, bias = kernel.prepare(weight.to(device)), torch.randn(256).to(dtype)
    for tokens in kernel.token_counts():
        x = torch.randn(tokens, 1024).to(dtype)
        given = torch.zeros_like(x).to(device), operands, bias.to(device)
        graph, result = capture(lambda given=given: kernels.matmul(kernel, *given), device)
        given[0].copy_(x)
        graph.replay()
        assert_product(result.cpu(), x, dense, bias, kernel.slack)


def test_a_replayed_lookup_reads_new_ids(device):
    (table, dense), ids = random_weight(FP8, 50, 256), torch.tensor([49, 0, 7])
    table, inputs, dtype = table.to(device), torch.zeros_like(ids).to(device), usual_dtype(device)
    graph, result = capture(lambda: table.lookup(inputs, dtype), device)
    inputs.copy_(ids)
    graph.replay()
    assert torch.equal(result.cpu(), dense[ids].to(dtype))
