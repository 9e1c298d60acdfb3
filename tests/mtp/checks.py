"""Jobs for an engine, and the checks of what they return against `reference`."""

from dataclasses import dataclass

import torch

from tests.support.engine import resident_tensors, run_engine

LIMIT = 48
# With room for 47 to 2 more tokens, so that drafts meet the context limit at every offset.
PROMPTS = [
    [7 + (31 * i + 17 * length) % 250 for i in range(length)]
    for length in (1, 2, 9, 20, 33, 38, 39, 40, 41, 42, 43, 44, 45, 46, 1)
]
# vLLM's CPU kernels run the gated delta net only in BF16.
DTYPES = {"qwen3_next": "bfloat16", "longcat": "float32"}
TOLERANCE = {"bfloat16": 0.06, "float16": 0.02, "float32": 2e-4}


@dataclass
class Draft:
    tokens: list
    logits: torch.Tensor
    tolerance: float


@dataclass
class Outcome:
    tokens: list
    logits: list
    acceptance: float | None
    draft: Draft | None
    tolerance: float


def run(job, folder, *arguments, drafts=0, settings=None, speculative=None, **options):
    name = "longcat" if "Longcat" in (folder / "config.json").read_text() else "qwen3_next"
    if drafts:
        asked = {"method": "mtp", "num_speculative_tokens": drafts}
        options["speculative_config"] = asked | (speculative or {})
    if settings:
        options["hf_overrides"] = {"ext_ascend": settings}
    defaults = {"dtype": DTYPES[name], "max_model_len": LIMIT, "disable_log_stats": False}
    return run_engine(job, folder, *arguments, **defaults | options)


def generate(llm, prompts=PROMPTS):
    """Decode greedily up to the limit, with more requests than fit a batch; then probe a draft."""
    from vllm import SamplingParams

    vocab = llm.model_config.get_vocab_size()
    params = SamplingParams(
        max_tokens=LIMIT, temperature=0, logprobs=vocab, ignore_eos=True, detokenize=False
    )
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    speculative = llm.llm_engine.vllm_config.speculative_config is not None
    return Outcome(
        tokens=[list(output.token_ids) for output in outputs],
        logits=[
            torch.tensor([[step[t].logprob for t in range(vocab)] for step in output.logprobs])
            for output in outputs
        ],
        acceptance=acceptance(llm) if speculative else None,
        draft=first_draft(llm) if speculative else None,
        tolerance=_tolerance(llm),
    )


def acceptance(llm):
    """Accepted over proposed tokens, by vLLM's own counters."""
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    prefix = "vllm:spec_decode_num_"
    return counts[f"{prefix}accepted_tokens"] / max(counts[f"{prefix}draft_tokens"], 1)


def first_draft(llm):
    """Return a prompt with the target's next token, and the logits of each draft step after it."""
    from vllm import SamplingParams

    llm.collective_rpc(_record_draft_logits)
    # From 0.35 a request's last step gets no drafts.
    params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": PROMPTS[2]}, params, use_tqdm=False)
    logits, *other_ranks = llm.collective_rpc(_recorded_draft_logits)
    assert all(other == logits for other in other_ranks)
    steps = llm.llm_engine.vllm_config.speculative_config.num_speculative_tokens
    tokens = [*PROMPTS[2], result.outputs[0].token_ids[0]]
    return Draft(tokens, torch.tensor(logits[:steps]), _tolerance(llm))


def _tolerance(llm):
    return TOLERANCE[str(llm.model_config.dtype).removeprefix("torch.")]


def drafter_of(worker):
    """Of the V1 runner or the V2."""
    return getattr(worker.model_runner, "drafter", None) or worker.model_runner.speculator


def _record_draft_logits(worker):
    drafter = drafter_of(worker).model
    compute, worker.draft_logits = drafter.compute_logits, []

    def recording(hidden):
        logits = compute(hidden)
        worker.draft_logits += logits.tolist()
        return logits

    drafter.compute_logits = recording


def _recorded_draft_logits(worker):
    del drafter_of(worker).model.compute_logits
    return worker.draft_logits


def drafter_tensors(worker):
    """For `collective_rpc`: the tensors that the drafter holds and the target does not."""
    runner = worker.model_runner
    both = torch.nn.ModuleDict({"target": runner.model, "drafter": drafter_of(worker).model})
    held = resident_tensors(both).items()
    return {
        name.removeprefix("drafter."): kind for name, kind in held if name.startswith("drafter")
    }


def own_classes(worker):
    """For `collective_rpc`: the plugin's classes in the target, and those in the drafter."""
    return [
        {type(m).__name__ for m in model.modules() if "vllm_ext_ascend" in type(m).__module__}
        for model in (worker.get_model(), drafter_of(worker).model)
    ]


def assert_right_text(outcome, reference, prompts=PROMPTS):
    """Every logit is Transformers', and so is every token, but for a near-tie in BF16."""
    for prompt, tokens, logits in zip(prompts, outcome.tokens, outcome.logits, strict=True):
        assert len(prompt) + len(tokens) == LIMIT
        expected = reference.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
        torch.testing.assert_close(logits, expected, atol=outcome.tolerance, rtol=0)
        assert tokens == logits.argmax(-1).tolist()
        if outcome.tolerance == TOLERANCE["float32"]:
            assert tokens == expected.argmax(-1).tolist()


def assert_same_text(outcome, plain):
    """Texts may part only where BF16 leaves the two best tokens all but tied."""
    for tokens, others, logits in zip(outcome.tokens, plain.tokens, plain.logits, strict=True):
        for token, other, row in zip(tokens, others, logits, strict=True):
            if token != other:
                assert outcome.tolerance == TOLERANCE["bfloat16"]
                assert row[other] - row[token] < outcome.tolerance
                break


def assert_right_draft(draft, reference, kept=slice(None)):
    tokens, logits = draft.tokens, draft.logits
    expected = torch.full_like(logits, -torch.inf)
    expected[:, kept] = reference.draft_logits(tokens, logits.argmax(-1).tolist())[:, kept]
    torch.testing.assert_close(logits, expected, atol=draft.tolerance, rtol=0)
