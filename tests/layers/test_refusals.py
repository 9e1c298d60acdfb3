"""A checkpoint that cannot be served stops start-up with one line that names the cause."""

import json
import shutil

import pytest
import torch

from tests.layers.test_experts import EXPERTS
from tests.layers.test_layouts import CT
from tests.support import layouts, models
from tests.support.engine import EngineError, run_engine
from tests.support.layouts import Spec
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import Checkpoint
from vllm_ext_ascend.weights.layouts import layout_of

UP = "model.layers.1.mlp.up_proj"
GROUP = ("config_groups", "group_0")
SPECS = {"awq": Spec(symmetric=False), "gptq": Spec(desc_act=True), CT: Spec(symmetric=False)}


@pytest.fixture(scope="module")
def sound(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    return {
        name: layouts.save(tiny("llama"), root / name, name, spec) for name, spec in SPECS.items()
    }


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("method", "path", "change", "message"),
    [
        ("awq", (), {"version": "gemv"}, "gemv layout, but only 4 bits in gemm"),
        ("awq", (), {"group_size": 24}, "groups of 24, but kernels take multiples of 16"),
        ("awq", (), {"group_size": 64}, r"scales is F16 \(\d, \d+\), but .* in groups of 64"),
        ("gptq", (), {"bits": 3}, "has 3 bits, but kernels take 4 or 8; use another"),
        ("gptq", (), {"bits": "4"}, "has '4' bits"),
        ("gptq", (), {"bits": 8}, "but an int8 matrix"),
        ("gptq", (), {"dynamic": {".*up": {"bits": 2}}}, "has 2 bits"),
        ("gptq", (), {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ("gptq", (), {"quant_method": "bitsandbytes"}, "method bitsandbytes.*drop --quantization"),
        (CT, (), {"transform_config": {"config_groups": {}}}, "has a transform_config"),
        (CT, (), {"sparsity_config": {"format": "sparse-24-bitmask"}}, "has a sparsity_config"),
        (CT, (*GROUP, "weights"), {"type": "float", "num_bits": 6}, "group_0 has 6-bit float"),
        (CT, (*GROUP, "weights"), {"strategy": "block"}, "the strategy block"),
        (CT, (*GROUP, "weights"), {"group_size": 8}, "group_0 has groups of 8"),
        (CT, (*GROUP, "weights"), {"actorder": "group"}, "weight_g_idx is missing"),
    ],
    ids=str,
)
def test_a_scheme_that_no_kernel_takes(sound, method, path, change, message):
    part = config = quantization_config(sound[method])
    for key in path:
        part = part[key]
    part.update(change)
    with pytest.raises(InputError, match=message) as caught:
        layout_of(config).read(Checkpoint(str(sound[method])).headers())
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("method", SPECS)
def test_any_missing_or_misshapen_tensor_is_named(sound, method):
    layout, headers = (
        layout_of(quantization_config(sound[method])),
        Checkpoint(str(sound[method])).headers(),
    )
    names = [n for n in headers if n.startswith(UP) and not n.endswith(("bias", "shape"))]
    assert len(names) >= 3
    for name in names:
        header = headers[name]
        with pytest.raises(InputError, match=f"{name} is missing"):
            layout.read({n: h for n, h in headers.items() if n != name})
        for other in (
            ("F64", header.shape),
            (header.dtype, (header.shape[0] + 8, *header.shape[1:])),
        ):
            with pytest.raises(InputError, match=rf"{UP}\.\w+ is .* needs"):
                layout.read(headers | {name: type(header)(*other)})


def drop(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def fill(name, value):
    return lambda tensors: tensors[name].fill_(value)


def refusal(folder, **options):
    with pytest.raises(EngineError) as caught:
        run_engine(repr, folder, **{"quantization": "ext_ascend"} | options)
    return caught


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop(UP), f"{UP}.qweight is missing"),
        (drop("1.mlp.down_proj"), "down_proj.* is missing"),
        (fill(f"{UP}.g_idx", 0), "g_idx does not give each group its columns"),
        (fill(f"{UP}.qzeros", 0), "qzeros holds zero points, but .* symmetric"),
        (fill(f"{UP}.scales", torch.inf), "scales holds NaN or infinity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_that_shows_as_it_loads(sound, tmp_path, damage, message):
    folder = shutil.copytree(sound["gptq"], tmp_path / "model")
    models.edit_tensors(folder, damage)
    assert refusal(folder).match(message)


def test_a_group_that_ranks_would_split(tiny, tmp_path, capsys):
    folder = layouts.save(tiny("llama"), tmp_path / "model", CT, Spec(group=64))
    refusal(folder, tensor_parallel_size=2)
    message = "96 columns on each rank, which splits an int4 group of 64; pass a smaller --tensor"
    assert message in capsys.readouterr().out


@pytest.mark.parametrize("part", ["experts.3.", "experts.1.down_proj"])
@pytest.mark.parametrize("quantized", [EXPERTS, r".*\.o_proj"], ids=["quantized", "dense"])
def test_a_missing_expert(tiny, tmp_path, quantized, part):
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", CT, {quantized: Spec()})
    models.edit_tensors(folder, drop(part))
    assert refusal(folder).match(f"model.layers.1.mlp.{part}.* is missing")


def test_a_dense_model_takes_neither_the_flag_nor_the_setting(tiny):
    assert refusal(tiny("llama")).match("config.json has no quantization_config; drop it")
    overrides = {"ext_ascend": {"activations": "int8"}}
    error = refusal(tiny("llama"), quantization=None, hf_overrides=overrides)
    assert error.match("activations needs a quantized checkpoint")
