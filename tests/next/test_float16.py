"""Real models have inputs in the thousands. Times a code, they pass float16's largest value."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from tests.kernels.cases import CPU, random_weight
from tests.next.test_cuda_selectors import error, moe_config, projections
from tests.support import float_layouts, gpu_double, gpu_engine, layouts, models
from tests.support.engine import in_process
from tests.support.layouts import Spec
from vllm_ext_ascend.kernels import Matmul, cuda, selection
from vllm_ext_ascend.kernels.check import check
from vllm_ext_ascend.kernels.cuda import vllm_kernel
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.planning.loader import choose_loader
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.planning.stock import overflows_float16
from vllm_ext_ascend.planning.stored import read_stored
from vllm_ext_ascend.settings import Settings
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


def stock_takes_humming(scheme, rows):
    """It gets one scale a row in BF16, and selects alike for both dtypes."""
    matmul = Matmul(scheme, rows, 256, torch.bfloat16, torch.bfloat16)
    return "Humming" in type(vllm_kernel._chosen(vllm_kernel._build(matmul, CPU)[0])).__name__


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
            stock={(s, rows): stock_takes_humming(s, rows) for s in BY_ROWS for rows in (128, 192)},
            device=Device("cuda", humming=True, capability=divmod(capability, 10)),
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


def test_the_plugin_steps_in_exactly_where_stock_takes_humming(gpu):
    for (scheme, rows), taken in gpu.stock.items():
        module = replace(projections(scheme, 256, rows)["up_proj"], name="mlp.up_proj")
        assert overflows_float16(module, gpu.device, exact_fp8=True) == taken, (scheme, rows)


@pytest.mark.parametrize(
    ("dtype", "capability", "ours"),
    [("float16", (8, 0), True), ("float16", (9, 0), False), ("bfloat16", (8, 0), False)],
)
def test_fp8_by_channel_is_taken_where_its_inputs_stay_float16(
    tiny, tmp_path, dtype, capability, ours
):
    folder = float_layouts.save(tiny("llama"), tmp_path / "model", "ct-channel")
    models.edit_config(folder, dtype=dtype)
    device = Device("cuda", humming=True, capability=capability)
    assert choose_loader(read_stored(str(folder), None), device, Settings()).is_plugin == ours


def loaders_by_dtype(folder):
    from vllm.config import ModelConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return [ModelConfig(str(folder), dtype=dtype).quantization for dtype in ("half", "bfloat16")]


def test_start_up_goes_by_the_dtype_in_use(tmp_path):
    config = transformers.LlamaConfig(**models.SMALL | {"intermediate_size": 192})
    models.save(transformers.LlamaForCausalLM, config, dense := tmp_path / "dense")
    folder = layouts.save(dense, tmp_path / "model", "compressed-tensors", Spec(8, None))
    found = in_process(loaders_by_dtype, folder, on="cuda", env={gpu_engine.VARIABLE: "1"})
    assert found == ["ext_ascend", "compressed-tensors"]
