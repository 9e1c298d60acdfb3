"""The torch operators in front of the backends."""

import pytest
import torch

from tests.ops.cases import KINDS, random_case
from vllm_ext_ascend import ops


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
    for operator, operands in [
        (torch.ops.ext_ascend.linear.default, (x, weight, scale, bias, False)),
        (torch.ops.ext_ascend.embedding.default, (torch.tensor([1]), weight, scale, x.dtype)),
    ]:
        assert set(torch.library.opcheck(operator, operands).values()) == {"SUCCESS"}
