"""fp8_int4 checkpoints, against Transformers on the decoded weights."""

import random
import shutil
import sys
from unittest import mock

import pytest
import torch
from scipy.linalg import hadamard
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ascend.checks import (
    EXACT,
    NO_HOOK,
    TOLERANCE,
    assert_graphs_ran,
    case,
    methods,
    obey_graph_rules,
    on_devices,
)
from tests.support import ascend, models, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import EngineError, in_process, resident_tensors, run_engine, with_engine
from vllm_ext_ascend.cli import main

INT8_TOLERANCE = 0.2  # Weights and inputs are both rounded.
# Latent attention rounds to float16 at more steps than plain attention does.
LATENT_TOLERANCE = 0.03
QKV, GATE_UP = "model.layers.0.self_attn.qkv_proj", "model.layers.0.mlp.gate_up_proj"
FUSED = {QKV: "qkv", GATE_UP: ("gate", "up")}
INPUTS = torch.randn(5, 128, generator=torch.Generator().manual_seed(0)).half()
MATMULS = {"npu_weight_quant_batchmatmul", "npu_grouped_matmul", "npu_quant_matmul"}


def quantized(source, folder, *flags):
    main(
        [
            "quantize",
            str(source),
            "-o",
            str(folder),
            "--scheme",
            "fp8_int4",
            "--no-calibrate",
            *flags,
        ]
    )
    return folder


def held(tensors, layer):
    """Return the bytes of a layer's tensors."""
    kinds = [kind for name, kind in tensors.items() if name.startswith(f"{layer}.")]
    return sum(torch.Size(shape).numel() * getattr(torch, t[6:]).itemsize for t, shape in kinds)


def decode_and_look(llm):
    obey_graph_rules(llm)
    return decode(llm), llm.apply_model(methods)[0], llm.apply_model(resident_tensors)[0]


@pytest.mark.parametrize(
    ("on", "dtype", "options"),
    [
        case("A2", "bfloat16"),
        case("A2", "float16", graphs=True),
        case("A2", "float16", tensor_parallel_size=2, graphs=True),
        case("A3", "float16"),
        case("950", "bfloat16"),
        case("950", "float16", graphs=True),
        case("310P", "float16"),
        case("310P", "float16", graphs=True),
        *on_devices("float16"),
        *on_devices("float16", graphs=True),
    ],
)
def test_it_decodes_exactly_and_stays_compressed(llama, capsys, on, dtype, options):
    decoded, layers, tensors = run_engine(
        decode_and_look, llama, on=on, dtype=dtype, env=EXACT, **options
    )
    assert_decodes_like(decoded, oracle.transformers_model(llama), TOLERANCE[dtype])
    assert_graphs_ran(decoded, on, options)
    assert "failed its check" not in capsys.readouterr().out
    ours = [name for name, (_, method) in layers.items() if method == "ours"]
    assert len(ours) == 10
    stored = sum(tensor.nbytes for tensor in oracle.stored_tensors(llama).values())
    ranks = options.get("tensor_parallel_size", 1)
    if on != "cuda":  # Its kernels pad such small matrices. tests/cuda measures larger ones.
        assert sum(held(tensors, name) for name in ours) <= 1.1 * stored / ranks
        assert all(layers[name][0].startswith("Ascend") for name in ours)
    if on in ascend.CHIPS:
        assert bool(MATMULS & set(decoded.activity["calls"])) == (on != "310P")


@pytest.mark.parametrize(("on", "options"), [case("950"), case("A2", graphs=True), *on_devices()])
def test_latent_attention_and_dense_experts(tiny, on, options):
    folder = tiny("deepseek_v3", quantized=True)
    decoded = run_engine(decode, folder, on=on, env=EXACT | NO_HOOK, **options)
    assert_decodes_like(decoded, oracle.transformers_model(folder), LATENT_TOLERANCE)
    assert_graphs_ran(decoded, on, options)


class Fills(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        if "fill_" in function.name():
            self.dtypes.add(args[0].dtype)
        return function(*args, **kwargs or {})


def filled_dtypes(folder):
    with Fills() as fills:
        with_engine(repr, folder, on="310P")
    return fills.dtypes


def test_the_310p_fills_no_bfloat16_as_it_loads(llama):
    dtypes = in_process(filled_dtypes, llama, on="310P")
    assert dtypes
    assert torch.bfloat16 not in dtypes


def first_ranks_methods(llm):
    return llm.apply_model(methods)[0]


@pytest.mark.parametrize(("on", "suffix"), [("A2", ""), ("310P", "310")])
def test_kept_layers_have_ascends_own_methods(tiny, tmp_path, on, suffix):
    folders = tiny("qwen3_next"), quantized(tiny("qwen3_next"), tmp_path / "m", "--keep", "o_proj")
    dense, ours = (run_engine(first_ranks_methods, folder, on=on) for folder in folders)
    kept = {name: kinds for name, kinds in ours.items() if kinds[1] != "ours"}
    assert kept.items() < dense.items()
    assert kept["model.layers.1.self_attn.o_proj"][1] == "AscendUnquantizedLinearMethod"
    assert f"AscendUnquantizedFusedMoEMethod{suffix}" in {method for _, method in kept.values()}


def decode_and_hash(llm):
    config = llm.llm_engine.vllm_config
    key = (
        config.compute_hash() if hasattr(config, "compute_hash") else repr(config.compile_factors())
    )
    return *decode_and_look(llm), key


def products(model):
    """Before 0.35, a layer returns a bias too."""
    outputs = {name: model.get_submodule(name)(INPUTS) for name in FUSED}
    return {name: out[0] if isinstance(out, tuple) else out for name, out in outputs.items()}


def decode_and_multiply(llm):
    return decode(llm), llm.apply_model(products)[0]


def as_w8a8(x, weight):
    """Both sides are turned by Hadamard's matrix with the first signs, and rounded row by row."""
    flips = random.Random(1).getrandbits(128)
    signs = torch.tensor([1.0 - 2 * (flips >> row & 1) for row in range(128)])
    turn = signs[:, None] * torch.tensor(hadamard(128)).float()

    def rounded(rows):
        steps = rows.abs().amax(1, keepdim=True) / 127
        return (rows / steps).round() * steps

    return rounded((x.float() @ turn / 16).half().float()) @ rounded(weight @ turn / 8).T


def assert_simulated(outcome, folder):
    """Rounding decorrelates over a whole model, so each layer is compared alone, and tightly."""
    (decoded, found), tensors = outcome, oracle.decoded_tensors(folder)
    assert_decodes_like(decoded, oracle.transformers_model(folder), INT8_TOLERANCE)
    for name, parts in FUSED.items():
        weight, bias = (
            torch.cat([tensors[f"{name.rpartition('.')[0]}.{part}_proj.{leaf}"] for part in parts])
            for leaf in ("weight", "bias")
        )
        expected = as_w8a8(INPUTS, weight) + bias
        assert (found[name] - expected).norm() < 1e-3 * expected.norm()


def test_each_int8_setting(llama):
    hashes, model = {}, oracle.transformers_model(llama)
    for choice, int8 in {
        "none": [],
        "": [QKV, GATE_UP],
        "fp8": [QKV],
        "all": [QKV, GATE_UP],
    }.items():
        env = {"EXT_ASCEND_INT8": choice} if choice else {}
        decoded, _, tensors, hashes[choice] = run_engine(decode_and_hash, llama, on="A2", env=env)
        assert_decodes_like(decoded, model, INT8_TOLERANCE)
        found = {name.rpartition(".")[0] for name, (t, _) in tensors.items() if t == "torch.int8"}
        assert found & {QKV, GATE_UP} == set(int8), choice
    assert len({hashes[choice] for choice in ("none", "fp8", "all")}) == 3, "for the compile cache"


def test_the_default_is_a_simulated_w8a8(llama):
    assert_simulated(run_engine(decode_and_multiply, llama, on="A2"), llama)


def decode_with_broken_matmuls(folder):
    for name in MATMULS:
        setattr(sys.modules["torch_npu"], name, mock.Mock(side_effect=RuntimeError("error 561000")))
    return with_engine(decode, folder, on="A2")


def test_broken_kernels_leave_the_model_right(llama, capsys):
    decoded = in_process(decode_with_broken_matmuls, llama, on="A2")
    assert_decodes_like(decoded, oracle.transformers_model(llama), INT8_TOLERANCE)
    assert "RuntimeError: error 561000" in capsys.readouterr().out


def reload_and_decode(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    return decode_and_multiply(llm)


def test_int8_takes_new_weights(tiny, tmp_path):
    models.llama(tmp_path / "dense", seed=1)
    other = quantized(tmp_path / "dense", tmp_path / "other")
    folder, env = tiny("llama", quantized=True), {"EXT_ASCEND_INT8": "all"}
    assert_simulated(run_engine(reload_and_decode, folder, other, on="A2", env=env), other)


@pytest.mark.parametrize(
    ("on", "message"), [("310P", "needs an Ascend A2"), ("cpu", "is for Ascend NPUs only")]
)
def test_int8_is_refused_where_it_has_no_kernel(llama, on, message):
    with pytest.raises(EngineError, match=f"EXT_ASCEND_INT8 {message}"):
        run_engine(repr, llama, on=on, env={"EXT_ASCEND_INT8": "fp8"})


def test_a_quantized_latent_projection(tiny, tmp_path):
    def to_fp8(tensors):
        for name in [name for name in tensors if "kv_b_proj" in name]:
            tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.full((len(tensors[name]), 1), 1 / 64).bfloat16()

    folder = shutil.copytree(tiny("deepseek_v3", quantized=True), tmp_path / "model")
    models.edit_tensors(folder, to_fp8)
    decoded = run_engine(decode, folder, on="A2", env=EXACT)
    assert_decodes_like(decoded, oracle.transformers_model(folder), LATENT_TOLERANCE)
