"""Layers of the newest models, each alone, since the double lacks their other operators."""

import pytest
import torch

from tests.layers.test_int8_setting import INT8
from tests.support.engine import configured, in_process

X = torch.randn(5, 128, generator=torch.Generator().manual_seed(0)).half()


def padded(**common):
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    return MergedColumnParallelLinear(128, [64, 4], padding_size=12, **common), {0: 64, 1: 4}


def five_parts(**common):
    from vllm_ascend.models.minimax_m3 import msa_m3

    layer = msa_m3.AscendMiniMaxM3QKVParallelLinearWithIndexer(128, 32, 4, 2, 2, 32, **common)
    return layer, {"q": 128, "k": 64, "v": 64, "index_q": 64, "index_k": 32}


def indexer(**common):
    from vllm_ascend.models.minimax_m3 import msa_m3

    return msa_m3.AscendMiniMaxM3IndexerLinear(128, 2, 32, **common), {"index_q": 64, "index_k": 32}


def loaded_and_called(folder):
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm_ascend.ascend_config import init_ascend_config

    results = {}
    with configured(folder, dtype="float16", **INT8) as config, set_default_torch_dtype(X.dtype):
        init_ascend_config(config)
        common = {"bias": False, "quant_config": config.quant_config}
        for make in (padded, five_parts, indexer):
            layer, sizes = make(prefix="model.layers.0.self_attn.proj", **common)
            parts = {shard: torch.randn(rows, 128) for shard, rows in sizes.items()}
            for shard, part in reversed(parts.items()):
                layer.weight.weight_loader(layer.weight, part, shard)
            layer.quant_method.process_weights_after_loading(layer)
            results[make.__name__] = layer.quant_method.apply(layer, X), [*parts.values()]
        names = ("wo_a", "compressor.wkv", "indexer.compressor.wgate", "wkv")
        layers = (ReplicatedLinear(128, 128, prefix=f"layers.0.attn.{n}", **common) for n in names)
        return results, [layer.weight.dtype for layer in layers]


@pytest.fixture(scope="module")
def outcome(tiny):
    return in_process(loaded_and_called, tiny("llama"), on="A2")


@pytest.mark.parametrize(("name", "padding"), [("padded", 12), ("five_parts", 0), ("indexer", 0)])
def test_each_part_lands_in_its_rows(outcome, name, padding):
    found, parts = outcome[0][name]
    expected = X.float() @ torch.cat([*parts, torch.zeros(padding, 128)]).float().T
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert not found[:, found.shape[1] - padding :].any()


def test_what_deepseek_v4_reads_raw_stays_dense(outcome):
    assert outcome[1] == [*[torch.float16] * 3, torch.int8]
