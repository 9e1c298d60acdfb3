"""The double must refuse what the chips refuse, or passing on it would mean nothing."""

import pytest
import torch

from tests.support import npu_double
from tests.support.npu_double import Refused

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
        ("310P", {"group": 32}, {"weight": torch.int32}, "dtype of weight"),
    ],
)
def test_one_change_makes_a_legal_product_illegal(chip, legal, change, rule):
    assert product(chip, **legal).tolist() == [[96 + ("bias" in legal)] * 8]
    with pytest.raises(Refused, match=rule):
        product(chip, **legal | change)


def int4_product(words, tokens=1, group=0, chip="A2", transposed=False):
    weight = words.T if transposed else words
    depth, width = (
        (8 * words.shape[1], len(words)) if transposed else (len(words), 8 * words.shape[1])
    )
    scale = torch.full((depth // group, width) if group else (width,), 2.0, dtype=FP16)
    with npu_double.installed(chip) as double:
        x = torch.eye(tokens, depth, dtype=FP16)
        y = double.npu_weight_quant_batchmatmul(x, weight, scale, antiquant_group_size=group)
    return y, double.templates[0][0]


def test_packed_int4_has_its_first_element_in_the_low_bits():
    values, _ = int4_product(torch.tensor([[0x7F84_3210]], dtype=torch.int32))
    assert values.tolist() == [[0, 2, 4, 6, 8, -16, -2, 14]]


def test_packed_int4_must_start_its_storage():
    later_rows = torch.zeros(16, 8, dtype=torch.int32)[8:]
    int4_product(later_rows.clone(), transposed=True)
    with pytest.raises(Refused, match="an eighth of its offset"):
        int4_product(later_rows.contiguous(), transposed=True)
    with pytest.raises(Refused, match="an eighth of its offset"):
        grouped("A2", weight=torch.zeros(2, 64, 1, dtype=torch.int32)[1:])


@pytest.mark.parametrize(
    ("shape", "options", "template"),
    [
        ((256, 8), {"group": 128, "tokens": 16}, "msd_group"),
        ((256, 8), {"group": 128, "tokens": 17}, "custom"),
        ((256, 8), {"group": 64, "tokens": 9}, "custom"),
        ((256, 8), {"group": 32}, "custom"),
        ((256, 4), {"group": 128}, "custom"),
        ((64, 32), {"group": 128, "transposed": True}, "custom"),
        ((128, 8), {"tokens": 64, "transposed": True}, "msd"),
        ((256, 16), {"tokens": 65, "transposed": True}, "custom"),
        ((64, 16), {}, "custom"),
        ((256, 8), {"group": 32, "tokens": 99, "chip": "950"}, "reg_base"),
    ],
    ids=str,
)
def test_only_some_products_get_a_fast_template(shape, options, template):
    assert int4_product(torch.zeros(shape, dtype=torch.int32), **options)[1] == template


def grouped(chip, dtype=FP16, weight=None, group=16, offset=True, bias=None, ends=torch.int64):
    weight = torch.zeros(1, 64, 1, dtype=torch.int32) if weight is None else weight
    scale = torch.ones((1, 64 // group, 8) if group else (1, 8), dtype=dtype)
    with npu_double.installed(chip) as double:
        return double.npu_grouped_matmul(
            [torch.ones(1, 64, dtype=dtype)],
            [weight],
            bias=bias and [torch.zeros(1, 8, dtype=bias)],
            antiquant_scale=[scale],
            antiquant_offset=[scale] if offset else None,
            group_list=torch.ones(1, dtype=ends),
            split_item=2,
            group_type=0,
        )[0]


@pytest.mark.parametrize(
    ("chip", "legal", "change", "rule"),
    [
        ("A2", {}, {"offset": False}, "antiquant_offset is required"),
        ("A2", {}, {"ends": torch.int32}, "an int64"),
        ("A2", {"dtype": BF16, "bias": torch.float32}, {"bias": BF16}, "bias"),
        ("A2", {"weight": torch.zeros(1, 64, 8).char(), "group": 0}, {"group": 32}, "one scale"),
        ("950", {"group": 32}, {"group": 16}, "groups of 32 to 256"),
        ("A3", {}, {"chip": "310P"}, "no grouped matmul"),
    ],
)
def test_one_change_makes_a_legal_grouped_product_illegal(chip, legal, change, rule):
    assert grouped(chip, **legal).tolist() == [[64] * 8]
    with pytest.raises(Refused, match=rule):
        grouped(**{"chip": chip} | legal | change)


def quant(depth=64, scale=torch.float32, output=FP16):
    with npu_double.installed("A2") as double:
        x, steps = double.npu_dynamic_quant(torch.full((1, depth), 0.5, dtype=FP16))
        weight, scale = torch.ones(depth, 8).char(), torch.ones(8, dtype=scale)
        return double.npu_quant_matmul(x, weight, scale, pertoken_scale=steps, output_dtype=output)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"output": None}, "16-bit output_dtype"),
        ({"scale": BF16}, "dtype of scale"),
        ({"scale": FP16}, "dtype of scale"),
        ({"depth": 65536}, "at most 65535"),
    ],
)
def test_one_change_makes_a_legal_quantized_product_illegal(change, rule):
    assert quant().tolist() == [[32] * 8]
    with pytest.raises(Refused, match=rule):
        quant(**change)


@pytest.mark.parametrize(
    ("step", "rule", "on_the_950"),
    [
        (lambda x: x.short() * 128, "mul of torch.int16", True),
        (lambda x: x & 15, "of torch.int8 runs on the AI CPU", False),
        (lambda x: x ^ 8, "of torch.int8 runs on the AI CPU", False),
        (lambda x: x.int() >> 4, "of torch.int32 runs on the AI CPU", True),
        (lambda x: x.int() << 4, "of torch.int32 runs on the AI CPU", False),
        (lambda x: x.short().bfloat16(), "a cast from torch.int16", True),
        (lambda x: x.index_copy(0, torch.arange(1), x[:1]), "index_copy of torch.int8", True),
        (lambda x: x.half().index_copy(1, torch.arange(1), x[:, :1].half()), "transposes", True),
    ],
)
def test_large_tensors_must_stay_on_the_ai_cores(step, rule, on_the_950):
    small, large = torch.ones(4, 4).char(), torch.ones(32, 32).char()
    for chip in ("A2", "950"):
        with npu_double.installed(chip) as double, double.graph_rules():
            step(small)
            if chip == "950" and on_the_950:
                step(large)
            else:
                with pytest.raises(Refused, match=rule):
                    step(large)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.short(),
        lambda x: x.half().short(),
        lambda x: x.float().short().half(),
        lambda x: x.float().short().int(),
        lambda x: x.float().byte(),
        lambda x: x.long() & 15,
    ],
)
def test_the_310p_does_less_on_its_ai_cores(step):
    x = torch.ones(32, 32).char()
    with npu_double.installed("A2") as double, double.graph_rules():
        step(x)
    with npu_double.installed("310P") as double, double.graph_rules():
        x.float().short().float().int().char()
        with pytest.raises(Refused, match="runs on the AI CPU"):
            step(x)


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


def test_nz_belongs_to_the_storage():
    with npu_double.installed("A2") as double:
        tiled = double.npu_format_cast(torch.ones(2, 32, 64, dtype=torch.int8), npu_double.NZ)
        x, ends, steps = torch.ones(3, 32, dtype=torch.int8), torch.tensor([1, 3]), torch.ones(3)
        rest = ends, torch.ones(2, 64), steps
        codes, scales, _ = double.npu_grouped_matmul_swiglu_quant(x, tiled[:], *rest)
        torch.testing.assert_close(codes * scales[:, None], torch.full((3, 32), 32.0 * 32))
        with pytest.raises(Refused, match="must be NZ"):
            double.npu_grouped_matmul_swiglu_quant(x, tiled.clone(), *rest)
        with double.graph_rules(), pytest.raises(Refused, match="NZ of another dtype"):
            tiled.view(torch.int32).clone()


def test_a_rotation_is_rounded_to_the_dtype_and_takes_no_tokens():
    x, turn = torch.zeros(1, 128, dtype=BF16), torch.ones(16, 16, dtype=BF16)
    x[0, :2] = torch.tensor([256.0, 1.0])
    with npu_double.installed("A2") as double:
        assert (
            double.npu_rotate_quant(x, turn, dst_dtype=torch.int8)[1] == torch.tensor(256.0) / 127
        )
        assert double.npu_rotate_quant(x[:0], turn, dst_dtype=torch.int8)[0].shape == (0, 128)
