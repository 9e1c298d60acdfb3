"""What every kernel of every device must compute, whether or not it is the first choice."""

import contextlib
import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.cases import CPU, SCHEMES, random_weight
from tests.ops.cases import assert_product
from tests.support import npu_double
from vllm_ext_ascend.kernels import Matmul, ascend, dispatch, selection
from vllm_ext_ascend.kernels.check import check
from vllm_ext_ascend.kernels.reference import Reference
from vllm_ext_ascend.kernels.rotating import fitted
from vllm_ext_ascend.weights.scheme import FP8, INT8, W4A8, W8A8, Inputs, Scheme
from vllm_ext_ascend.weights.weight import QuantizedWeight

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
EVERY_SCHEME = pytest.mark.parametrize("scheme", SCHEMES, ids=str)
ROUNDED = [W8A8, replace(W8A8, rotation=128), replace(INT8, inputs=Inputs.INT8_IF_FASTER)]
ROUNDED += [replace(W4A8, rotation=64)]
FP8_CODES = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)


class Subject:
    """A device's kernels, behind an interface that takes and gives tensors on the host."""

    def __init__(self, kinds, device=CPU, rules=contextlib.nullcontext, dtypes=DTYPES):
        self.kinds, self.device, self.rules, self.dtypes = kinds, device, rules, dtypes

    def kernels(self, weight, dtype, experts=False):
        matmul = Matmul.of(weight, dtype)
        kinds = [fitted(kind, matmul) for kind in self.kinds]
        kinds = [kind for kind in kinds if not kind.refusal(matmul, experts=experts)]
        return [kind(matmul, self.device) for kind in kinds or [Reference] * (not experts)]

    def products(self, x, weight, bias):
        for kernel in self.kernels(weight, x.dtype):
            operands = kernel.prepare(weight.to(self.device))
            inputs, offsets = x.to(self.device), None if bias is None else bias.to(self.device)
            with self.rules():
                result = dispatch.run(kernel, inputs, operands, offsets)
            yield kernel, result.cpu()


def _portable():
    yield Subject([Reference])


def _interpreter():
    pytest.importorskip("triton")
    from tests.support import triton_host
    from vllm_ext_ascend.kernels.cuda import triton_kernel

    with triton_host.interpreted(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton_kernel, "processors", lambda _: 3)
        yield Subject([triton_kernel.Triton])


def _double(chip):
    with npu_double.installed(chip) as double:
        yield Subject(ascend.kernels(CPU), CPU, double.graph_rules, DTYPES[chip == "310P" :])


def _device(kind):
    device = torch.device(kind) if kind == "cpu" else torch.device(kind, 0)
    kinds, problem = selection.tuned(device)
    assert not problem
    yield Subject(kinds, device, dtypes=DTYPES[kind == "npu" and ascend.chip() == "310P" :])


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(_portable, id="portable"),
        pytest.param(_interpreter, id="triton-interpreter"),
        *(pytest.param(functools.partial(_double, c), id=c) for c in ("A2", "950", "310P")),
        pytest.param(functools.partial(_device, "cpu"), id="cpu"),
        pytest.param(functools.partial(_device, "cuda"), id="cuda", marks=pytest.mark.cuda),
        pytest.param(functools.partial(_device, "npu"), id="npu", marks=pytest.mark.npu),
    ],
)
def subject(request):
    yield from request.param()


def assert_right(subject, scheme, tokens, rows, columns, dtype, biased=True, seed=0):
    weight, dense = random_weight(scheme, rows, columns, seed=seed)
    x, bias = (
        torch.randn(tokens, columns).to(dtype),
        torch.randn(rows).to(dtype) if biased else None,
    )
    for kernel, result in subject.products(x, weight, bias):
        assert_product(result, x, dense, bias, kernel.slack * (subject.device != CPU))


def assert_exact(subject, weight, dense, tokens, dtype):
    """Each token picks one column, so the result is the weights themselves."""
    columns = dense.shape[1]
    for picks in (torch.arange(max(tokens, columns)) % columns).split(tokens):
        for _, result in subject.products(torch.eye(columns, dtype=dtype)[picks], weight, None):
            assert torch.equal(result.double(), dense.T[picks])


@pytest.mark.parametrize("tokens", [8, 16, 64, 130])
def test_every_fp8_code_is_exact(subject, tokens):
    codes = torch.stack([FP8_CODES.roll(shift)[:16] for shift in range(254)])
    scales = torch.tensor([[0.75], [-3.0]]).repeat(127, 1).bfloat16()
    dense = codes.view(torch.float8_e4m3fn).double() * scales
    for dtype in subject.dtypes:
        assert_exact(subject, QuantizedWeight(FP8, codes, scales), dense, tokens, dtype)


@pytest.mark.parametrize("tokens", [16, 64, 130])
@pytest.mark.parametrize("columns", [48, 64])
def test_every_nibble_is_exact_in_every_column(subject, tokens, columns):
    codes = (torch.arange(256)[:, None] + 37 * torch.arange(columns // 2)) % 256
    scales = torch.tensor([0.375, -2.0, 0.0, 5.0])[: columns // 16].repeat(256, 1).bfloat16()
    values = (torch.stack([codes % 16, codes // 16], -1).flatten(1) + 8) % 16 - 8
    dense = values * scales.double().repeat_interleave(16, 1)
    weight = QuantizedWeight(Scheme(4, 16), codes.byte(), scales)
    for dtype in subject.dtypes:
        assert_exact(subject, weight, dense, tokens, dtype)


@EVERY_SCHEME
def test_awkward_shapes(subject, scheme):
    shapes = [
        (0, 5, 2),
        (1, 1, 1),
        (2, 8, 2),
        (3, 49, 269),
        (17, 104, 17),
        (70, 601, 3),
        (530, 7, 3),
    ]
    for index, (tokens, rows, groups) in enumerate(shapes):
        columns = min(groups, 4304 // (scheme.group or 16)) * (scheme.group or 16)
        assert_right(subject, scheme, tokens, rows, columns, subject.dtypes[index % 2])


@settings(max_examples=30)
@given(st.data(), st.sampled_from(SCHEMES), st.booleans())
def test_any_shape(subject, data, scheme, biased):
    tokens, rows, seed = (data.draw(st.integers(1, most)) for most in (80, 110, 99))
    rows = data.draw(st.sampled_from([rows, rows + -rows % 8]))
    unit = scheme.group or 8 // scheme.bits
    columns = unit * data.draw(st.integers(1, 640 // unit))
    dtype = data.draw(st.sampled_from(subject.dtypes))
    assert_right(subject, scheme, tokens, rows, columns, dtype, biased, seed)


def test_strided_and_batched_inputs(subject):
    weight, dense = random_weight(Scheme(4, 64), 32, 128)
    x = torch.randn(128, 3, 4).to(subject.dtypes[0]).permute(1, 2, 0)[:, ::2]
    for inputs in (x, x[1, 1]):
        for kernel, result in subject.products(inputs, weight, None):
            assert_product(result, inputs, dense, None, kernel.slack)


@pytest.mark.parametrize("inputs", [Inputs.INT8, Inputs.INT8_IF_FASTER], ids=str)
@pytest.mark.parametrize("tokens", [2, 130])
def test_rounded_inputs_stay_close(subject, inputs, tokens):
    weight, dense = random_weight(replace(INT8, inputs=inputs), 72, 256)
    x, bias = (torch.randn(shape).to(subject.dtypes[0]) for shape in ((tokens, 256), (72,)))
    for kernel, result in subject.products(x, weight, bias):
        assert_product(result, x, dense, bias, kernel.slack + 0.05 * kernel.rounds_inputs(tokens))


@pytest.mark.parametrize(
    ("block", "columns"), [(16, 48), (64, 576), (128, 128), (512, 1536), (1024, 16384)]
)
def test_rotated_inputs_meet_rotated_weights(subject, block, columns):
    weight, dense = random_weight(replace(W8A8, rotation=block), 48, columns)
    for tokens, dtype in zip((1, 70), subject.dtypes, strict=False):
        x, bias = (torch.randn(shape).to(dtype) for shape in ((tokens, columns), (48,)))
        for kernel, result in subject.products(x, weight, bias):
            assert_product(result, x, dense, bias, 0.01 + 0.05 * kernel.rounds_inputs(tokens))


@pytest.mark.parametrize("scheme", [*SCHEMES, *ROUNDED], ids=str)
def test_experts(subject, scheme):
    weight, dense = random_weight(scheme, 5, 48 if scheme in ROUNDED else 44, 256)
    ids = torch.tensor([[4, 0], [0, -1], [2, 4]])
    for shape in ((3, 256), (3, 2, 256)):
        x = torch.randn(shape).to(subject.dtypes[0])
        for kernel in subject.kernels(weight, x.dtype, experts=True):
            operands = kernel.prepare_experts(weight.to(subject.device))
            out = kernel.apply_experts(x.to(subject.device), ids.to(subject.device), operands).cpu()
            assert not out[1, 1].any()
            slack = kernel.slack + 0.05 * (scheme in ROUNDED)
            for token, pick in (ids >= 0).nonzero():
                inputs = x[token] if x.ndim == 2 else x[token, pick]
                matrix = dense[ids[token, pick]]
                assert_product(out[token, pick], inputs, matrix, None, slack)


@pytest.mark.parametrize("scheme", [*SCHEMES, *ROUNDED], ids=str)
def test_each_kernel_passes_its_check(subject, scheme):
    """One that failed would be replaced at load, and so would pass every test of a model."""
    weight, _ = random_weight(scheme, 144 if scheme in ROUNDED else 136, 256)
    for experts in (False, True):
        for kernel in subject.kernels(weight, subject.dtypes[0], experts):
            assert not check(kernel, experts).problem, kernel.name
