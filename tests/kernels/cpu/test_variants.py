"""Each variant, built for each instruction set, against float64."""

import ctypes
import itertools
import mmap
import platform
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.kernels import cases
from tests.kernels.cases import CPU, E2M1, rotation, using
from vllm_ext_ascend.kernels import selection
from vllm_ext_ascend.kernels.base import FLOATS, HALVES, Matmul
from vllm_ext_ascend.kernels.cpu.build import FLAGS, NATIVE, SOURCES
from vllm_ext_ascend.kernels.cpu.dense import DENSE
from vllm_ext_ascend.kernels.cpu.kernel import CpuKernel
from vllm_ext_ascend.kernels.cpu.library import NativeMatmul, Variant, load
from vllm_ext_ascend.weights.scheme import FP8, GROUPS, ROTATIONS, Inputs, Scheme

AVX2 = ("-mavx2", "-mfma", "-mf16c")
EMULATED = (*AVX2, "-Og", "-include", str(Path(__file__).with_name("emulated.h")))
# The flags of each target, and what /proc/cpuinfo must list for it to run and not be emulated.
TARGETS = {
    "native": (NATIVE, None, None),
    "generic": ((), None, None),
    "avx2": (AVX2, "avx2", None),
    "avx-vnni": ((*AVX2, "-mavxvnni"), "avx_vnni", "ALDER_LAKE"),
    "avx512": (("-march=skylake-avx512",), "avx512bw", "SKYLAKE"),
    "amx": (("-march=sapphirerapids",), "amx_bf16", "SAPPHIRE_RAPIDS"),
}
BLOCK_FP8 = Scheme(8, 32, floating=True)
NVFP4, MXFP4 = Scheme(4, 16, floating=True), Scheme(4, 32, floating=True)
SCHEMES = [
    *(Scheme(bits, group, floating=True) for bits in (4, 8) for group in (None, *GROUPS)),
    *itertools.starmap(Scheme, itertools.product((4, 8), (None, *GROUPS), (False, True))),
    Scheme(8, rotation=16),
    Scheme(8, rotation=512),
    Scheme(4, rotation=64),
    Scheme(4, 32, True, rotation=128),
]


@pytest.fixture(scope="module", params=TARGETS)
def library(request):
    flags, feature, double = TARGETS[request.param]
    if not feature:
        return load(flags)
    x86 = platform.machine() == "x86_64"
    features = Path("/proc/cpuinfo").read_text().split() if x86 else []
    if "avx2" not in features:
        pytest.skip("this CPU has no AVX2")
    if feature == "avx2" and not {"avx_vnni", "avx512bw"} & set(features):
        pytest.skip("it is this CPU's native target")
    return load(flags if feature in features else (*EMULATED, f"-DEMULATED={double}"))


def random_weight(scheme, rows, columns, scale_dtype):
    """Return the operands, and the matrix that they stand for."""
    groups = scheme.groups(columns)
    scales = (torch.randn(rows, groups) / 16).to(scale_dtype)
    half = 2 ** (scheme.bits - 1)
    if scheme.fp8:
        values = (8 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)
        codes = values.view(torch.uint8)
    else:
        codes = values = torch.randint(-half, half, (rows, columns), dtype=torch.int8)
    if scheme.bits == 4:
        codes = (values[:, ::2] & 15 | values[:, 1::2] << 4).view(torch.uint8)
        values = E2M1[values.long() % 16] if scheme.floating else values
    zeros = torch.randint(-half, half, (rows, groups), dtype=torch.int8) * scheme.zero_points
    matrix = (values.double().view(rows, groups, -1) - zeros[..., None]) * scales[..., None]
    if block := scheme.rotation:
        matrix = matrix.view(rows, -1, block) @ rotation(block)
    return [codes, scales, zeros][: 2 + scheme.zero_points], matrix.flatten(1)


def products(library, scheme, x, operands, bias=None, place=lambda tensor: tensor):
    """Yield each variant with its result: for a weight as it is stored, and then in strips."""
    shape = len(operands[0]), x.shape[1]
    matmul = Matmul(replace(scheme, inputs=Inputs.INT8), *shape, x.dtype, operands[1].dtype)
    x, operands = place(x), list(map(place, operands))
    for in_strips in (False, True):
        if in_strips and scheme is DENSE:
            return
        native = NativeMatmul(library, matmul, in_strips)
        held = list(map(place, native.lay_out(operands))) if in_strips else operands
        # The others make strips of a stored weight, all in the same way.
        by_rows = (Variant.STREAM_FP32, Variant.STREAM_BF16, Variant.PANEL_FP32)
        for variant in native.variants:
            if in_strips or variant in by_rows:
                yield variant, native.multiply(x, held, bias, variant)


def assert_close(result, x, matrix, bias, variant):
    expected = x.double() @ matrix.T + bias
    spread = (x.double().square() @ matrix.square().T).sqrt() + expected.abs()
    limit = (2 * torch.finfo(x.dtype).eps + 1e-5) * spread
    if variant is not None and variant.rounds_inputs:
        limit += 0.04 * x.double().norm(dim=1, keepdim=True) * matrix.abs().amax(1)
    assert ((result - expected).abs() <= limit).all(), variant


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_awkward_shapes(library, scheme):
    torch.manual_seed(0)
    shapes = [(1, 1, 1), (2, 17, 130), (3, 65, 600), (4, 16, 256), (7, 130, 45), (19, 33, 301)]
    dtypes = list(itertools.product(FLOATS, [torch.bfloat16, *FLOATS]))
    for index, (tokens, rows, columns) in enumerate([*shapes, *shapes]):
        scale_dtype, dtype = dtypes[(5 * index + SCHEMES.index(scheme)) % len(dtypes)]
        columns += -columns % (scheme.rotation or scheme.group or 8 // scheme.bits)
        operands, matrix = random_weight(scheme, rows, columns, scale_dtype)
        x, bias = torch.randn(tokens, columns).to(dtype), torch.randn(rows).to(dtype)
        for variant, result in products(library, scheme, x, operands, bias):
            assert_close(result, x, matrix, bias, variant)


@pytest.mark.parametrize("scheme", [FP8, Scheme(4, rotation=16)], ids=str)
def test_more_tokens_than_one_job_takes(library, scheme):
    torch.manual_seed(0)
    operands, matrix = random_weight(scheme, 7, 48, torch.bfloat16)
    x = torch.randn(530, 48).bfloat16()
    for variant, result in products(library, scheme, x, operands):
        assert_close(result, x, matrix, 0, variant)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_dense_weights(library, dtype):
    torch.manual_seed(0)
    weight, x = torch.randn(70, 133).to(dtype), torch.randn(5, 133).to(dtype)
    for variant, result in products(library, DENSE, x, [weight, torch.ones(70, 1)]):
        assert_close(result, x, weight.double(), 0, variant)


def test_each_target_has_the_variants_of_its_instructions(library, request):
    schemes = FP8, Scheme(8, rotation=16), Scheme(4)
    found = set()
    for scheme, in_strips in itertools.product(schemes, (False, True)):
        matmul = Matmul(replace(scheme, inputs=Inputs.INT8), 1, 16, torch.bfloat16, torch.bfloat16)
        found |= set(NativeMatmul(library, matmul, in_strips).variants)
    target = request.node.callspec.params["library"]
    counts = {"avx2": 6, "avx512": 6, "avx-vnni": 7, "amx": len(Variant)}
    assert len(found) >= counts.get(target, 4)


@pytest.mark.parametrize(
    "scheme",
    [Scheme(4), Scheme(4, 128, True), Scheme(8), Scheme(8, 128, True), Scheme(4, floating=True)],
    ids=str,
)
@pytest.mark.parametrize("rotation_block", [None, 1024])
def test_extreme_codes_and_inputs_overflow_no_sum(library, scheme, rotation_block):
    """Every row repeats one byte, and every token one pattern of the largest inputs."""
    scheme, columns = replace(scheme, rotation=rotation_block), 1024
    codes = torch.tensor([0x77, 0x88, 0xFF, 0x7F, 0x80, 0x87]).byte()[:, None]
    values = codes.view(torch.int8).double().expand(-1, columns)
    if scheme.bits == 4:
        nibbles = torch.cat([codes % 16, codes // 16], 1).long().repeat(1, columns // 2)
        values = (E2M1[nibbles] if scheme.floating else (nibbles + 8) % 16 - 8).double()
    scales = torch.ones(6, scheme.groups(columns))
    zeros = torch.tensor([-8, 7] * 3)[:, None].expand_as(scales).char() * scheme.zero_points
    operands = [codes.repeat(1, columns * scheme.bits // 8), scales, zeros][
        : 2 + scheme.zero_points
    ]
    patterns = torch.tensor([[1, 1, 1, 1], [-1, -1, -1, -1], [1, -1, 1, -1], [1, 1, -1, -1]])
    met = 255 * patterns.repeat(1, columns // 4).double()
    x = met @ rotation(columns) if rotation_block else met  # That rotation is its own inverse.
    expected = met @ (values - zeros[:, :1]).T
    for variant, result in products(library, scheme, x.bfloat16(), operands):
        assert ((result - expected).abs() <= expected.abs() / 128 + 1).all(), variant


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", [Scheme(8), Scheme(4, 128), Scheme(4, 16)], ids=str)
def test_a_huge_input_costs_the_small_ones_nothing_unless_rounding_was_asked(
    library, scheme, dtype
):
    torch.manual_seed(0)
    operands, matrix = random_weight(scheme, 20, 256, torch.bfloat16)
    operands[0][:, 0], matrix[:, : 8 // scheme.bits] = 0, 0  # Or its product would hide the rest.
    for tokens in (3, 24):
        x = torch.randn(tokens, 256)
        x[::2, 0] = 30_000
        for variant, result in products(library, scheme, x := x.to(dtype), operands):
            if not variant.rounds_inputs:
                assert_close(result, x, matrix, 0, variant)


def before_an_unreadable_page(tensor):
    end = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + end), 1, 0) == 0
    return pages[end - tensor.nbytes : end].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    "scheme",
    [FP8, BLOCK_FP8, NVFP4, Scheme(4), Scheme(4, 16), Scheme(8, 32, True, rotation=32)],
    ids=str,
)
def test_no_read_passes_the_end_of_an_operand(library, scheme):
    torch.manual_seed(0)
    for rows, groups, scale_dtype in zip(
        range(15, 34), itertools.cycle((1, 3, 17, 2)), itertools.cycle(FLOATS)
    ):
        operands, matrix = random_weight(scheme, rows, groups * (scheme.group or 2), scale_dtype)
        x = torch.randn(2, matrix.shape[1]).bfloat16()
        for variant, result in products(
            library, scheme, x, operands, place=before_an_unreadable_page
        ):
            assert_close(result, x, matrix, 0, variant)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "scheme", [FP8, BLOCK_FP8, NVFP4, MXFP4, Scheme(8), Scheme(4, 16), Scheme(4, 32, True)], ids=str
)
def test_every_code_is_exact_in_every_column(library, scheme, dtype):
    columns = 96
    codes = (
        (torch.arange(256)[:, None] + 37 * torch.arange(columns * scheme.bits // 8)) % 256
    ).byte()
    if scheme.fp8:
        codes[codes % 128 == 127] = 0
        values = codes.view(torch.float8_e4m3fn).double()
    elif scheme.bits == 8:
        values = codes.view(torch.int8).double()
    else:
        nibbles = torch.stack((codes % 16, codes // 16), -1).flatten(1).long()
        values = (E2M1[nibbles] if scheme.floating else (nibbles + 8) % 16 - 8).double()
    groups = scheme.groups(columns)
    # Five scales, so that each nibble meets them all in each column.
    scales = torch.tensor([0.5, -2.0, 0.0, 1.0, 0.25])[torch.arange(256 * groups) % 5]
    scales = scales.view(256, groups).bfloat16()
    zeros = (torch.arange(256 * groups).view(256, groups) % 16 - 8).char() * scheme.zero_points
    matrix = ((values.view(256, groups, -1) - zeros[..., None]) * scales[..., None]).flatten(1)
    operands = [codes, scales, zeros][: 2 + scheme.zero_points]
    x = 127 * torch.eye(columns, dtype=dtype)
    for variant, result in products(library, scheme, x, operands):
        if variant is not Variant.PANEL_INT8:
            assert torch.equal(result, (127 * matrix.T).to(dtype)), variant


@pytest.mark.parametrize("scheme", [BLOCK_FP8, MXFP4], ids=str)
def test_scales_far_from_one_lose_nothing(library, scheme):
    torch.manual_seed(0)
    (codes, scales), matrix = random_weight(scheme, 41, 320, torch.bfloat16)
    factors = 2.0 ** torch.arange(-80, 81, 4)[:, None]
    operands, matrix = [codes, scales * factors.bfloat16()], matrix * factors
    x = torch.randn(3, 320).bfloat16()
    for variant, result in products(library, scheme, x, operands):
        assert_close(result, x, matrix, 0, variant)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("block", ROTATIONS)
def test_inputs_are_rotated_in_float32_and_rounded_once(library, block, dtype):
    """Sums of these integers are exact in float32, but not in 16 bits."""
    torch.manual_seed(0)
    picks = torch.randperm(2 * block)[:64]
    operands = [torch.eye(2 * block, dtype=torch.int8)[picks], torch.ones(len(picks), 1)]
    x = torch.randint(-255, 256, (3, 2 * block)).to(dtype)
    given, scheme = x.clone(), Scheme(8, rotation=block)
    expected = (x.double().view(3, 2, block) @ rotation(block)).flatten(1).to(dtype)
    for variant, result in products(library, scheme, x, operands):
        if not variant.rounds_inputs:
            assert torch.equal(result, expected[:, picks]), variant
    assert torch.equal(x, given)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_is_read_and_rounded_as_torch_does(library, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    scales = torch.tensor([[1.0], [1.5], [0.3]])
    native = NativeMatmul(library, Matmul(Scheme(8), 3, 1, dtype, torch.float32), False)
    result = native.multiply(x, [torch.ones(3, 1).char(), scales], None, Variant.STREAM_FP32)
    expected = (x.float() * scales.T).to(dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", [Scheme(4, 16), Scheme(8, rotation=16)], ids=str)
def test_a_token_that_is_not_finite_spoils_only_itself(library, scheme):
    torch.manual_seed(0)
    operands, matrix = random_weight(scheme, 20, 48, torch.bfloat16)
    x = torch.randn(4, 48).bfloat16()
    x[1, 0], x[2, 47], x[3] = torch.nan, torch.inf, 0
    for variant, result in products(library, scheme, x, operands):
        assert not result[1:3].isfinite().any(), variant
        assert_close(result[::3], x[::3], matrix, 0, variant)


@pytest.mark.parametrize(
    "scheme", [FP8, BLOCK_FP8, NVFP4, Scheme(4, 16), Scheme(4, 128, True)], ids=str
)
def test_an_outlier_costs_int8_inputs_only_its_block(library, scheme):
    torch.manual_seed(0)
    operands, matrix = random_weight(scheme, 64, 1024, torch.bfloat16)
    x = torch.randn(4, 1024)
    x[:, 5] = 100
    for variant, result in products(library, scheme, x, operands):
        error = result - x.double() @ matrix.T
        # One scale a token would give 0.07.
        assert error.norm() / (x.double() @ matrix.T).norm() < 0.025, variant


@pytest.mark.parametrize(
    ("scheme", "columns", "shared", "in_strips"),
    [
        (FP8, 4127, True, True),  # Its inputs take more than one wave.
        (BLOCK_FP8, 96, False, False),
        (NVFP4, 80, False, True),
        (Scheme(4, 32, True), 160, True, True),
        (Scheme(4, 32, True), 160, False, False),
        (Scheme(8, rotation=32), 96, True, True),
        (Scheme(8, rotation=32), 96, False, True),
    ],
    ids=str,
)
def test_experts_take_the_variant_of_their_own_count(library, scheme, columns, shared, in_strips):
    torch.manual_seed(0)
    rows = 70 if columns < 1000 else 5
    weights = [random_weight(scheme, rows, columns, torch.float16) for _ in range(5)]
    stacked = [torch.stack(each) for each in zip(*(w[0] for w in weights), strict=True)]
    ids = torch.tensor([0] * 530 + [1] * 2 + [3] * 40 + [4] + [-1] * 3)[torch.randperm(576)]
    x = torch.randn((192, columns) if shared else (192, 3, columns)).bfloat16()
    native = NativeMatmul(library, Matmul(scheme, rows, columns, x.dtype, torch.float16), in_strips)
    stacked = native.lay_out(stacked) if in_strips else stacked
    first, second, *_, many, _ = [*native.variants[:2], *native.variants]
    variants = bytes([first] * 2 + [second] * 20 + [many] * 19 + [Variant.PANEL_FP32])
    result = native.multiply_experts(x, ids.view(192, 3), stacked, variants).flatten(0, 1)
    inputs = x.repeat_interleave(3, 0) if shared else x.flatten(0, 1)
    assert not result[ids < 0].any()
    for expert, (_, matrix) in enumerate(weights):
        assert_close(result[ids == expert], inputs[ids == expert], matrix, 0, None)
    with pytest.raises(IndexError):
        native.multiply_experts(x, ids.view(192, 3) + 1, stacked, variants)


@pytest.mark.parametrize("in_strips", [False, True])
def test_a_tall_weight_is_expanded_in_blocks(in_strips):
    torch.manual_seed(0)
    operands, matrix = random_weight(FP8, 2100, 1030, torch.bfloat16)
    native = NativeMatmul(load(), Matmul(FP8, 2100, 1030, torch.float32, torch.bfloat16), in_strips)
    x, bias = torch.randn(2, 1030), torch.randn(2100)
    held = native.lay_out(operands) if in_strips else operands
    assert_close(native.multiply(x, held, bias, Variant.EXPANDED), x, matrix, bias, None)


def test_strips_take_no_more_memory_than_the_stored_weight():
    weight, _ = cases.random_weight(Scheme(4, 32, True), 128, 256)
    operands = CpuKernel(Matmul.of(weight, torch.bfloat16), CPU).prepare(weight)
    assert [t.nbytes for t in operands] == [128 * 128, 128 * 8 * 2, 128 * 8]


@pytest.mark.parametrize("experts", [False, True], ids=["linear", "experts"])
@pytest.mark.parametrize("scheme", [BLOCK_FP8, NVFP4, Scheme(8, rotation=128)], ids=str)
def test_it_passes_its_check_with_no_matmul_in_front(scheme, experts):
    matmul = Matmul(scheme, 48, 256, torch.bfloat16, torch.float32)
    with using([CpuKernel]):
        assert type(selection.select(matmul, CPU, experts=experts)) is CpuKernel


@pytest.mark.parametrize(
    ("scheme", "columns"),
    [
        (Scheme(8, 8, floating=True), 256),
        (Scheme(8, 80, floating=True), 160),
        (Scheme(4, 256, floating=True), 512),
        (Scheme(4, 16, True, floating=True), 256),
        (Scheme(2), 256),
        (MXFP4, 48),
        (Scheme(8, rotation=8), 256),
        (Scheme(8, rotation=2048), 2048),
        (Scheme(8, rotation=64), 96),
    ],
    ids=str,
)
def test_it_refuses_what_it_cannot_compute(scheme, columns):
    matmul = Matmul(scheme, 16, columns, torch.bfloat16, torch.bfloat16)
    assert CpuKernel.refusal(matmul)
    assert CpuKernel.refusal(matmul, experts=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a compiler for x86")
@pytest.mark.parametrize("processor", ["alderlake", "cascadelake", "sapphirerapids"])
def test_it_compiles_for_processors_that_this_one_may_not_be(processor):
    command = ["c++", *FLAGS, f"-march={processor}", "-fsyntax-only", SOURCES / "matmul.cpp"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
