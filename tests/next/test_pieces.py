"""CUDA's default compiler, which cuts a model at each attention layer. It runs here on a CPU."""

import pytest

from tests.layers.test_experts import CASES
from tests.layers.test_floats import EXACT, ROUNDED
from tests.layers.test_int8_setting import INT8
from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import layouts, mtp_models, oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import PROMPTS, run_engine
from tests.support.heads import ids_of


def decode_and_count(llm, prompts, label):
    from vllm.compilation.counter import compilation_counter as counter

    decoded = decode(llm, prompts, label=label)
    drafts = llm.llm_engine.vllm_config.speculative_config and checks.acceptance(llm)
    return decoded, counter.num_piecewise_graphs_seen / counter.num_graphs_seen, drafts


@pytest.fixture
def in_pieces(tmp_path):
    def run(folder, prompts=PROMPTS[:2], label=None, **options):
        env = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
        options = {"graphs": True, "max_num_batched_tokens": 128, "env": env} | options
        decoded, pieces, acceptance = run_engine(
            decode_and_count, folder, prompts, label, **options
        )
        assert pieces >= 3
        return decoded, acceptance

    return run


def test_fp8_int4_with_a_compact_head(tiny, in_pieces):
    folder, ids = tiny("llama", quantized=True), ids_of("AB")
    settings = {"ext_ascend": {"labels": ["A", "B"]}}
    decoded, _ = in_pieces(folder, label=ids[0], hf_overrides=settings)
    assert_decodes_like(decoded, oracle.transformers_model(folder), 1e-3, ids)


def test_gptq_experts(tiny, tmp_path, in_pieces):
    folder = layouts.save(tiny("deepseek_v3"), tmp_path / "model", *CASES["gptq-int8"])
    decoded, _ = in_pieces(folder, dtype="float16", quantization="ext_ascend")
    assert_decodes_like(decoded, oracle.transformers_model(layouts.decoded(folder)), EXACT)


@pytest.mark.parametrize(("name", "options"), [("qwen3_next", INT8), ("longcat", {})])
def test_mtp(tmp_path, in_pieces, name, options):
    getattr(mtp_models, name)(folder := tmp_path / "model", 0.25)
    decoded, acceptance = in_pieces(
        folder,
        checks.PROMPTS[1:4],
        dtype=checks.DTYPES[name],
        speculative_config={"method": "mtp", "num_speculative_tokens": 2},
        disable_log_stats=False,
        **options,
    )
    assert_decodes_like(decoded, Reference(folder).target, ROUNDED if options else 1e-3)
    assert acceptance > 0.15
