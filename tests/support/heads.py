"""What the tests expect of a compact head on the tiny tokenizer."""

import string

import torch
from safetensors.torch import save_file

from tests.support.tokenizer import tiny_tokenizer

LETTERS = [*string.ascii_uppercase, *string.ascii_lowercase, *string.digits]
DEFAULT_LABELS = [*LETTERS, *"αβγδεζηθικλμνξοπρστυφχ", "yes", "no"]


def ids_of(labels):
    return [token for (token,) in tiny_tokenizer()(list(labels)).input_ids]


def assert_restricted(compact, full, ids, tolerance=1e-4):
    """`compact` is `full` on `ids`, and minus infinity on the rest of the vocabulary."""
    expected = torch.full_like(full, -torch.inf)
    expected[:, ids] = full[:, ids]
    torch.testing.assert_close(compact, expected, atol=tolerance, rtol=0)


def save_published_head(path, weight, ids, **metadata):
    save_file({"weight": weight, "token_ids": torch.tensor(ids)}, path, metadata or None)
    return str(path)


def fitted_head(llm, name):
    """Send the engine's fitted heads to its workers, and return one, which has their key."""
    from vllm_ext_ascend.decisions.decider import run
    from vllm_ext_ascend.decisions.heads import FittedHeads

    heads = FittedHeads(
        llm.llm_engine.vllm_config, llm.llm_engine.renderer.tokenizer or tiny_tokenizer()
    )
    run(llm, heads.start())
    return heads.served[name]


class ModelDouble:
    """A test double of a model, with given hidden states for each prompt. Other texts get noise."""

    def __init__(self, *states, rows=None):
        self._states, self._rows, self.read = states, rows, 0

    def examples(self, targets):
        from vllm_ext_ascend.decisions.fitting.examples import Example

        return [Example(str(n), "ab"[target], "") for n, target in enumerate(targets)]

    def setup(self, _):
        from vllm_ext_ascend.decisions.fitting.wire import Prompt, Setup

        prompts = [
            Prompt(prompt=f"{n}{{text}}", question=None, chat=None)
            for n in range(len(self._states))
        ]
        return Setup(prompts=prompts, rows=self._rows, probes=[], probe_states=[], vocab_size=0)

    def states(self, prompt, examples):
        self.read += len(examples)
        known = self._states[int(prompt.prompt[0])]
        texts = [example.text for example in examples]
        return torch.stack(
            [known[int(t)] if t.isdigit() else torch.randn_like(known[0]) for t in texts]
        )
