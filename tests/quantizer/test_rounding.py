import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.oracle import decode
from vllm_ext_ascend.quantizer.rounding import nearest, round_matrix
from vllm_ext_ascend.weights.scheme import FP8, Scheme


def relative_error(decoded, matrix):
    return float((decoded - matrix).norm() / matrix.double().norm())


def through_int4(matrix, group=16):
    weight = round_matrix(matrix, Scheme(4, group))
    return decode(weight.codes, weight.scales.repeat_interleave(group // 16, dim=1))


@given(st.integers(0, 1000), st.integers(-20, 10), st.sampled_from([16, 32, 64, 128]))
def test_the_search_beats_plain_rounding_at_any_magnitude(seed, exponent, group):
    matrix = torch.randn(32, 256, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    groups = matrix.view(-1, group)
    step = groups.abs().amax(1, keepdim=True) / 7
    plain = relative_error((groups / step).round() * step, groups)
    assert relative_error(through_int4(matrix, group), matrix) < 0.88 * plain


def test_representable_groups_come_back_exactly():
    ramp = torch.arange(-8.0, 8.0)
    matrix = torch.stack([ramp / 4, -ramp * 3, torch.zeros(16)])
    assert torch.equal(through_int4(matrix), matrix.double())


@pytest.mark.parametrize(("scheme", "limit"), [(FP8, 0.03), (Scheme(8), 0.007)])
def test_eight_bits_keep_each_rows_largest_weight_and_zero_rows(scheme, limit):
    matrix = torch.randn(64, 40, generator=torch.Generator().manual_seed(0))
    matrix[3] = 0
    weight = round_matrix(matrix, scheme)
    codes = weight.codes.view(torch.float8_e4m3fn) if scheme.fp8 else weight.codes
    decoded = codes.float() * weight.scales.float()
    assert relative_error(decoded, matrix) < limit
    torch.testing.assert_close(decoded.abs().amax(1), matrix.abs().amax(1), rtol=2**-8, atol=0)


def test_fp8_rounds_as_torch_does():
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.float16).float()
    values = values[values.abs() <= 448]
    assert torch.equal(nearest(values.clone(), FP8), values.to(torch.float8_e4m3fn).float())
