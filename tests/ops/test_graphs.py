"""Every route inside a CUDA or ACL graph."""

import pytest
import torch

from tests.ops.cases import KINDS, assert_product, dense, random_case
from vllm_ext_ascend import ops
from vllm_ext_ascend.ops.timing import capture, usual_dtype


@pytest.fixture(params=[pytest.param(k, marks=getattr(pytest.mark, k)) for k in ("cuda", "npu")])
def device(request):
    return torch.device(request.param, 0)


@KINDS
@pytest.mark.parametrize("tokens", [1, 32, 128, 1024])
def test_a_replayed_product_reads_new_inputs(device, tokens, int4):
    x, weight, scale, bias = random_case(tokens, 256, 1024, int4, usual_dtype(device))
    inputs, *others = (t.to(device) for t in (torch.zeros_like(x), weight, scale, bias))
    graph, result = capture(lambda: ops.linear(inputs, *others, int4=int4), device)
    inputs.copy_(x)
    graph.replay()
    assert_product(result.cpu(), x, dense(weight, scale, int4), bias)


def test_a_replayed_lookup_reads_new_ids(device):
    dtype, ids = usual_dtype(device), torch.tensor([49, 0, 7])
    _, weight, scale, _ = random_case(0, 50, 256, False, dtype)
    inputs, *table = (t.to(device) for t in (torch.zeros_like(ids), weight, scale))
    graph, result = capture(lambda: ops.embedding(inputs, *table, dtype), device)
    inputs.copy_(ids)
    graph.replay()
    assert torch.equal(result.cpu(), dense(weight, scale, False)[ids].to(dtype))
