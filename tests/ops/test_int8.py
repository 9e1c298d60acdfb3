import pytest
import torch

from tests.ops.cases import KINDS, assert_product, dense, random_case
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.ops import int8


def values(codes, step):
    return codes.double() * step.double().repeat_interleave(64, dim=1)[:, : codes.shape[1]]


@KINDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_weight_moves_by_half_a_step_at_most(int4, dtype):
    _, weight, scale, _ = random_case(0, 24, 208, int4, dtype)
    scale[3], scale[4] = 0, 1e-6
    exact = dense(weight, scale, int4)
    error = (values(*int8.to_int8(weight, scale, int4, dtype)) - exact).abs()
    for errors, group in zip(error.split(64, dim=1), exact.split(64, dim=1), strict=True):
        step = (group.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(dtype).tiny)
        assert (errors <= 0.51 * step).all()
    assert not error[3].any()


@KINDS
@pytest.mark.parametrize("shape", [(1, 24, 208), (300, 7, 128), (2, 1, 64)], ids=str)
def test_product(subject, shape, int4):
    x, weight, scale, bias = random_case(*shape, int4, subject.dtypes[0])
    codes, step = int8.to_int8(weight, scale, int4, x.dtype)
    assert_product(subject.linear(x, codes, step, bias, int4), x, values(codes, step), bias)


def test_an_unknown_choice_is_refused(monkeypatch):
    monkeypatch.setenv("EXT_ASCEND_INT8", "1")
    with pytest.raises(InputError, match="EXT_ASCEND_INT8 is '1'; set it to fp8 or all"):
        int8.requested()
