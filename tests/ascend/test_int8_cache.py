"""`"cache": "int8"` through vllm-ascend's engine, against Transformers with an exact cache."""

import contextlib
import io
import json

import pytest
import torch
import transformers

from tests.ascend.checks import assert_graphs_ran, case, on_devices
from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import gpu_engine, models, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import EngineError, in_process, run_engine
from vllm_ext_ascend.cache import batches
from vllm_ext_ascend.cli import main

INT8 = {"hf_overrides": {"ext_ascend": {"cache": "int8"}}}
SHARED = [5 + 37 * i % 290 for i in range(140)]
# With 64 tokens a step, these come in pieces, beside decoding, and two share a cached block.
PROMPTS = [SHARED[:2], [*SHARED, 8, 9], SHARED[30:100], [*SHARED, *range(20, 45)], SHARED[9:29]]
IN_PIECES = {"max_model_len": 192, "max_num_batched_tokens": 64, "enable_prefix_caching": True}
CLOSE = 0.12  # Eight bits lose about as much as BF16 does.


def save(folder, seed=0, gain=1, **changes):
    """Keys and values have channels of very different sizes, and offsets, as real ones do."""
    sizes = models.SMALL | {"head_dim": 128, "attention_bias": True} | changes
    models.save(transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes), folder, seed)
    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        for layer in model.model.layers:
            attention = layer.self_attn
            attention.v_proj.bias += 2
            attention.v_proj.weight *= gain
            attention.o_proj.weight /= gain
            attention.o_proj.bias -= 2 * attention.o_proj.weight.sum(1)
            attention.k_proj.weight[::16] *= 4
            attention.q_proj.weight[::16] /= 4
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save(tmp_path_factory.mktemp("dense"))


def cache_of(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    caches = [layer.kv_cache for layer in layers if hasattr(layer, "num_kv_heads")]
    tokens = (
        worker.vllm_config.cache_config.block_size * worker.model_runner.kv_cache_config.num_blocks
    )
    return {each[0].element_size() for each in caches}, tokens


def decode_and_count(llm):
    return decode(llm, PROMPTS, steps=6), llm.collective_rpc(cache_of)[0]


@pytest.mark.parametrize(
    ("on", "options"),
    [
        case("A2", dtype="bfloat16", graphs=True),
        case("A3", dtype="float16", tensor_parallel_size=2),
        case("A2", dtype="bfloat16", pipeline_parallel_size=2),  # Stock 0.30 fails on these pieces.
        *on_devices(dtype="bfloat16", graphs=True),
    ],
)
def test_twice_the_tokens_and_the_same_answers(dense, on, options):
    gpu_engine.needs_a_real_one(on, "a CPU's attention has no int8 cache")
    decoded, (sizes, tokens) = run_engine(
        decode_and_count, dense, on=on, **INT8, **IN_PIECES, **options
    )
    assert_decodes_like(decoded, oracle.transformers_model(dense), CLOSE)
    assert_graphs_ran(decoded, on, options)
    ranks = options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1)
    in_16_bits = 2**26 * ranks // (2 * 2 * 2 * 128 * 2)
    assert sizes == {1}
    assert tokens >= 1.9 * in_16_bits


def reload(llm, folder):
    before = decode(llm, PROMPTS)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    return before, decode(llm, PROMPTS), scales(llm)


def scales(llm):
    def of_layers(model):
        return [x.impl.coding.scales[1].tolist() for x in model.modules() if hasattr(x, "impl")]

    return llm.apply_model(of_layers)


def test_a_reload_renews_the_scales_and_a_restart_repeats_them(tmp_path):
    """The second model's values are far larger, and would clip. Its cached prefix is no more."""
    old, new = save(tmp_path / "old", head_dim=64), save(tmp_path / "new", 1, 8, head_dim=64)
    options = INT8 | IN_PIECES | {"additional_config": {"weight_nz_mode": 0}}
    before, after, renewed = run_engine(reload, old, new, on="A2", **options)
    assert_decodes_like(before, oracle.transformers_model(old), CLOSE)
    assert_decodes_like(after, oracle.transformers_model(new), CLOSE)
    assert run_engine(scales, new, on="A2", **options) == renewed


def compare(folder, corpus):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["compare", *map(str, (folder, folder, corpus)), "--cache", "int8", "--json"])
    return json.loads(printed.getvalue())


def test_compare_reads_the_cache(dense, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("The quick brown fox jumps over a dog. " * 4)
    result = in_process(compare, dense, corpus, on="A2")
    assert result["positions"] > 100
    assert 1e-5 < result["kl"] < 1e-3


def test_a_draft_sees_only_the_tokens_before_it():
    """Two requests have drafts, and a prompt follows. No group of prompts is over 100 tokens."""
    batch = batches.Rows([3, 4, 44], [10, 7, 90], torch.tensor([[5], [6], [7]]))
    short, rows = batches.by_token(batch, 16)
    assert (short, *rows[:2]) == (2, [1, 2, 3, 4], [8, 9, 10, 7])
    assert rows.block_tables.tolist() == [[5], [5], [5], [6]]
    groups = batches.prompt_groups([1, 60, 40, 30, 100], 1, 100)
    assert list(groups) == [slice(1, 3), slice(3, 4), slice(4, 5)]


def speculate(llm):
    decoded = decode(llm, [checks.PROMPTS[i] for i in (0, 2, 3, 1, 4)], steps=10)
    return decoded, checks.acceptance(llm), llm.collective_rpc(cache_of)[0][0]


def test_a_hybrid_model_with_drafts_in_graphs(checkpoint):
    folder = checkpoint("qwen3_next")
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    options = {"max_num_seqs": 4, "max_model_len": 48, "disable_log_stats": False, "graphs": True}
    decoded, acceptance, sizes = run_engine(
        speculate, folder, on="A2", speculative_config=drafts, **INT8, **options
    )
    assert_decodes_like(decoded, Reference(folder).target, CLOSE)
    assert_graphs_ran(decoded, "A2", options)
    assert 0.2 < acceptance < 0.95
    assert sizes == {1}


@pytest.mark.parametrize(
    ("on", "write", "options", "cause"),
    [
        ("cpu", models.llama, {}, "only an Ascend A2 or A3 and NVIDIA"),
        ("A2", models.gemma2, {"dtype": "bfloat16"}, "does not take a sliding window"),
        ("A2", models.deepseek_v3, {}, "latent or sparse attention"),
        ("A2", models.llama, {"kv_cache_dtype": "float16"}, "asks for float16"),
        ("A2", models.llama, {"runner": "pooling"}, "a pooling model"),
    ],
)
def test_what_has_no_int8_attention_is_refused(tmp_path, on, write, options, cause):
    write(tmp_path)
    with pytest.raises(EngineError, match=cause):
        run_engine(decode, tmp_path, on=on, **INT8, **options)
