"""What LongCat-Flash needs beyond plain decoding: its config, its loading and its embedding."""

import pytest
import torch

from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import models, mtp_models
from tests.support.engine import EngineError, next_logits
from tests.support.tokenizer import tiny_tokenizer

SHORT = checks.PROMPTS[3:6]


def generate_reload_generate(llm):
    first = checks.generate(llm, SHORT)
    llm.collective_rpc("reload_weights")
    llm.collective_rpc(reload_drafter)
    return first, checks.generate(llm, SHORT)


def reload_drafter(worker):
    from vllm.model_executor.model_loader import get_model_loader

    drafter = checks.drafter_of(worker).model
    weights = get_model_loader(worker.load_config).get_all_weights(worker.model_config, drafter)
    assert drafter.load_weights(pair for pair in weights if "norm" in pair[0])


def test_shuffled_shards_and_a_reload(copy_of):
    folder = copy_of("longcat")
    reference = Reference(folder)
    mtp_models.shuffle_shards(folder)
    for outcome in checks.run(generate_reload_generate, folder, drafts=2):
        checks.assert_right_text(outcome, reference, SHORT)
        checks.assert_right_draft(outcome.draft, reference)


def test_checkpoint_saved_by_transformers(checkpoint):
    folder = checkpoint("longcat", published=False)
    reference = Reference(folder)
    assert reference.config.get("num_hidden_layers", 4) == 4  # Transformers 5.25 leaves it out.
    outcome = checks.run(checks.generate, folder, SHORT, drafts=1)
    checks.assert_right_text(outcome, reference, SHORT)


def test_published_config_needs_no_remote_code(copy_of):
    folder = copy_of("longcat")
    reference = Reference(folder)
    (folder / "configuration_longcat_flash.py").write_text("raise SystemExit")
    remote = {"AutoConfig": "configuration_longcat_flash.LongcatFlashConfig"}
    remote["AutoModelForCausalLM"] = "modeling_longcat_flash.LongcatFlashForCausalLM"
    models.edit_config(folder, model_type=None, auto_map=remote)
    outcome = checks.run(checks.generate, folder, SHORT, drafts=1)
    checks.assert_right_text(outcome, reference, SHORT)
    checks.assert_right_draft(outcome.draft, reference)


def warm_up(worker):
    worker.model_runner.profile_run()


def warm_up_and_generate(llm):
    llm.collective_rpc(warm_up)  # An eager CPU engine skips this, and so lacks a stage's buffers.
    return checks.generate(llm, SHORT)


def test_pipeline_parallel(checkpoint):
    folder = checkpoint("longcat")
    outcome = checks.run(warm_up_and_generate, folder, pipeline_parallel_size=2)
    checks.assert_right_text(outcome, Reference(folder), SHORT)


def test_compact_head_equals_the_full_head(checkpoint):
    folder, options = checkpoint("longcat"), {"max_model_len": 128}
    full = checks.run(next_logits, folder, **options)
    compact = checks.run(next_logits, folder, settings={"labels": True}, **options)
    kept = compact[0].isfinite()
    assert kept[tiny_tokenizer().convert_tokens_to_ids(["A", "z", "0", "yes"])].all()
    assert kept.sum() < 100
    torch.testing.assert_close(compact, full.masked_fill(~kept, -torch.inf))


def describe_drafter(worker):
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    (layer,) = checks.drafter_of(worker).model.model.layers.values()
    projection = layer.eh_proj
    config = worker.model_config.hf_config
    return {
        "eh_proj": (isinstance(projection, ColumnParallelLinear), projection.gather_output),
        "config": (config.n_routed_experts, config.routed_scaling_factor),
        "attention": layer.mtp_block.self_attn.mla_attn.mla_attn.layer_name,
    }


def generate_and_describe(llm):
    return checks.generate(llm, SHORT), llm.collective_rpc(describe_drafter)[0]


def test_drafter_with_its_own_embedding(checkpoint):
    folder = checkpoint("longcat", own_embedding=True)
    outcome, facts = checks.run(generate_and_describe, folder, drafts=2)
    checks.assert_right_draft(outcome.draft, Reference(folder))
    assert facts == {
        "eh_proj": (True, True),
        "config": (6, 6.0),
        "attention": "model.layers.4.self_attn.attn",
    }


def test_unknown_zero_expert_type(copy_of):
    folder = copy_of("longcat")
    models.edit_config(folder, zero_expert_type="copy")
    with pytest.raises(EngineError, match="zero_expert_type is 'copy'"):
        checks.run(next_logits, folder)


@pytest.mark.parametrize(
    ("option", "options"),
    [
        ("--enable-expert-parallel", {"enable_expert_parallel": True, "tensor_parallel_size": 2}),
        ("--pipeline-parallel-size and MTP", {"pipeline_parallel_size": 2, "drafts": 1}),
        ("--decode-context", {"decode_context_parallel_size": 2, "tensor_parallel_size": 2}),
    ],
)
def test_parallel_modes_that_are_refused(checkpoint, option, options):
    with pytest.raises(EngineError, match=f"not known to be right with {option}"):
        checks.run(next_logits, checkpoint("longcat"), **options)
