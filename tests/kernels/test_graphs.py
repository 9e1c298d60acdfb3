"""Every kernel inside a CUDA or ACL graph."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.kernels.cases import SCHEMES, random_weight
from tests.ops.cases import assert_product
from vllm_ext_ascend import kernels
from vllm_ext_ascend.diagnostics.timing import capture, usual_dtype
from vllm_ext_ascend.kernels.reference import Reference
from vllm_ext_ascend.weights.scheme import FP8, W4A8, W8A8

ROTATED = [replace(W8A8, rotation=64), replace(W4A8, rotation=1024)]
EVERY_SCHEME = pytest.mark.parametrize("scheme", [*SCHEMES, *ROTATED], ids=str)


@pytest.fixture(params=[pytest.param(k, marks=getattr(pytest.mark, k)) for k in ("cuda", "npu")])
def device(request):
    return torch.device(request.param, 0)


@EVERY_SCHEME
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
        rounding = 0.01 * bool(scheme.rotation) + 0.05 * kernel.rounds_inputs(tokens)
        assert_product(result.cpu(), x, dense, bias, kernel.slack + rounding)


@EVERY_SCHEME
def test_the_portable_kernel_takes_nothing_from_the_host(scheme):
    """A capture refuses a copy from the host. Here the meta device stands in for a GPU."""
    meta, devices = torch.device("meta"), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            devices.update(t.device for t in tree_leaves(args) if isinstance(t, torch.Tensor))
            return operator(*args, **kwargs or {})

    weight, _ = random_weight(scheme, 16, 1024)
    kernel = Reference(kernels.Matmul.of(weight, torch.float16), meta)
    operands, x = kernel.prepare(weight.to(meta)), torch.ones(2, 1024).half().to(meta)
    with Watch():
        kernel.apply(x, operands, None)
    assert devices == {meta}


def test_a_replayed_lookup_reads_new_ids(device):
    (table, dense), ids = random_weight(FP8, 50, 256), torch.tensor([49, 0, 7])
    table, inputs, dtype = table.to(device), torch.zeros_like(ids).to(device), usual_dtype(device)
    graph, result = capture(lambda: table.lookup(inputs, dtype), device)
    inputs.copy_(ids)
    graph.replay()
    assert torch.equal(result.cpu(), dense[ids].to(dtype))
