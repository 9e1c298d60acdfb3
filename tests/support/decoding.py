"""One job and one check that suit every engine: prefill and decode, against Transformers."""

from dataclasses import dataclass

import torch

from tests.support import ascend
from tests.support.engine import PROMPTS


@dataclass
class Decoded:
    prompts: list
    tokens: list
    logprobs: list  # For each prompt, steps x vocabulary.
    activity: dict | None  # What the double saw on the first rank meanwhile.


def decode(llm, prompts=PROMPTS, steps=4, label=None, **options):
    """A compact head writes several tokens only for a request that names a `label`."""
    from vllm import SamplingParams

    vocab = llm.model_config.get_vocab_size()
    params = SamplingParams(
        max_tokens=steps,
        temperature=0,
        logprobs=vocab,
        ignore_eos=True,
        detokenize=False,
        logit_bias=None if label is None else {label: 0.0},
    )
    at_start = llm.collective_rpc(ascend.activity)[0]
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = llm.generate(inputs, params, use_tqdm=False, **options)
    outputs = [result.outputs[0] for result in results]
    rows = [[[step[t].logprob for t in range(vocab)] for step in out.logprobs] for out in outputs]
    activity = llm.collective_rpc(ascend.activity)[0]
    return Decoded(
        prompts,
        [list(output.token_ids) for output in outputs],
        [torch.tensor(steps).log_softmax(-1) for steps in rows],
        activity and activity | {"waits": at_start["waits"]},
    )


@torch.no_grad()
def assert_decodes_like(decoded, model, tolerance, kept=slice(None)):
    """`model` is Transformers'. Only the tokens in `kept` may have any probability."""
    for prompt, tokens, got in zip(decoded.prompts, decoded.tokens, decoded.logprobs, strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0]
        expected = torch.full_like(got, -torch.inf)
        expected[:, kept] = logits[len(prompt) - 1 :, kept].log_softmax(-1)
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)
        assert got[range(len(tokens)), tokens].equal(got.amax(-1))
