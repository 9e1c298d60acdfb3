"""The two savings of vLLM 0.30 for a decision among many options."""

from unittest import mock

import pytest
import torch

from vllm_ext_ascend.plugin.v0_30.many_options import Batcher, copy_blocks

pytestmark = pytest.mark.v0_30


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
@pytest.mark.parametrize(
    ("copies", "interleaved"),
    [([(0, 3), (0, 4), (2, 1)], False), ([(0, 1), (1, 2)], False), ([(5, 0)], True), ([], False)],
)
def test_blocks_are_copied_from_the_cache_as_it_was(copies, interleaved, dtype):
    from vllm.v1.worker import utils

    whole = torch.arange(2 * 6 * 8).to(dtype)
    layers = whole.view(6, 2, 2, 4).transpose(0, 1) if interleaved else whole.view(2, 6, 2, 4)
    sources = {target: source for source, target in copies}
    expected = layers[:, [sources.get(block, block) for block in range(6)]]
    copy_blocks(utils.copy_kv_cache_blocks_inplace, iter(layers), 6, copies)
    assert layers.equal(expected)


def test_paths_share_a_product_up_to_the_limit():
    hidden, weight = torch.randn(16, 4), torch.randn(4, 9)
    compute = mock.Mock(side_effect=lambda rows: rows @ weight)
    paths = [hidden[:2], hidden[2:5], hidden[5:6], hidden[6:14], hidden[14:]]
    batcher = Batcher(compute, paths, most_rows=5)
    # Another request's rows come between, and the fourth path is too long to share.
    for rows in [paths[0], hidden[:1], *paths[1:]]:
        torch.testing.assert_close(batcher(rows), rows @ weight)
    assert [len(call.args[0]) for call in compute.call_args_list] == [5, 1, 1, 8, 2]
