"""The released functions on raw tensors."""

import pytest
import torch

from tests.kernels.cases import CPU, using
from tests.ops.cases import KINDS, assert_product, dense, random_case
from tests.support import npu_double
from vllm_ext_ascend import ops
from vllm_ext_ascend.kernels import ascend, selection


@pytest.fixture(params=["cpu", "A2", "950", "310P"])
def linear(request):
    if request.param == "cpu":
        yield ops.linear
        return
    with npu_double.installed(request.param) as double, using(ascend.kernels(CPU)):
        backend = ops.Backend(CPU)

        def judged(*operands, int4):
            backend.linear(*operands, int4)  # As before any capture, since it checks the kernel.
            with double.graph_rules():
                return backend.linear(*operands, int4)

        yield judged
        assert not selection.report_failure.cache_info().currsize


@KINDS
def test_strided_and_batched_operands(linear, int4):
    x, weight, scale, bias = random_case(12, 32, 128, int4, torch.float16)
    x = x.T.contiguous().T.unflatten(0, (3, 4))[:, ::2]
    for inputs, rows in ((x, slice(0, 32, 2)), (x[1, 1], slice(8, 32)), (x[:0], slice(0))):
        result = linear(inputs, weight[rows], scale[rows], bias[rows], int4=int4)
        assert_product(result, inputs, dense(weight, scale, int4)[rows], bias[rows])


def test_int8_in_groups_of_64(linear):
    torch.manual_seed(0)
    codes, steps = torch.randint(-127, 128, (208, 24)).char().T, torch.rand(4, 24).half().T / 99
    x = torch.randn(3, 208).half()
    matrix = codes * steps.double().repeat_interleave(64, dim=1)[:, :208]
    assert_product(linear(x, codes, steps, None, int4=False), x, matrix, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "ids",
    [torch.tensor([[49, 0, 7], [7, 7, 1]]).T, torch.arange(11).int(), torch.arange(0)],
    ids=["strided", "int32", "none"],
)
def test_embedding_is_exact(ids, dtype):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    weight = torch.stack([codes.roll(shift).repeat(3)[:555] for shift in range(50)])
    scale = random_case(0, 50, 1, False, dtype)[2]
    with npu_double.installed("A2") as double, double.graph_rules():
        result = ops.embedding(ids, weight, scale, dtype)
    assert result.dtype == dtype
    assert torch.equal(result, dense(weight, scale, False)[ids].to(dtype))


@KINDS
def test_operator_refuses_operands_that_do_not_fit(int4):
    x, weight, scale, bias = random_case(2, 8, 32, int4, torch.float32)
    for operands in [
        (x[:, :16], weight, scale, bias),
        (x, weight, scale[:4], bias),
        (x, weight, scale.float(), bias),
        (x, weight, scale, bias[:4]),
    ]:
        with pytest.raises(ValueError, match="operands do not form"):
            ops.linear(*operands, int4=int4)


def test_lookup_refuses_operands_that_do_not_fit():
    _, weight, scale, _ = random_case(0, 8, 32, False, torch.float32)
    ids = torch.tensor([1])
    for operands in [
        (ids, weight, scale[:4]),
        (ids, weight, scale.half()),
        (ids / 1, weight, scale),
    ]:
        with pytest.raises(ValueError, match="operands do not form an FP8 embedding"):
            ops.embedding(*operands, torch.float32)


def test_operators_can_be_traced():
    x, weight, scale, bias = random_case(2, 8, 32, False, torch.bfloat16)
    verdicts = torch.library.opcheck(torch.ops.ext_ascend.linear, (x, weight, scale, bias, False))
    assert set(verdicts.values()) == {"SUCCESS"}
