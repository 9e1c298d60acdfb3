"""The compact head, from labels and from a head file."""

import pytest
import torch

from tests.ascend.checks import (
    EXACT,
    TOLERANCE,
    assert_graphs_ran,
    case,
    obey_graph_rules,
    on_devices,
)
from tests.support import oracle
from tests.support.decoding import assert_decodes_like, decode
from tests.support.engine import resident_tensors, run_engine
from tests.support.heads import DEFAULT_LABELS, ids_of, save_published_head

LABELS = {"hf_overrides": {"ext_ascend": {"labels": True}}}


def decode_and_list_tables(llm, label):
    obey_graph_rules(llm)
    ranks = llm.apply_model(resident_tensors)
    tables = {n for r in ranks for n, (_, shape) in r.items() if shape[:1] in [(320,), (160,)]}
    return decode(llm, label=label), tables


@pytest.mark.parametrize(
    ("on", "options"),
    [
        case("A2", graphs=True),
        case("A2", tensor_parallel_size=2),
        case("950"),
        case("310P"),
        *on_devices(),
        *on_devices(graphs=True),
    ],
)
def test_labels(llama, on, options):
    decoded, tables = run_engine(
        decode_and_list_tables,
        llama,
        ids_of(DEFAULT_LABELS)[0],
        on=on,
        env=EXACT,
        **LABELS,
        **options,
    )
    model = oracle.transformers_model(llama)
    assert_decodes_like(decoded, model, TOLERANCE["float16"], ids_of(DEFAULT_LABELS))
    assert_graphs_ran(decoded, on, options)
    assert {name.rpartition(".")[0] for name in tables} == {"model.embed_tokens"}


@pytest.mark.parametrize(
    ("on", "options"),
    [case("A2"), case("A2", tensor_parallel_size=2), case("310P"), *on_devices(graphs=True)],
)
def test_a_head_file_replaces_an_untied_head(tiny, tmp_path, on, options):
    folder, ids = tiny("untied_llama", quantized=True), [299, 7, 150]
    rows = torch.randn(3, 128, generator=torch.Generator().manual_seed(0)).bfloat16() / 8
    env = EXACT | {"JEV_LINEAR_HEAD": save_published_head(tmp_path / "head.safetensors", rows, ids)}
    decoded, tables = run_engine(decode_and_list_tables, folder, ids[0], on=on, env=env, **options)
    model = oracle.transformers_model(folder)
    model.lm_head.weight.data[ids] = rows.float()
    assert_decodes_like(decoded, model, TOLERANCE["float16"], ids)
    assert {name.rpartition(".")[0] for name in tables} == {"model.embed_tokens"}
