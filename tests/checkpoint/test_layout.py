import pytest

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Header
from vllm_ext_ascend.weights.fp8_int4 import Fp8Int4
from vllm_ext_ascend.weights.scheme import Scheme

INT4, FP8 = Header("U8", (8, 32)), Header("F8_E4M3", (8, 64))


def headers(weight=None, weight_scale=None, bias=None):
    parts = {"m.weight": weight, "m.weight_scale": weight_scale, "m.bias": bias}
    return {name: header for name, header in parts.items() if header}


def scale(*shape):
    return Header("BF16", shape)


@pytest.mark.parametrize(
    ("tensors", "scheme"),
    [
        ((INT4, scale(8, 4)), Scheme(4, 16)),
        ((FP8, scale()), Scheme(8, floating=True)),
        ((FP8, scale(8, 1)), Scheme(8, floating=True)),
    ],
)
def test_the_headers_decide_the_scheme(tensors, scheme):
    module = Fp8Int4({}).read(headers(*tensors))["m"]
    assert (module.scheme, module.rows, module.columns) == (scheme, 8, 64)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ((INT4, None), "m.weight_scale is missing"),
        ((None, scale()), "m.weight is missing"),
        ((scale(8, 64), scale()), "m.weight is BF16"),
        ((Header("F8_E5M2", (8, 64)), scale()), "m.weight is F8_E5M2"),
        ((INT4, scale(8, 1)), "m.weight_scale .* group size of 64, not 16"),
        ((INT4, scale(7, 4)), r"m.weight_scale .* needs BF16 \(8, 4\)"),
        ((INT4, Header("F32", (8, 4))), "m.weight_scale is F32"),
        ((FP8, scale(2, 2)), r"m.weight_scale .* needs BF16 \(\)"),
        ((FP8, scale(), scale(9)), "m.bias .* 8 rows"),
        ((scale(8, 64),), "no fp8_int4 tensors"),
    ],
)
def test_other_layouts_are_refused_by_name(tensors, message):
    with pytest.raises(InputError, match=message):
        Fp8Int4({}).read(headers(*tensors))


@pytest.mark.parametrize(("key", "value"), [("format_version", 2), ("group_size", 64)])
def test_other_declared_formats_are_refused(key, value):
    with pytest.raises(InputError, match=f"{key} {value}"):
        Fp8Int4({key: value})
