"""vLLM 0.30's V2 runner needs a GPU, so its rejection sampler runs alone, on interpreted Triton."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.engine import in_process

LOGITS = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))


def verify(top):
    """A request with two drafts that asks for `top` logprobs, and a decision on two tokens."""
    from tests.support.triton_host import interpreted

    home = importlib.import_module("vllm.v1.worker.gpu.spec_decode.rejection_sampler")
    sampled, counts = torch.tensor([[1, 2, 3], [4, -1, -1]]), torch.tensor([3, 1])
    home.rejection_sample = lambda *_, **__: (sampled, counts)

    def held(values):
        return SimpleNamespace(gpu=torch.tensor(values))

    names = SimpleNamespace(
        num_token_ids=held([2, 0]),
        token_ids=held([[40, 7], [0, 0]]),
        max_num_token_ids=lambda slots: max([2, 0][slot] for slot in slots),
    )
    sampler_double = SimpleNamespace(
        logprobs_mode="raw_logprobs",
        logprob_token_ids_state=names,
        apply_sampling_params=lambda logits, *_: logits,
        sampling_states=SimpleNamespace(temperature=held([0]), seeds=held([0])),
        use_fp64_gumbel=False,
    )
    config = SimpleNamespace(
        num_speculative_tokens=2, enable_adaptive_verification=False, rejection_sample_method=""
    )
    rows = torch.tensor([1, 1, 1, 0])
    batch = SimpleNamespace(
        num_reqs=2,
        cu_num_logits_np=np.array([0, 3, 4]),
        cu_num_logits=torch.tensor([0, 3, 4]),
        idx_mapping_np=np.array([1, 0]),
        idx_mapping=torch.tensor([1, 0]),
        expanded_idx_mapping=rows,
        expanded_local_pos=rows,
    )
    verifier = home.RejectionSampler(sampler_double, config, torch.device("cpu"))
    with interpreted():
        *_, found = verifier._verify_in_chunks(LOGITS, batch, None, rows, rows, 99, top)
    return found.logprob_token_ids, found.logprobs


def with_and_without_top_logprobs():
    import triton
    import vllm.triton_utils
    from vllm.plugins import load_general_plugins

    # vLLM has put stand-ins in Triton's place, since it found no driver.
    vars(vllm.triton_utils).update(triton=triton, tl=triton.language)
    for name in ("sample.logprob", "spec_decode.rejection_sampler"):
        sys.modules.pop(f"vllm.v1.worker.gpu.{name}", None)
    load_general_plugins()
    return verify(2), verify(-1)


@pytest.mark.v0_30
def test_a_decision_beside_drafts():
    (ids, scores), (bare_ids, bare_scores) = in_process(with_and_without_top_logprobs)
    assert ids[3].tolist() == bare_ids[3].tolist() == [4, 40, 7]
    assert ids[:3, 1:].tolist() == LOGITS[:3].topk(2).indices.tolist()
    torch.testing.assert_close(scores, LOGITS.log_softmax(1).gather(1, ids.long()))
    torch.testing.assert_close(bare_scores[3], scores[3])
