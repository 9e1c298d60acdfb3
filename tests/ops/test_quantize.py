import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.oracle import decode
from vllm_ext_ascend.quantizer.rounding import fp8_scale, to_fp8, to_int4


def relative_error(decoded, matrix):
    return float((decoded - matrix).norm() / matrix.double().norm())


@given(st.integers(0, 1000), st.integers(-20, 10))
def test_the_search_beats_plain_rounding_at_any_magnitude(seed, exponent):
    matrix = torch.randn(32, 256, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    groups = matrix.view(-1, 16)
    step = groups.abs().amax(1, keepdim=True) / 7
    plain = relative_error((groups / step).round() * step, groups)
    assert relative_error(decode(*to_int4(matrix)), matrix) < 0.87 * plain


def test_representable_groups_come_back_exactly():
    ramp = torch.arange(-8.0, 8.0)
    matrix = torch.stack([ramp / 4, -ramp * 3, torch.zeros(16)])
    assert torch.equal(decode(*to_int4(matrix)), matrix.double())


def test_fp8_keeps_each_rows_largest_weight_and_zero_rows():
    matrix = torch.randn(64, 40, generator=torch.Generator().manual_seed(0))
    matrix[3] = 0
    largest = matrix.abs().amax(1, keepdim=True)
    scale = fp8_scale(largest)
    decoded = decode(to_fp8(matrix, scale).view(torch.float8_e4m3fn), scale)
    assert relative_error(decoded, matrix) < 0.03
    torch.testing.assert_close(decoded.abs().amax(1), largest[:, 0].double(), rtol=2**-8, atol=0)
