"""Packing and unpacking a weight stays on the AI cores of every chip, at load as in a step."""

import pytest
import torch

from tests.kernels.cases import SCHEMES, random_weight
from tests.support import npu_double
from vllm_ext_ascend.weights import packing
from vllm_ext_ascend.weights.weight import widen

EVERY_BYTE = torch.arange(256).repeat(4, 2)


@pytest.fixture(params=["310P", "A2", "950"])
def rules(request):
    with npu_double.installed(request.param) as double:
        yield double.graph_rules


def test_nibbles(rules):
    packed = EVERY_BYTE.byte()
    with rules():
        values = packing.unpack_nibbles(packed)
        again = packing.pack_nibbles(values)
    unsigned = torch.stack([EVERY_BYTE % 16, EVERY_BYTE // 16], -1).flatten(1)
    assert values.equal(((unsigned + 8) % 16 - 8).char())
    assert again.equal(packed)


@pytest.mark.parametrize("bits", [4, 8])
def test_words(rules, bits):
    words = EVERY_BYTE.byte().view(torch.int32)
    with rules():
        values = packing.values_of_words(words, bits)
        again = packing.words_of_codes(packing.codes_of_words(words, bits), bits)
    unsigned = (words.unsqueeze(-1) >> torch.arange(0, 32, bits)).flatten(1) % 2**bits
    assert values.equal((unsigned - 2 ** (bits - 1)).char())
    assert again.equal(words)


def test_every_bf16_scale_is_widened_exactly(rules):
    scales = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    with rules():
        wide = widen(scales)
    assert wide.view(torch.int32).equal(scales.float().view(torch.int32))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_dequantizing(rules, scheme):
    weight, dense = random_weight(scheme, 256, 256)
    with rules():
        values = weight.dequantize()
    assert values.double().equal(dense)
