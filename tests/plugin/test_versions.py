"""Other releases of vLLM, played by this one under another number or with a name changed."""

import functools
import importlib
import subprocess
import sys

import pytest
import torch

from tests.support.engine import EngineError, in_process, next_logits, run_engine, with_engine

LABELS = {"hf_overrides": {"ext_ascend": {"labels": True}}}
VERIFY = "vllm.sampling_params:SamplingParams.verify"
BUILDER = "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder.__init__"


def as_another_release(folder, options, line=None, target=None, moved_to=None):
    """vLLM is unchanged and the hook looks elsewhere, which is the same to the plugin."""
    import vllm_ext_ascend
    from vllm_ext_ascend.plugin import versions

    if line:
        versions.vllm_line = lambda: line
    if target:
        for feature in importlib.import_module("vllm_ext_ascend.plugin.features").FEATURES:
            for binding in feature.bindings:
                if binding.target == target:
                    binding.target = moved_to
    vllm_ext_ascend.register()
    return with_engine(next_logits, folder, **options)


def run(folder, options=None, **changes):
    return in_process(functools.partial(as_another_release, folder, options or {}, **changes))


@pytest.fixture(scope="module")
def stock(tiny):
    return run_engine(next_logits, tiny("llama"), env={"VLLM_PLUGINS": ""})


def test_below_the_floor_stock_models_work_after_one_warning(tiny, stock, capsys):
    assert torch.equal(run(tiny("llama"), line="0.29"), stock)
    assert capsys.readouterr().out.count("is off: it needs vLLM 0.30 or later") == 1


@pytest.mark.parametrize(("quantized", "options"), [(True, {}), (False, LABELS)])
def test_below_the_floor_features_stop(tiny, quantized, options):
    with pytest.raises(EngineError, match=r"on vLLM 0\.29; install 0\.30 or later"):
        run(tiny("llama", quantized), options, line="0.29")


def test_an_untested_release_is_tried_after_one_warning(tiny, capsys):
    logits = run(tiny("llama", True), line="0.31")
    assert capsys.readouterr().out.count("is not tested on vLLM 0.31") == 1
    assert torch.equal(logits, run_engine(next_logits, tiny("llama", True)))


def test_a_renamed_target_refuses_its_feature_and_no_other(tiny, stock):
    change = {"target": VERIFY, "moved_to": VERIFY + "_all"}
    with pytest.raises(EngineError, match=r"A compact head cannot work .* SamplingParams\.verify_"):
        run(tiny("llama"), LABELS, **change)
    assert torch.equal(run(tiny("llama"), **change), stock)


@pytest.mark.v0_30
def test_a_fix_against_wrong_answers_never_drops_out(tiny):
    with pytest.raises(EngineError, match=r"The fix for a gated delta net's first state .* gone"):
        run(tiny("qwen3_next"), target=BUILDER, moved_to=BUILDER.replace("gdn_attn", "gdn"))


def test_register_imports_neither_torch_nor_vllm():
    code = (
        "import sys, vllm_ext_ascend as p; p.register(); print({'torch', 'vllm'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
