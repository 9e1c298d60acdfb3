"""Every scheme against vLLM's real selectors, posing as three GPUs. No CUDA kernel runs."""

import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.kernels.cases import CPU, random_weight
from tests.support import gpu_double
from tests.support.engine import in_process
from vllm_ext_ascend.kernels import Matmul
from vllm_ext_ascend.kernels.check import check
from vllm_ext_ascend.kernels.cuda.vllm_kernel import Vllm, without_an_engine
from vllm_ext_ascend.kernels.rotating import fitted
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.planning.stock import missing_kernel
from vllm_ext_ascend.weights.layout import Role, StoredModule
from vllm_ext_ascend.weights.scheme import BITS, FP8, GROUPS, W4A8, W8A8, Scheme

HALF = torch.bfloat16
INTEGERS = [Scheme(*each) for each in itertools.product(BITS, (None, *GROUPS), (False, True))]
ROTATED = [replace(scheme, rotation=64) for scheme in (W8A8, W4A8)]
LINEAR = [*INTEGERS, FP8, W8A8, *ROTATED]
EXPERTS = [*LINEAR, Scheme(8, 128, floating=True), Scheme(4, 16, floating=True)]
# Rows and columns: whole tiles, rows that fill none, and a single group of 128.
SHAPES = [(256, 256), (200, 384), (128, 128)]
# The hidden size and the experts' own. Marlin needs a multiple of 128 for the first.
EXPERT_SHAPES = [(256, 128), (192, 64)]
# A group as wide as a matrix is read as one scale a row, and a short last group as a narrower one.
UNLIKE = [
    (Scheme(4, 64, True), Scheme(4, None, True)),
    (Scheme(4, 128), Scheme(4)),
    (Scheme(4, 128), Scheme(4, 32)),
    (Scheme(8), Scheme(8, 32)),
]


def error(got, expected):
    return float((got.double() - expected).norm() / expected.norm())


def linear(scheme, rows, columns):
    """Return the kernel's name, its error, and its bytes as a share of the weight's."""
    weight, dense = random_weight(scheme, rows, columns)
    matmul, x = Matmul.of(weight, HALF), torch.randn(3, columns).to(HALF)
    kind = fitted(Vllm, matmul)
    assert not kind.refusal(matmul)
    kernel = kind(matmul, CPU)
    operands = kernel.prepare(weight)
    stored = sum(t.nbytes for t in (weight.codes, weight.scales, weight.zeros) if t is not None)
    return SimpleNamespace(
        kernel=kernel.label.rpartition(" ")[2].removesuffix("LinearKernel"),
        error=error(kernel.apply(x, operands, None), x.double() @ dense.T),
        share=sum(tensor.nbytes for tensor in operands) / stored,
    )


def errors_with_and_without_the_lowest_code():
    """Layers of one shape share a kernel. Humming takes groups of 16 on every GPU."""
    (full, _), x = random_weight(Scheme(8, 16), 128, 128), torch.randn(3, 128).to(HALF)
    weights = [full, replace(full, codes=full.codes.clamp(min=-127)), full]
    kernel = Vllm(Matmul.of(full, HALF), CPU)
    prepared = [kernel.prepare(weight) for weight in weights]
    dense = [w.codes.double() * w.scales.double().repeat_interleave(16, 1) for w in weights]
    pairs = zip(prepared, dense, strict=True)
    return [error(kernel.apply(x, held, None), x.double() @ values.T) for held, values in pairs]


def fault_at_four_rows(scheme):
    """As a gated delta net's gates may have."""
    matmul = Matmul(scheme, 4, 128, HALF, HALF)
    return None if Vllm.refusal(matmul) else check(Vllm(matmul, CPU)).problem


def moe_config(hidden, inner):
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    return config.FusedMoEConfig(
        **dict.fromkeys(("num_experts", "num_local_experts", "num_logical_experts"), 2),
        experts_per_token=2,
        hidden_dim=hidden,
        intermediate_size=inner,
        activation=MoEActivation.SILU,
        device="cpu",
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=HALF,
        routing_method=config.RoutingMethodType.Renormalize,
    )


def projections(scheme, hidden, inner, down=None):
    shapes = {
        "gate_proj": (inner, hidden),
        "up_proj": (inner, hidden),
        "down_proj": (hidden, inner),
    }
    leaves = {"codes": Role.CODES, "scales": Role.SCALES}
    leaves |= {"zeros": Role.ZEROS} if scheme.zero_points else {}
    schemes = dict.fromkeys(shapes, scheme) | {"down_proj": down or scheme}
    return {
        name: StoredModule(f"mlp.experts.0.{name}", schemes[name], *shape, "BF16", False, leaves)
        for name, shape in shapes.items()
    }


def experts(scheme, hidden, inner, down=None):
    """Return vLLM's backend, and the error of the tensors that it is handed."""
    from vllm_ext_ascend.layers.experts import cuda, weights

    layer, dense = torch.nn.Module(), {}
    layer.params_dtype, moe = HALF, moe_config(hidden, inner)
    for prefix, shape in {"w13_": (2 * inner, hidden), "w2_": (hidden, inner)}.items():
        weight, dense[prefix] = random_weight((prefix == "w2_" and down) or scheme, 2, *shape)
        for leaf in ("codes", "scales", "zeros"):
            if (tensor := getattr(weight, leaf)) is not None:
                layer.register_parameter(prefix + leaf, torch.nn.Parameter(tensor, False))
    options = Options("cuda", rotates_experts=False)
    held = weights.ExpertWeights(None, projections(scheme, hidden, inner, down), options, "")
    held._dtype, method = HALF, cuda.VllmExpertsMethod(held, moe)
    upstream = cuda.upstream.CompressedTensorsWNA16MoEMethod
    with mock.patch.object(upstream, "process_weights_after_loading"):
        method.hand_over(layer, {prefix: held.loaded(layer, prefix) for prefix in dense})
    errors = [error(decoded(layer, prefix, method.num_bits), dense[prefix]) for prefix in dense]
    return SimpleNamespace(kernel=method.wna16_backend.name, error=max(errors))


def decoded(layer, prefix, bits):
    codes = gpu_double.unpack(getattr(layer, f"{prefix}weight_packed"), bits)
    scales = getattr(layer, f"{prefix}weight_scale").double()
    zeros = getattr(layer, f"{prefix}weight_zero_point", None)
    offset = 2 ** (bits - 1) if zeros is None else gpu_double.unpack(zeros.mT, bits).mT[..., None]
    return ((codes.unflatten(-1, (scales.shape[-1], -1)) - offset) * scales[..., None]).flatten(-2)


def stock_takes_experts(scheme, hidden, inner):
    from compressed_tensors.quantization import QuantizationArgs

    from vllm_ext_ascend.layers.experts.cuda import upstream

    arguments = QuantizationArgs(
        num_bits=scheme.bits,
        symmetric=not scheme.zero_points,
        strategy="group" if scheme.group else "channel",
        group_size=scheme.group,
    )
    try:
        upstream.CompressedTensorsWNA16MoEMethod(arguments, None, moe_config(hidden, inner))
    except (AssertionError, NotImplementedError):
        return False
    return True


def stock_takes_w8a8():
    with mock.patch("vllm_ext_ascend.kernels.cuda.vllm_kernel._w8a8", return_value=True):
        try:
            return linear(W8A8, 128, 128).error < 0.02
        except RuntimeError:
            return False


def draft_kernel():
    from vllm_ext_ascend.draft import head

    table = torch.randn(300, 256)
    share = SimpleNamespace(count=300, width=256, device=CPU, dtype=HALF, read=table.__getitem__)
    with mock.patch.object(head.kernels, "select", Vllm):
        return head.Int4Rows(share).kernel.label.removesuffix("LinearKernel")


def fitting(schemes, shapes):
    pairs = itertools.product(schemes, shapes)
    return [(s, *shape) for s, shape in pairs if not any(n % (s.group or 1) for n in shape)]


def survey(capability):
    from vllm.config import get_current_vllm_config

    with without_an_engine(HALF):
        model = get_current_vllm_config().model_config
        model.quantization = model.quantization_config = None
        gpu_double.pose_as(capability)
        return SimpleNamespace(
            linear={(s, *shape): linear(s, *shape) for s in LINEAR for shape in SHAPES},
            experts={case: experts(*case) for case in fitting(EXPERTS, EXPERT_SHAPES)},
            unlike=[experts(up, 256, 64, down) for up, down in UNLIKE],
            stock={case: stock_takes_experts(*case) for case in fitting(INTEGERS, EXPERT_SHAPES)},
            stock_w8a8=stock_takes_w8a8(),
            recoded=errors_with_and_without_the_lowest_code(),
            draft=draft_kernel(),
            narrow=[fault_at_four_rows(scheme) for scheme in (FP8, Scheme(4, 16), Scheme(4, 32))],
        )


@pytest.fixture(scope="module", params=[80, 90, 100])
def gpu(request):
    found = in_process(survey, request.param)
    found.capability = request.param
    found.device = Device("cuda", humming=True, capability=divmod(request.param, 10))
    return found


def test_every_linear_layer_gets_a_kernel_that_answers_rightly(gpu):
    for case, found in gpu.linear.items():
        rounded = found.kernel == "CutlassInt8"
        assert found.error < (0.015 if rounded else 0.006), case


def test_a_weight_that_humming_recodes_leaves_its_neighbours_right(gpu):
    assert max(gpu.recoded) < 0.006


def test_no_layer_goes_to_a_kernel_that_refuses_its_shape(gpu):
    assert gpu.narrow == [None] * 3


def test_no_weight_is_held_twice(gpu):
    """Humming pads a matrix to a multiple of 256 rows, and the others to one of 128."""
    for (scheme, rows, _), found in gpu.linear.items():
        assert rows % (256 if "Humming" in found.kernel else 128) or found.share < 1.05, scheme


def test_the_fast_kernels_are_the_ones_selected(gpu):
    kernel = {scheme: gpu.linear[scheme, 256, 256].kernel for scheme in LINEAR}
    best = "Machete" if gpu.capability == 90 else "Marlin"
    assert kernel[Scheme(4, 128)] == kernel[Scheme(8)] == kernel[ROTATED[1]] == gpu.draft == best
    assert kernel[Scheme(4, 16)] == "Humming"
    assert kernel[W8A8] == ("Marlin" if gpu.capability == 100 else "CutlassInt8")


def test_all_experts_get_a_backend_that_keeps_them_compressed(gpu):
    for (scheme, *shape), found in gpu.experts.items():
        rounded = scheme.floating or scheme.rotation or (scheme.bits == 8 and scheme.zero_points)
        assert found.error < (0.02 if rounded else 1e-9), (scheme, shape)
        assert found.kernel != "EMULATION", (scheme, shape)


def test_experts_whose_matrices_have_different_groups_stay_exact(gpu):
    assert [found.error < 1e-9 for found in gpu.unlike] == [True] * len(UNLIKE)


def test_serve_steps_in_exactly_where_stock_would_stop(gpu):
    missing = functools.partial(missing_kernel, "compressed-tensors", device=gpu.device)
    for case, taken in gpu.stock.items():
        assert (missing(projections(*case).values()) is None) == taken, case
    module = replace(projections(W8A8, 128, 128)["up_proj"], name="mlp.up_proj")
    assert (missing([module]) is None) == gpu.stock_w8a8 == (gpu.capability < 100)
