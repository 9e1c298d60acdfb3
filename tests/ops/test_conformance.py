"""What every backend must compute."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.oracle import decode
from vllm_ext_ascend import ops
from vllm_ext_ascend.ops import cpu, cpu_build
from vllm_ext_ascend.ops.reference import ReferenceBackend

BACKENDS = {
    "reference": ReferenceBackend,
    "cpu-fused": lambda: cpu.CpuBackend(cpu_build.build(), expand_from=None),
    "cpu-expanding": lambda: cpu.CpuBackend(cpu_build.build(), expand_from=1),
    "cpu-portable": lambda: cpu.CpuBackend(cpu_build.build(target=()), expand_from=None),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KINDS = pytest.mark.parametrize("int4", [True, False], ids=["int4", "fp8"])


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]()


def random_case(tokens, rows, columns, int4, dtype, seed=0):
    torch.manual_seed(seed)
    if int4:
        weight = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    else:
        weight = (8 * torch.randn(rows, columns)).to(torch.float8_e4m3fn).view(torch.uint8)
    scale = (torch.randn(rows, columns // 16 if int4 else 1) / 16).bfloat16()
    return torch.randn(tokens, columns).to(dtype), weight, scale, torch.randn(rows).to(dtype)


def dense(weight, scale, int4):
    return decode(weight if int4 else weight.view(torch.float8_e4m3fn), scale)


def check(backend, x, weight, scale, bias, int4):
    matrix = dense(weight, scale, int4)
    expected = x.double() @ matrix.T + (0 if bias is None else bias.double())
    result = backend.linear(x, weight, scale, bias, int4)
    assert (result.dtype, result.shape) == (x.dtype, expected.shape)
    # Rounding the weights and the result to the dtype, and summing in float32.
    spread = (x.double().square() @ matrix.square().T).sqrt() + expected.abs()
    assert ((result - expected).abs() <= (2 * torch.finfo(x.dtype).eps + 1e-5) * spread).all()


@pytest.mark.parametrize("tokens", [1, 64])
def test_every_fp8_code_is_exact(backend, tokens):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    weight = torch.stack([codes.roll(shift)[:64] for shift in range(254)])
    scale = torch.tensor([[0.75], [-3.0]]).repeat(127, 1).bfloat16()
    result = backend.linear(torch.eye(64)[:tokens], weight, scale, None, False)
    assert torch.equal(result.double(), dense(weight, scale, False).T[:tokens])


@pytest.mark.parametrize("columns", [48, 64])
@pytest.mark.parametrize("tokens", [1, 16])
def test_every_nibble_is_exact_in_every_column(backend, tokens, columns):
    weight = ((torch.arange(256)[:, None] + 37 * torch.arange(columns // 2)) % 256).byte()
    scale = torch.tensor([0.375, -2.0, 0.0, 5.0])[: columns // 16].repeat(256, 1).bfloat16()
    parts = [backend.linear(x, weight, scale, None, True) for x in torch.eye(columns).split(tokens)]
    assert torch.equal(torch.cat(parts).double(), dense(weight, scale, True).T)


@KINDS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(0, 5, 32), (1, 1, 16), (3, 49, 4304), (7, 50, 320), (17, 97, 272), (530, 7, 48)]
)
def test_awkward_shapes(backend, shape, dtype, int4):
    check(backend, *random_case(*shape, int4, dtype), int4)


@KINDS
def test_many_rows(backend, int4):
    check(backend, *random_case(2, 1100, 2048, int4, torch.float32), int4)


@KINDS
def test_strided_and_batched_operands(backend, int4):
    x, weight, scale, bias = random_case(12, 20, 128, int4, torch.bfloat16)
    x = x.T.contiguous().T.unflatten(0, (3, 4))[:, ::2]
    check(backend, x, weight[::2], scale[::2], bias[::2], int4)


@given(st.data(), st.booleans(), st.sampled_from(DTYPES), st.booleans())
def test_any_shape(backend, data, int4, dtype, with_bias):
    tokens, rows, seed = (data.draw(st.integers(1, most)) for most in (40, 110, 99))
    columns = 16 * data.draw(st.integers(1, 40)) if int4 else data.draw(st.integers(1, 600))
    x, weight, scale, bias = random_case(tokens, rows, columns, int4, dtype, seed)
    check(backend, x, weight, scale, bias if with_bias else None, int4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embedding_is_exact(backend, dtype):
    _, weight, scale, _ = random_case(0, 50, 37, False, dtype)
    ids = torch.tensor([[49, 0, 7], [7, 7, 1]])
    expected = dense(weight, scale, False)[ids].to(dtype)
    assert torch.equal(backend.embedding(ids, weight, scale, dtype), expected)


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


def test_operators_can_be_traced():
    x, weight, scale, bias = random_case(2, 8, 32, False, torch.bfloat16)
    for operator, operands in [
        (torch.ops.ext_ascend.linear.default, (x, weight, scale, bias, False)),
        (torch.ops.ext_ascend.embedding.default, (torch.tensor([1]), weight, scale, x.dtype)),
    ]:
        assert set(torch.library.opcheck(operator, operands).values()) == {"SUCCESS"}
