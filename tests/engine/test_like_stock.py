"""With nothing asked of the plugin, what stock vLLM loads gives the same answers, to the bit."""

import importlib
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import models, mtp_models
from tests.support.decoding import decode
from tests.support.engine import PROMPTS, WITHOUT_PLUGIN, in_process, run_engine
from vllm_ext_ascend.quantizer.convert import quantize

SHORT = PROMPTS[:2]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
BF16 = {"dtype": "bfloat16"}
SMALL_STEPS = {"max_num_batched_tokens": 32, "max_model_len": 32}


class Double(str):
    """A load format of `loader_double`, which is registered in the process that unpickles it."""

    def __reduce__(self):
        return register_doubles, (str(self),)


def register_doubles(name):
    importlib.import_module("tests.support.loader_double")
    return name


def hybrid(folder):
    mtp_models.qwen3_next(folder, 0.25)


def attentive(folder, **changes):
    """Qwen3-Next without the gated delta net, which is slow on the double."""
    mtp_models.qwen3_next(folder, 0.25, layer_types=["full_attention"] * 2, **changes)


def fused_on_disk(folder):
    """The drafter's experts are stacked, its attention is one matrix, and it has spare tensors."""

    def fuse(tensors):
        layer = "mtp.layers.0"

        def take(*names):
            return torch.cat([tensors.pop(f"{layer}.{name}_proj.weight") for name in names])

        experts = [f"mlp.experts.{index}" for index in range(4)]
        gates_and_ups = [take(f"{expert}.gate", f"{expert}.up") for expert in experts]
        tensors[f"{layer}.mlp.experts.gate_up_proj"] = torch.stack(gates_and_ups)
        tensors[f"{layer}.mlp.experts.down_proj"] = torch.stack(
            [take(f"{e}.down") for e in experts]
        )
        tensors[f"{layer}.self_attn.qkv_proj.weight"] = take(*(f"self_attn.{p}" for p in "qkv"))
        tensors[f"{layer}.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
        tensors["mtp.fc.bias"] = torch.zeros(128).bfloat16()

    attentive(folder)
    models.edit_tensors(folder, fuse)


def with_biases(folder):
    def add(tensors):
        for name in [name for name in tensors if re.search(r"\.[qkv]_proj", name)]:
            tensors[name.replace("weight", "bias")] = torch.randn(len(tensors[name])).bfloat16()

    attentive(folder)
    models.edit_tensors(folder, add)
    models.edit_config(folder, qkv_bias=True)


def model_slim(folder):
    """The vendor's own format, here with every tensor left in floats."""
    attentive(folder)
    kinds = dict.fromkeys(load_file(folder / "model.safetensors"), "FLOAT")
    (folder / "quant_model_description.json").write_text(json.dumps(kinds))


def compressed_tensors(folder):
    """Stock's int4 kernel for a CPU needs AVX-512, and its int8 one saturates without VNNI."""
    flags = torch.cpu.get_capabilities()
    if flags.get("avx2") and not (flags.get("avx512_f") or flags.get("avx_vnni")):
        pytest.skip("stock vLLM serves no compressed-tensors scheme rightly on this CPU")
    scheme = "w4a16" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "w8a8"
    models.untied_llama(folder.with_name("dense"))
    quantize(str(folder.with_name("dense")), folder, scheme=scheme)


def beside_a_draft_vocabulary(folder):
    hybrid(folder)
    save_file({"token_ids": torch.arange(3)}, folder / "draft.safetensors")
    shards = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def answers(llm):
    """The target's log-probabilities, the vendor's operators behind them, and the drafter's."""
    torch.cpu._init_amx()  # Or stock dies on a Xeon, with a model so small.
    decoded = decode(llm, SHORT, steps=3)
    drafts = llm.llm_engine.vllm_config.speculative_config and checks.first_draft(llm).logits
    return {
        "logprobs": torch.cat(decoded.logprobs).tolist(),
        "operators": decoded.activity and decoded.activity["calls"],
        "drafts": None if drafts is None else drafts.tolist(),
    }


TABLE = {
    "llama": ("cpu", models.llama, {}),
    "compressed-tensors": ("cpu", compressed_tensors, BF16),
    "MTP, another file in the folder": ("cpu", beside_a_draft_vocabulary, MTP | BF16),
    "MTP, fused on disk": ("cpu", fused_on_disk, MTP),
    "MTP, biases, a peer's weights": ("cpu", with_biases, MTP | {"load_format": Double("peer")}),
    "latent attention": ("A2", models.deepseek_v3, {}),
    "MTP, ModelSlim": ("A2", model_slim, MTP | {"quantization": "ascend"}),
    "MTP, a peer's weights": ("A2", attentive, MTP | {"load_format": Double("peer")}),
    "Qwen3-Next on the 950": ("950", attentive, {}),
    "Qwen3-Next on the 310P": ("310P", attentive, {}),
    "Qwen3-Next, graphs": ("A2", attentive, {"graphs": True}),
}


MARKS = {"compressed-tensors": pytest.mark.v0_30}  # Stock's kernel for it has no stand-in.


@pytest.mark.parametrize(
    ("on", "make", "options"),
    [pytest.param(*row, id=name, marks=MARKS.get(name, ())) for name, row in TABLE.items()],
)
def test_same_answers(tmp_path, on, make, options):
    make(tmp_path / "model")
    ours, stock = (
        run_engine(answers, tmp_path / "model", on=on, env=env, **SMALL_STEPS | options)
        for env in ({}, WITHOUT_PLUGIN | {"VLLM_CPU_INT4_W4A8": "0"})  # As a repair sets for AMX.
    )
    assert ours == stock


def additions_in_a_norm(model):
    hidden = torch.ones(2, 128, dtype=torch.float16)
    with torch.no_grad(), torch.profiler.profile() as profile:
        model.model.norm(hidden, hidden.clone())
    return sum(event.name == "aten::add" and not event.cpu_parent for event in profile.events())


def halve_norms(worker):
    named = worker.model_runner.get_model().named_parameters()
    weights = [(name, weight.detach() / 2) for name, weight in named if "layernorm" in name]
    with torch.no_grad():
        worker.reload_weights(weights_iterator=iter(weights), is_checkpoint_format=False)


def answer_and_update(llm):
    first, weight = answers(llm), llm.apply_model(lambda model: model.model.norm.weight.tolist())
    llm.collective_rpc(halve_norms)
    return first, answers(llm), weight, llm.apply_model(additions_in_a_norm)[0]


def test_folded_norms_follow_a_saved_state_and_an_update(tmp_path):
    source, state = tmp_path / "source", tmp_path / "state"
    attentive(source)
    shutil.copytree(source, state, ignore=shutil.ignore_patterns("*.safetensors"))
    options, env = {"on": "A2", **SMALL_STEPS}, WITHOUT_PLUGIN | {"STATE_FOLDER": str(state)}
    *stock, additions = run_engine(
        answer_and_update, source, env=env, load_format=Double("saving"), **options
    )
    *ours, fewer = run_engine(answer_and_update, state, load_format="sharded_state", **options)
    assert ours == stock
    assert ours[0] != ours[1]
    assert (additions, fewer) == (1, 0)


def test_longcat_drafts_from_a_peers_weights(tmp_path):
    """Stock cannot build it on Ascend, whose proposer hands over the head in a way of its own."""
    mtp_models.longcat(tmp_path, 0.25)
    options = SMALL_STEPS | MTP | {"load_format": Double("peer")}
    draft = run_engine(checks.first_draft, tmp_path, on="A2", **options)
    checks.assert_right_draft(draft, Reference(tmp_path))


def refusals(folders):
    from vllm.engine.arg_utils import EngineArgs

    compact = {"hf_overrides": {"ext_ascend": {"labels": True}}}
    for load_format in ("netloader", "rfork", "tensorizer", "ipc_cache", "sharded_state"):
        for folder, options in zip(folders, (compact, {}), strict=True):
            arguments = EngineArgs(str(folder), load_format=load_format, **options)
            with pytest.raises(ValueError, match=f"cannot work with --load-format {load_format}"):
                arguments.create_engine_config()


def test_features_refuse_a_loader_that_would_drop_them(tiny):
    in_process(refusals, [tiny("llama"), tiny("llama", quantized=True)], on="A2")
