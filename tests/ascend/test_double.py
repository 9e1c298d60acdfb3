"""The double must refuse what the chips refuse, or passing on it would mean nothing."""

import pytest
import torch
from torch.nn import functional

from tests.support import npu_double
from tests.support.npu_double import Refused
from vllm_ext_ascend.ops import npu

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def product(chip, dtype=FP16, weight=torch.int8, group=0, bias=None, depth=64):
    scale = torch.full((depth // group, 8) if group else (8,), 0.5, dtype=dtype)
    with npu_double.installed(chip) as double:
        return double.npu_weight_quant_batchmatmul(
            torch.ones(1, depth, dtype=dtype),
            torch.full((depth, 8), 3.0).to(weight),
            scale,
            bias=bias and torch.ones(8, dtype=bias),
            antiquant_group_size=group,
        )


@pytest.mark.parametrize(
    ("chip", "legal", "change", "rule"),
    [
        *((chip, {"group": 32}, {"group": 16}, "multiple of 32") for chip in ("A2", "A3", "950")),
        ("A2", {"group": 32}, {"group": 64}, "below K"),
        ("A2", {}, {"weight": FP8}, "no float8"),
        ("A3", {}, {"weight": FP8}, "no float8"),
        ("950", {"weight": FP8}, {"group": 32}, "no groups"),
        ("A2", {"dtype": BF16, "bias": torch.float32}, {"bias": BF16}, "dtype of bias"),
        ("A2", {"bias": FP16}, {"bias": torch.float32}, "dtype of bias"),
        ("950", {"dtype": BF16, "weight": FP8, "bias": BF16}, {"bias": torch.float32}, "bias"),
        ("A2", {}, {"depth": 65536}, "at most 65535"),
        ("A2", {}, {"dtype": torch.float32}, "16-bit"),
        ("310P", {}, {"dtype": BF16}, "no bfloat16"),
        ("310P", {}, {"group": 32}, "no groups"),
    ],
)
def test_one_change_makes_a_legal_product_illegal(chip, legal, change, rule):
    assert product(chip, **legal).tolist() == [[96 + ("bias" in legal)] * 8]
    with pytest.raises(Refused, match=rule):
        product(chip, **legal | change)


def test_packed_int4_has_its_first_element_in_the_low_bits():
    word = torch.tensor([[0x7F84_3210]], dtype=torch.int32)
    with npu_double.installed("A2") as double:
        values = double.npu_anti_quant(word, torch.tensor([2.0]), dst_dtype=BF16)
    assert (values.dtype, values.tolist()) == (BF16, [[0, 2, 4, 6, 8, -16, -2, 14]])


def test_calls_must_fit_the_wheels_schemas():
    x = torch.ones(2, 8)
    with npu_double.installed("A2") as double:
        with pytest.raises(RuntimeError, match="Unknown keyword argument 'eps'"):
            double.npu_rms_norm(x, x[0], eps=1e-6)
        with pytest.raises(AttributeError, match="no operator"):
            double.npu_int4_linear(x)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("chip", "step", "rule"),
    [
        ("A2", lambda x: x.byte().view(FP8).float(), "no float8"),
        ("310P", lambda x: x.bfloat16(), "no bfloat16"),
        ("950", lambda x: x.sum().item(), "would wait"),
        ("950", lambda x: x[x > 0], "would wait"),
        ("950", lambda x: x * torch.tensor([2.0]), "from the host"),
    ],
)
def test_graph_rules_judge_torchs_own_operators(chip, step, rule, inference):
    with npu_double.installed(chip) as double, torch.inference_mode(inference):
        x = torch.ones(4)
        with double.graph_rules(), pytest.raises(Refused, match=rule):
            step(x)


@pytest.mark.parametrize("chip", npu_double.SOC_VERSIONS)
def test_norms(chip):
    x, residual, gamma = torch.randn(3, 5, 32, generator=torch.manual_seed(0)).half()
    with npu_double.installed(chip) as double, double.graph_rules():
        plain = npu.rms_norm(x, gamma[0], 0.1)
        added, total = npu.add_rms_norm(x, residual, gamma[0], 0.1)
    assert double.calls == ["npu_rms_norm", "npu_add_rms_norm"]
    torch.testing.assert_close(plain, functional.rms_norm(x, (32,), gamma[0], 0.1))
    torch.testing.assert_close(added, functional.rms_norm(x + residual, (32,), gamma[0], 0.1))
    assert torch.equal(total, x + residual)
