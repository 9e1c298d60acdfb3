"""Both models in their published FP8 layouts, with MTP, through the Ascend engine."""

import dataclasses

import pytest
import torch

from tests.ascend.checks import case
from tests.layers.test_experts import speculate
from tests.mtp import checks
from tests.mtp.reference import Reference
from tests.support import float_layouts, layouts, models, mtp_models
from tests.support.decoding import assert_decodes_like
from tests.support.engine import run_engine

# What each release quantizes. Qwen's `mtp.fc` and LongCat's attention and drafter stay in BF16.
PUBLISHED = {
    "qwen3_next": layouts.LINEARS,
    "longcat": r"model\.layers\.\d+\.(mlps\.\d|mlp\.experts\.\d+)\.",
}
TOLERANCE = 0.2  # BF16, with weights and inputs rounded to int8.


def speculate_and_look(llm):
    return *speculate(llm), llm.collective_rpc(drafters_dtypes)[0]


def drafters_dtypes(worker):
    return {parameter.dtype for parameter in checks.drafter_of(worker).model.parameters()}


@pytest.mark.parametrize(
    ("on", "name", "stored", "options"),
    [
        case("A2", "qwen3_next", "published"),
        case("A2", "longcat", "published"),
        case("A3", "longcat", "all in FP8", tensor_parallel_size=2),
        case("A2", "longcat", "dense", hf_overrides={"ext_ascend": {"weights": "int8"}}),
        case("npu", "qwen3_next", "published", graphs=True),
    ],
)
def test_text_and_drafts(tmp_path, on, name, stored, options):
    folder = decoded = tmp_path / "dense"
    getattr(mtp_models, name)(folder, 0.25)
    if name == "longcat" and stored != "all in FP8":
        models.edit_config(folder, disable_quant_module=["self_attn", "mtp"])
    if stored != "dense":
        pattern = PUBLISHED[name] if stored == "published" else rf"{layouts.LINEARS}|.*eh_proj"
        folder = float_layouts.save(folder, tmp_path / "model", pattern=pattern)
        decoded = layouts.decoded(folder)
    mtp_models.shuffle_shards(folder)
    result, acceptance, draft, dtypes = run_engine(
        *(speculate_and_look, folder),
        on=on,
        dtype="bfloat16",
        speculative_config={"method": "mtp", "num_speculative_tokens": 2},
        max_model_len=64,
        max_num_batched_tokens=64,
        disable_log_stats=False,
        **options,
    )
    reference = Reference(decoded)
    assert_decodes_like(result, reference.target, TOLERANCE)
    checks.assert_right_draft(dataclasses.replace(draft, tolerance=TOLERANCE), reference)
    assert acceptance > 0.15
    assert (torch.int8 in dtypes) == ((name, stored) != ("longcat", "published"))
