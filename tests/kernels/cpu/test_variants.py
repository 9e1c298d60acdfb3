"""Each variant, built for each instruction set that this machine can run, against float64."""

import ctypes
import itertools
import mmap
import platform
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.kernels.cases import CPU, E2M1, rotation, using
from vllm_ext_ascend.kernels import selection
from vllm_ext_ascend.kernels.base import FLOATS, Matmul
from vllm_ext_ascend.kernels.cpu.build import FLAGS, NATIVE, SOURCES
from vllm_ext_ascend.kernels.cpu.kernel import CpuKernel
from vllm_ext_ascend.kernels.cpu.library import NativeMatmul, Variant, load
from vllm_ext_ascend.kernels.cpu.tuning import candidates
from vllm_ext_ascend.weights.scheme import FP8, GROUPS, ROTATIONS, Inputs, Scheme

AVX2 = ("-mavx2", "-mfma", "-mf16c")
# The flags of each target, and what /proc/cpuinfo must list for it to run.
TARGETS = {
    "native": (NATIVE, ""),
    "generic": ((), ""),
    "avx2": (AVX2, "avx2"),
    "avx-vnni": ((*AVX2, "-mavxvnni"), "avx_vnni"),
    "avx512": (("-march=skylake-avx512",), "avx512bw"),
}
BLOCK_FP8 = Scheme(8, 32, floating=True)
NVFP4, MXFP4 = Scheme(4, 16, floating=True), Scheme(4, 32, floating=True)
SCHEMES = [
    *(Scheme(bits, group, floating=True) for bits in (4, 8) for group in (None, *GROUPS)),
    *itertools.starmap(Scheme, itertools.product((4, 8), (None, *GROUPS), (False, True))),
    Scheme(8, rotation=16),
    Scheme(8, rotation=512),
    Scheme(4, 32, True, rotation=128),
]


@pytest.fixture(scope="module", params=TARGETS)
def library(request):
    flags, feature = TARGETS[request.param]
    if feature and (
        platform.machine() != "x86_64" or feature not in Path("/proc/cpuinfo").read_text().split()
    ):
        pytest.skip(f"this CPU has no {feature}")
    return load(flags)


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


def matmuls(library, scheme, matrix, dtype, scale_dtype):
    matmul = Matmul(replace(scheme, inputs=Inputs.INT8), *matrix.shape, dtype, scale_dtype)
    return [(NativeMatmul(library, matmul), variant) for variant in candidates(library, matmul)]


def assert_close(result, x, matrix, bias, variant):
    expected = x.double() @ matrix.T + bias
    spread = (x.double().square() @ matrix.square().T).sqrt() + expected.abs()
    limit = (2 * torch.finfo(x.dtype).eps + 1e-5) * spread
    if variant is Variant.PANEL_INT8:
        limit += 0.04 * x.double().norm(dim=1, keepdim=True) * matrix.abs().amax(1)
    assert ((result - expected).abs() <= limit).all(), variant


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_awkward_shapes(library, scheme):
    torch.manual_seed(0)
    shapes = [(1, 1, 1), (2, 17, 130), (3, 65, 1100), (4, 16, 256), (7, 130, 301), (23, 200, 590)]
    dtypes = itertools.cycle(itertools.product(FLOATS, FLOATS))
    for (tokens, rows, columns), _ in itertools.product([*shapes, (530, 7, 47)], FLOATS):
        scale_dtype, dtype = next(dtypes)
        columns += -columns % (scheme.rotation or scheme.group or 8 // scheme.bits)
        operands, matrix = random_weight(scheme, rows, columns, scale_dtype)
        x, bias = torch.randn(tokens, columns).to(dtype), torch.randn(rows).to(dtype)
        for native_matmul, variant in matmuls(library, scheme, matrix, dtype, scale_dtype):
            assert_close(
                native_matmul.multiply(x, operands, bias, variant), x, matrix, bias, variant
            )


@pytest.mark.parametrize(
    "scheme", [FP8, BLOCK_FP8, NVFP4, Scheme(4, 64, True), Scheme(8, 16, rotation=64)], ids=str
)
def test_amx_carries_sums_across_inputs_too_wide_for_the_cache(scheme):
    if Variant.AMX not in load().variants:
        pytest.skip("this CPU has no AMX")
    torch.manual_seed(0)
    operands, matrix = random_weight(scheme, 300, 2624, torch.bfloat16)
    native_matmul = NativeMatmul(load(), Matmul(scheme, 300, 2624, torch.bfloat16, torch.bfloat16))
    for tokens in (16, 33, 200, 516, 1100):
        x, bias = torch.randn(tokens, 2624).bfloat16(), torch.randn(300).bfloat16()
        result = native_matmul.multiply(x, operands, bias, Variant.AMX)
        assert_close(result, x, matrix, bias, Variant.AMX)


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
    for rows, groups, scale_dtype in itertools.product(range(15, 34), (1, 3, 17), FLOATS):
        operands, matrix = random_weight(scheme, rows, groups * (scheme.group or 2), scale_dtype)
        x = torch.randn(2, matrix.shape[1]).bfloat16()
        x, *operands = map(before_an_unreadable_page, [x, *operands])
        for native_matmul, variant in matmuls(library, scheme, matrix, x.dtype, scale_dtype):
            assert_close(native_matmul.multiply(x, operands, None, variant), x, matrix, 0, variant)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "scheme", [FP8, BLOCK_FP8, NVFP4, MXFP4, Scheme(8), Scheme(4, 16), Scheme(4, 32, True)], ids=str
)
def test_every_code_is_exact_in_every_column(library, scheme, dtype):
    columns = 288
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
    for native_matmul, variant in matmuls(library, scheme, matrix, dtype, torch.bfloat16):
        if variant is not Variant.PANEL_INT8 or scheme == Scheme(8):
            result = native_matmul.multiply(
                127 * torch.eye(columns, dtype=dtype), operands, None, variant
            )
            assert torch.equal(result, (127 * matrix.T).to(dtype)), variant


@pytest.mark.parametrize("scheme", [BLOCK_FP8, MXFP4], ids=str)
def test_scales_far_from_one_lose_nothing(library, scheme):
    torch.manual_seed(0)
    (codes, scales), matrix = random_weight(scheme, 41, 320, torch.bfloat16)
    factors = 2.0 ** torch.arange(-80, 81, 4)[:, None]
    operands, matrix = [codes, scales * factors.bfloat16()], matrix * factors
    x = torch.randn(3, 320).bfloat16()
    for native_matmul, variant in matmuls(library, scheme, matrix, x.dtype, torch.bfloat16):
        assert_close(native_matmul.multiply(x, operands, None, variant), x, matrix, 0, variant)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("block", ROTATIONS)
def test_inputs_are_rotated_in_float32_and_rounded_once(library, block, dtype):
    """Sums of these integers are exact in float32, but not in 16 bits."""
    torch.manual_seed(0)
    identity = torch.eye(2 * block, dtype=torch.int8)
    x = torch.randint(-255, 256, (17, 2 * block)).to(dtype)
    given, scheme = x.clone(), Scheme(8, rotation=block)
    expected = (x.double().view(17, 2, block) @ rotation(block)).flatten(1).to(dtype)
    for native_matmul, variant in matmuls(library, scheme, identity, dtype, torch.float32):
        if variant is not Variant.PANEL_INT8:
            result = native_matmul.multiply(x, [identity, torch.ones(2 * block, 1)], None, variant)
            assert torch.equal(result, expected), variant
    assert torch.equal(x, given)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_is_read_and_rounded_as_torch_does(library, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    scales = torch.tensor([[1.0], [1.5], [0.3]])
    native_matmul = NativeMatmul(library, Matmul(Scheme(8), 3, 1, dtype, torch.float32))
    result = native_matmul.multiply(x, [torch.ones(3, 1).char(), scales], None, Variant.PANEL_FP32)
    expected = (x.float() * scales.T).to(dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", [Scheme(4, 16), Scheme(8, rotation=16)], ids=str)
def test_a_token_that_is_not_finite_spoils_only_itself(library, scheme):
    torch.manual_seed(0)
    operands, matrix = random_weight(scheme, 20, 48, torch.bfloat16)
    x = torch.randn(4, 48).bfloat16()
    x[1, 0], x[2, 47], x[3] = torch.nan, torch.inf, 0
    for native_matmul, variant in matmuls(library, scheme, matrix, x.dtype, torch.bfloat16):
        result = native_matmul.multiply(x, operands, None, variant)
        assert not result[1:3].isfinite().any(), variant
        assert_close(result[::3], x[::3], matrix, 0, variant)


@pytest.mark.parametrize(
    "scheme", [FP8, BLOCK_FP8, NVFP4, Scheme(4, 16), Scheme(4, 128, True)], ids=str
)
def test_an_outlier_costs_int8_inputs_only_its_block(library, scheme):
    if Variant.PANEL_INT8 not in library.variants:
        pytest.skip("this target has no VNNI")
    torch.manual_seed(0)
    operands, matrix = random_weight(scheme, 64, 1024, torch.bfloat16)
    x = torch.randn(16, 1024)
    x[:, 5] = 100
    native_matmul = NativeMatmul(library, Matmul(scheme, 64, 1024, x.dtype, torch.bfloat16))
    error = native_matmul.multiply(x, operands, None, Variant.PANEL_INT8) - x.double() @ matrix.T
    # One scale a token would give 0.07.
    assert error.norm() / (x.double() @ matrix.T).norm() < 0.025


@pytest.mark.parametrize("shared", [True, False], ids=["an input a token", "an input a pick"])
@pytest.mark.parametrize(
    "scheme", [FP8, BLOCK_FP8, NVFP4, Scheme(4, 32, True), Scheme(8, rotation=32)], ids=str
)
def test_experts_take_the_variant_of_their_own_count(library, scheme, shared):
    torch.manual_seed(0)
    weights = [random_weight(scheme, 70, 4128, torch.float16) for _ in range(5)]
    stacked = [torch.stack(each) for each in zip(*(w[0] for w in weights), strict=True)]
    ids = torch.tensor([0] * 530 + [1] * 2 + [3] * 40 + [4] + [-1] * 3)[torch.randperm(576)]
    x = torch.randn((192, 4128) if shared else (192, 3, 4128)).bfloat16()
    native_matmul = NativeMatmul(library, Matmul(scheme, 70, 4128, x.dtype, torch.float16))
    many = Variant.AMX if Variant.AMX in library.variants else Variant.PANEL_FP32
    variants = bytes([Variant.STREAM_FP32] * 2 + [many] * 39 + [Variant.PANEL_FP32])
    result = native_matmul.multiply_experts(x, ids.view(192, 3), stacked, variants).flatten(0, 1)
    inputs = x.repeat_interleave(3, 0) if shared else x.flatten(0, 1)
    assert not result[ids < 0].any()
    for expert, (_, matrix) in enumerate(weights):
        assert_close(result[ids == expert], inputs[ids == expert], matrix, 0, None)
    with pytest.raises(IndexError):
        native_matmul.multiply_experts(x, ids.view(192, 3) + 1, stacked, variants)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_expanded_rows_are_exact_and_their_ids_are_checked(dtype):
    operands, matrix = random_weight(FP8, 50, 555, torch.bfloat16)
    native_matmul = NativeMatmul(load(), Matmul(FP8, 50, 555, dtype, torch.bfloat16))
    ids = torch.tensor([49, 0, 7, 7, 1])
    assert torch.equal(native_matmul.expand(ids, operands), matrix[ids].to(dtype))
    for wrong in (-1, 50):
        with pytest.raises(IndexError):
            native_matmul.expand(torch.tensor([wrong]), operands)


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
    assert not CpuKernel.takes(matmul, CPU)
    assert not CpuKernel.takes_experts(matmul, CPU)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a compiler for x86")
@pytest.mark.parametrize("processor", ["alderlake", "cascadelake", "sapphirerapids"])
def test_it_compiles_for_processors_that_this_one_may_not_be(processor):
    command = ["c++", *FLAGS, f"-march={processor}", "-fsyntax-only", SOURCES / "matmul.cpp"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
