"""Rotated weights on Humming's own Python and vLLM's layer of experts, posing as three GPUs."""

import os
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn import functional

from tests.kernels.cases import CPU, random_weight
from tests.next.test_cuda_selectors import HALF, error, moe_config, projections
from tests.support import gpu_double, inductor_host
from tests.support.engine import in_process
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.kernels import Matmul, matmul, selection
from vllm_ext_ascend.kernels.check import check
from vllm_ext_ascend.kernels.cuda.humming import Humming, _mixed
from vllm_ext_ascend.kernels.cuda.vllm_kernel import HummingCutlass, without_an_engine
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.scheme import ROTATIONS, W4A8, W8A8, Scheme

ROTATED = [replace(scheme, rotation=block) for scheme in (W8A8, W4A8) for block in ROTATIONS]
FLOATS = [Scheme(8, 128, floating=True), Scheme(4, 16, floating=True), Scheme(4, 32, floating=True)]
STORED = replace(W4A8, rotation=256), replace(W4A8, rotation=64)
FP8_BLOCKS = (FLOATS[0],) * 2
HIDDEN, INNER = 256, 128


def linear(scheme, dtype=HALF, size=1, kind=Humming):
    rows = 200 if kind is Humming else 208  # CUTLASS needs a multiple of 16.
    weight, dense = random_weight(scheme, rows, 1024)
    weight, dense = replace(weight, scales=weight.scales / 32), dense / 32
    x, bias = (torch.randn(shape).mul(size).to(dtype) for shape in ((3, 1024), (rows,)))
    bias /= 8
    kernel = kind(Matmul.of(weight, dtype), CPU)
    if kind.refusal(kernel.matmul):
        return None
    assert check(kernel).problem is None
    return error(kernel.apply(x, kernel.prepare(weight), bias), x.double() @ dense.T + bias)


def with_humming_skipped():
    with mock.patch.dict(os.environ, EXT_ASCEND_SKIP_KERNELS="humming"):
        return linear(ROTATED[0], kind=HummingCutlass)


def compiled_in_a_wide_block():
    weight, dense = random_weight(replace(W8A8, rotation=1024), 64, 2048)
    x = torch.randn(2048, 2, 3).to(HALF).movedim(0, -1)
    with mock.patch.object(selection, "tuned", lambda _: selection.Tuned([Humming])):
        kernel = selection.select(Matmul.of(weight, HALF), CPU)
    compiled = torch.compile(matmul, backend="aot_eager", fullgraph=True, dynamic=True)
    return kernel.name, error(compiled(kernel, x, kernel.prepare(weight)), x.double() @ dense.T)


def expert_layer(schemes, expert_map=None, hidden=HIDDEN, int4=False, **changes):
    """Return a layer with two loaded experts, its method, and its matrices."""
    from vllm_ext_ascend.layers.experts import cuda, weights

    layer, dense = torch.nn.Module(), []
    moe = replace(moe_config(hidden, INNER), **changes)
    vars(layer).update(moe_config=moe, params_dtype=HALF, activation=moe.activation)
    vars(layer).update(expert_map=expert_map, global_num_experts=moe.num_experts)
    vars(layer).update(apply_router_weight_on_input=False, _expert_routing_tables=lambda: None)
    shapes = {"w13_": (2 * INNER, hidden), "w2_": (hidden, INNER)}
    for scheme, (prefix, shape) in zip(schemes, shapes.items(), strict=True):
        weight, values = random_weight(scheme, 2, *shape)
        dense.append(values / 16)
        for leaf, tensor in {"codes": weight.codes, "scales": weight.scales / 16}.items():
            layer.register_parameter(prefix + leaf, torch.nn.Parameter(tensor, False))
    modules = projections(schemes[0], hidden, INNER, schemes[1])
    options = Options("cuda", int8_weights=int4, int4_experts=int4)
    held = weights.ExpertWeights(None, modules, options, "")
    held._dtype = HALF
    return layer, cuda.gpu_method(held, layer), dense


def experts(schemes, **options):
    """Return the error of a whole layer, and its bits for each weight."""
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    layer, method, (up, down) = expert_layer(schemes, **options)
    method.process_weights_after_loading(layer)
    x, shares = torch.randn(5, HIDDEN).to(HALF), torch.rand(5, 2)
    gate, value = (x.double() @ up.mT).chunk(2, dim=-1)
    expected = ((functional.silu(gate) * value) @ down.mT * shares.T[..., None]).sum(0)
    ids = torch.tensor([[0, 1]] * 5, dtype=torch.int32)
    with set_forward_context(None, get_current_vllm_config()):
        found = method.apply(layer, x, shares, ids, None, None)
    bits = 8 * (layer.w13_weight.nbytes + layer.w2_weight.nbytes) / (up.numel() + down.numel())
    return error(found, expected), bits


def refusal(function, *arguments, **options):
    from vllm_ext_ascend.layers.experts import fused

    fused._PASSED.clear()
    try:
        function(*arguments, **options)
    except InputError as cause:
        return str(cause)


def load_one_ranks_share():
    expert_map = torch.tensor([-1, -1, 0, 1])
    layer, method, _ = expert_layer(STORED, expert_map, num_experts=4, num_logical_experts=4)
    method.process_weights_after_loading(layer)


def with_a_kernel_that_does_not_rotate():
    from humming import ops

    def unrotated(original=ops.process_input, **arguments):
        return original(**arguments | {"hadamard_block_size": 1})

    with mock.patch.object(ops, "process_input", unrotated):
        return refusal(experts, STORED)


def survey(capability):
    from vllm.config import get_current_vllm_config

    with without_an_engine(HALF):
        model = get_current_vllm_config().model_config
        model.quantization = model.quantization_config = None
        gpu_double.pose_as(capability)
        too_wide = replace(W4A8, rotation=1024), STORED[1]
        return SimpleNamespace(
            linear={scheme: linear(scheme) for scheme in (*ROTATED, *FLOATS)},
            cutlass={scheme: linear(scheme, kind=HummingCutlass) for scheme in (*ROTATED, *FLOATS)},
            skipped=with_humming_skipped(),
            huge=[linear(scheme, torch.float16, 1000) for scheme in (ROTATED[3], FLOATS[0])],
            compiled=compiled_in_a_wide_block(),
            stored=experts(STORED),
            int8=experts(FP8_BLOCKS),
            int4=experts(FP8_BLOCKS, int4=True),
            share=refusal(load_one_ranks_share),
            broken=with_a_kernel_that_does_not_rotate(),
            others=[
                type(expert_layer(*arguments, **options)[1]).__name__
                for arguments, options in (
                    ([STORED], {"moe_backend": "marlin"}),
                    ([FP8_BLOCKS], {"is_lora_enabled": True}),
                    ([too_wide], {"hidden": 1024}),
                )
            ],
            int4_with_lora=refusal(expert_layer, STORED, int4=True, is_lora_enabled=True),
        )


@pytest.fixture(scope="module", params=[80, 90, 100])
def gpu(request):
    found = in_process(survey, request.param)
    found.rounds, found.hopper = request.param < 100, request.param == 90
    return found


def test_a_linear_layer_is_right_for_every_block(gpu):
    for scheme, found in gpu.linear.items():
        rounded = gpu.rounds and scheme.rotation
        assert 0.005 < found < 0.015 if rounded else found < 0.005, scheme


def test_cutlass_multiplies_rotated_int8_on_hopper_alone(gpu):
    for scheme, found in gpu.cutlass.items():
        taken = gpu.hopper and scheme.bits == 8 and scheme.rotation
        assert 0.005 < found < 0.015 if taken else found is None, scheme
    assert gpu.skipped is None


def test_the_compiler_takes_a_wide_blocks_first_step(gpu):
    assert gpu.compiled[0] == "humming"
    assert gpu.compiled[1] < 0.015


def test_that_step_joins_the_activations_kernel_and_loads_whole_vectors():
    def activated(x, signs):
        gate, value = x.chunk(2, dim=-1)
        return _mixed(functional.silu(gate) * value, signs)

    (ptx,) = inductor_host.pointwise_kernels(activated, 2 * 12288, (2, 1))
    # A thread has 8 outputs, each from both halves of the gate and of the value.
    assert len(re.findall(r"ld\.global\S*\.v4\.b32", ptx)) == 4
    assert not re.search(r"(rem|div)\.[su]64", ptx)


def test_large_inputs_do_not_overflow_float16(gpu):
    assert max(gpu.huge) < 0.015


def test_stored_w4a8_experts_keep_their_codes(gpu):
    assert gpu.stored[0] < (0.025 if gpu.rounds else 0.008)
    assert gpu.stored[1] == 4


def test_other_experts_are_rounded_to_what_the_setting_asks(gpu):
    assert (gpu.int8[1], gpu.int4[1]) == (8, 4)
    assert gpu.int8[0] < 0.035
    assert gpu.int4[0] < 0.25  # Each of three matrices loses a ninth.


def test_the_check_passes_one_ranks_share_and_stops_a_wrong_kernel(gpu):
    assert gpu.share is None
    assert "Humming kernel failed its check for the experts of mlp.experts" in gpu.broken
    assert gpu.broken.endswith("start again with EXT_ASCEND_SKIP_KERNELS='humming'")


def test_what_humming_cannot_serve_goes_to_vllms_other_kernels(gpu):
    assert gpu.others == ["VllmExpertsMethod"] * 3
    assert "needs Humming on a GPU, but --enable-lora is on" in gpu.int4_with_lora
