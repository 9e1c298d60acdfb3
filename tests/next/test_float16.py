"""Real models have inputs in the thousands. Times a code, they pass float16's largest value."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.kernels.cases import CPU, random_weight
from tests.next.test_cuda_selectors import error, moe_config, projections
from tests.support import gpu_double
from tests.support.engine import in_process
from vllm_ext_ascend.kernels import Matmul, cuda, selection
from vllm_ext_ascend.kernels.check import check
from vllm_ext_ascend.kernels.cuda import vllm_kernel
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.scheme import BITS, FP8, INT8, Scheme

FP16 = torch.float16
BY_ROWS = [FP8, *(Scheme(bits, None, zeros) for bits in BITS for zeros in (False, True))]


def with_a_massive_input(scheme, rows):
    weight, dense = random_weight(scheme, rows, 256)
    shrink = 2.0 ** -dense.abs().max().log2().ceil().item()
    weight, dense = replace(weight, scales=weight.scales * shrink), dense * shrink
    x = torch.randn(3, 256).index_fill(1, torch.tensor(5), 12_000).to(FP16)
    kernel = selection.select(Matmul.of(weight, FP16), CPU)
    return kernel.name, error(kernel.apply(x, kernel.prepare(weight), None), x.double() @ dense.T)


def experts_group():
    from vllm_ext_ascend.layers.experts import weights
    from vllm_ext_ascend.layers.experts.cuda import VllmExpertsMethod

    held = weights.ExpertWeights(None, projections(INT8, 256, 128), Options("cuda"), "")
    held._dtype = FP16
    return VllmExpertsMethod(held, replace(moe_config(256, 128), in_dtype=FP16)).group_size


def problem_of_one_scale_a_row(scheme):
    with mock.patch.object(vllm_kernel, "_group", lambda _: None):
        return check(vllm_kernel.Vllm(Matmul(scheme, 192, 256, FP16, FP16), CPU)).problem


def survey(capability):
    from vllm.config import get_current_vllm_config

    with vllm_kernel.without_an_engine(FP16):
        model = get_current_vllm_config().model_config
        model.quantization = model.quantization_config = None
        gpu_double.pose_as(capability)
        selection.tuned = lambda _: selection.Tuned(cuda.kernels(CPU))
        return SimpleNamespace(
            linear={
                (s, rows): with_a_massive_input(s, rows) for s in BY_ROWS for rows in (128, 192)
            },
            experts=experts_group(),
            problems=[problem_of_one_scale_a_row(s) for s in (FP8, Scheme(8, None, True))],
        )


@pytest.fixture(scope="module", params=[80, 90])
def gpu(request):
    return in_process(survey, request.param)


def test_one_scale_a_row_keeps_a_fast_kernel_and_stays_finite(gpu):
    for (scheme, rows), (kernel, found) in gpu.linear.items():
        assert kernel == ("humming" if scheme == FP8 else "vllm"), (scheme, rows)
        assert found < 0.001, (scheme, rows)


def test_experts_get_their_scales_in_groups(gpu):
    assert gpu.experts == 128


def test_the_check_at_load_finds_a_kernel_that_overflows(gpu):
    assert gpu.problems == ["it overflows float16 on a large input, at 17 tokens"] * 2
