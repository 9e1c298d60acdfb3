"""Jobs for an engine with a drafter."""

import contextlib
import sys
from dataclasses import dataclass

import torch

from tests.support import ascend
from tests.support.decoding import Decoded, decode
from tests.support.engine import run_engine

PROMPTS = [[7 + (31 * i + 17 * length) % 250 for i in range(length)] for length in (2, 3, 5, 9)]
HIDDEN = torch.randn(24, 128, generator=torch.Generator().manual_seed(0)).bfloat16().float()


@dataclass
class Drafted:
    decoded: Decoded
    acceptance: float
    scores: torch.Tensor  # The drafter's logits for HIDDEN.
    top_tokens: list  # By the local argmax.


def run(job, pair, *arguments, settings=None, drafts=2, speculative=None, **options):
    folder, drafter = pair
    options = {"dtype": "bfloat16", "max_model_len": 64, "max_num_batched_tokens": 64} | options
    if settings:
        options["hf_overrides"] = {"ext_ascend": settings}
    asked = drafter | {"num_speculative_tokens": drafts} | (speculative or {})
    return run_engine(
        job, folder, *arguments, speculative_config=asked, disable_log_stats=False, **options
    )


def draft(llm, steps=10):
    decoded = decode(llm, PROMPTS, steps)
    (scores, top_tokens), *other_ranks = llm.collective_rpc(_score)
    assert all(other == (scores, top_tokens) for other in other_ranks)
    return Drafted(decoded, acceptance(llm), torch.tensor(scores), top_tokens)


def acceptance(llm):
    """Accepted over proposed tokens, by vLLM's own counters."""
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    prefix = "vllm:spec_decode_num_"
    return counts[f"{prefix}accepted_tokens"] / counts[f"{prefix}draft_tokens"]


@torch.inference_mode()
def _score(worker):
    runner = worker.model_runner
    proposer = getattr(runner, "speculator", None) or runner.drafter
    found = {name.rpartition(".")[2]: module for name, module in proposer.model.named_modules()}
    processor, layer = found["logits_processor"], found.get("lm_head") or found["head"]
    processor.use_all_gather = True
    hidden = HIDDEN.to(runner.device, worker.model_config.dtype)
    with sys.modules["torch_npu"].graph_rules() if ascend.is_double() else contextlib.nullcontext():
        scores = processor(layer, hidden, layer.bias)
    return scores.tolist(), processor.get_top_tokens(layer, hidden, layer.bias).tolist()
