"""What every backend must compute. `conftest.py` lists them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.cases import KINDS, assert_product, dense, random_case

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
# One count for each route of each backend.
TOKENS = pytest.mark.parametrize("tokens", [16, 64, 320, 1024])
FP8_CODES = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)


def check(subject, x, weight, scale, bias, int4):
    result = subject.linear(x, weight, scale, bias, int4)
    assert_product(result, x, dense(weight, scale, int4), bias)


def check_exact(subject, weight, scale, int4, tokens, dtype):
    """Each token picks one column, so the result is the weights themselves."""
    matrix = dense(weight, scale, int4)
    columns = matrix.shape[1]
    for picks in (torch.arange(max(tokens, columns)) % columns).split(tokens):
        result = subject.linear(torch.eye(columns, dtype=dtype)[picks], weight, scale, None, int4)
        assert torch.equal(result.double(), matrix.T[picks])


@DTYPES
@TOKENS
def test_every_fp8_code_is_exact(subject, tokens, dtype):
    weight = torch.stack([FP8_CODES.roll(shift)[:16] for shift in range(254)])
    scale = torch.tensor([[0.75], [-3.0]]).repeat(127, 1).bfloat16()
    check_exact(subject, weight, scale, False, tokens, dtype)


@DTYPES
@TOKENS
@pytest.mark.parametrize("columns", [48, 64])
def test_every_nibble_is_exact_in_every_column(subject, tokens, columns, dtype):
    weight = ((torch.arange(256)[:, None] + 37 * torch.arange(columns // 2)) % 256).byte()
    scale = torch.tensor([0.375, -2.0, 0.0, 5.0])[: columns // 16].repeat(256, 1).bfloat16()
    check_exact(subject, weight, scale, True, tokens, dtype)


@KINDS
@DTYPES
@pytest.mark.parametrize(
    "shape",
    [
        (0, 5, 32),
        (1, 1, 16),
        (2, 8, 32),
        (3, 49, 4304),
        (7, 56, 320),
        (17, 97, 272),
        (70, 601, 48),
        (530, 7, 48),
        (1030, 9, 528),
    ],
    ids=str,
)
def test_awkward_shapes(subject, shape, dtype, int4):
    check(subject, *random_case(*shape, int4, dtype), int4)


@KINDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_many_rows(subject, int4, dtype):
    check(subject, *random_case(2, 1104, 2048, int4, dtype), int4)


@KINDS
def test_strided_and_batched_operands(subject, int4):
    x, weight, scale, bias = random_case(12, 32, 128, int4, subject.dtypes[0])
    x = x.T.contiguous().T.unflatten(0, (3, 4))[:, ::2]
    check(subject, x, weight[::2], scale[::2], bias[::2], int4)
    check(subject, x[1, 1], weight[8:], scale[8:], bias[8:], int4)


@settings(max_examples=25)
@given(st.data(), st.booleans(), st.booleans())
def test_any_shape(subject, data, int4, with_bias):
    tokens, rows, seed = (data.draw(st.integers(1, most)) for most in (80, 110, 99))
    rows = data.draw(st.sampled_from([rows, rows + -rows % 8]))
    columns = 16 * data.draw(st.integers(1, 40)) if int4 else data.draw(st.integers(1, 600))
    dtype = data.draw(st.sampled_from(subject.dtypes))
    x, weight, scale, bias = random_case(tokens, rows, columns, int4, dtype, seed)
    check(subject, x, weight, scale, bias if with_bias else None, int4)


@DTYPES
@pytest.mark.parametrize(
    "ids",
    [torch.tensor([[49, 0, 7], [7, 7, 1]]).T, torch.arange(11).int(), torch.arange(0)],
    ids=["strided", "int32", "none"],
)
def test_embedding_is_exact(subject, ids, dtype):
    weight = torch.stack([FP8_CODES.roll(shift).repeat(3)[:555] for shift in range(50)])
    scale = random_case(0, 50, 1, False, dtype)[2]
    expected = dense(weight, scale, False)[ids].to(dtype)
    result = subject.embedding(ids, weight, scale, dtype)
    assert result.dtype == dtype
    assert torch.equal(result, expected)
