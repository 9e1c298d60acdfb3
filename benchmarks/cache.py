"""What the int8 cache costs in quality on real weights, beside FP8. No NPU and no GPU runs.

Transformers runs the model in BF16. Its keys and values pass through the plugin's own coding over
the test double of an Atlas A2, or through FP8 with no scales, as vLLM holds them on a GPU.
"""

import argparse
import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from benchmarks.rotation import CPU, HALF, WINDOW, WINDOWS, windows
from benchmarks.timing import print_table
from tests.support import npu_double
from tests.support.ascend.operators import int8_attention  # noqa: F401  It adds `npu_quantize`.
from vllm_ext_ascend.kernels.ascend.int8_cache import Coding, sample

MODELS = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM3-3B")
LONG = 8192
FACT, QUESTION, ANSWER = (
    "The code of the vault is 73914. Remember it.\n\n",
    "\n\nAs was said at the start, the code of the vault is",
    "73914",
)
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def exact(_: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Tensors are (tokens, heads, width), and the last query is the last key's."""
    mask = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    out = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    return out[0].transpose(0, 1).contiguous()


def fp8(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return exact(layer, query, *(x.to(torch.float8_e4m3fn).to(x.dtype) for x in (key, value)))


class Int8:
    """`clipped` counts the values beyond the codes' range, of `counted`."""

    def __init__(self, model: "Model") -> None:
        seen, self.codings = defaultdict(list), {}

        def watch(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            seen[layer].append((key, value))
            return exact(layer, query, key, value)

        for prompt in sample(model.vocabulary):
            model.run(watch, prompt)
        for layer, pairs in seen.items():
            _, heads, width = pairs[0][0].shape
            self.codings[layer] = Coding(heads, width, HALF, CPU)
            self.codings[layer].fit(*zip(*pairs, strict=True))
        self.clipped = self.counted = 0

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        coding = self.codings[layer]
        codes = coding.codes(*coding.stored(key, value))
        for own in (x[-len(query) :] for x in codes):
            self.clipped += int(((own == 127) | (own == -128)).sum())
            self.counted += own.numel()
        coding.restore(out := exact(layer, coding.query(query), *coding.decoded(*codes)))
        return out


class Model:
    def __init__(self, name: str) -> None:
        transformers.AttentionInterface.register(__name__, self._attend)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=HALF, attn_implementation=__name__
        )
        self.vocabulary = self._model.config.vocab_size

    def run(self, attention: Attention, ids: list[int], before: Any = None) -> Any:
        """`before` is an earlier result, whose keys and values are kept as they are."""
        self._attention, cache = attention, before and copy.copy(before.past_key_values)
        if cache:
            cache.layers = [copy.copy(layer) for layer in cache.layers]
        return self._model.model(torch.tensor([ids]), past_key_values=cache, use_cache=True)

    def logprobs(self, attention: Attention, ids: list[int], before: Any) -> Tensor:
        states = self.run(attention, ids, before).last_hidden_state[0]
        parts = self._model.lm_head.weight.split(2**14)
        return torch.cat([states.float() @ part.float().T for part in parts], 1).log_softmax(-1)

    def _attend(self, layer: Any, *tensors: Any, **_: Any) -> tuple[Tensor, None]:
        query, key, value = (x[0].transpose(0, 1) for x in tensors[:3])
        return self._attention(layer.layer_idx, query, key, value)[None], None


def _rows(name: str, prose: Path) -> Iterator[list[object]]:
    model = Model(name)
    firsts = (text[0].tolist() for text in windows(name, prose).split([*WINDOWS.values()]))
    texts = dict(zip(WINDOWS, firsts, strict=True))
    texts["Code"] = model.tokenizer.encode(inspect.getsource(argparse.HelpFormatter))[:WINDOW]
    filler = model.tokenizer.encode(FACT + prose.read_text("utf-8")[50_000:100_000], verbose=False)
    int8, start = Int8(model), None
    for length in (WINDOW, LONG):
        for piece in (
            torch.tensor(filler[: length - WINDOW]).split(WINDOW) if length > WINDOW else ()
        ):
            start = model.run(exact, piece.tolist(), start)
        for text, ids in texts.items():
            int8.clipped = int8.counted = 0
            right, *others = (model.logprobs(each, ids, start) for each in (exact, int8, fp8))
            losses = (functional.kl_div(x, right, log_target=True, reduction="sum") for x in others)
            clipped = f"{int8.clipped / int8.counted * 1e6:.0f}"
            yield [f"{length:,}", text, *(f"{loss / len(ids):.4f}" for loss in losses), clipped]
    question, whole = (model.tokenizer.encode(x) for x in (QUESTION, f"{QUESTION} {ANSWER}"))
    for label, attention in (("exact", exact), ("int8", int8), ("FP8", fp8)):
        steps = model.logprobs(attention, whole[:-1], start)[len(question) - 1 :]
        chance = steps[range(len(steps)), whole[len(question) :]].sum().exp()
        print(f"With the {label} cache, the fact from the start has a probability of {chance:.3f}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file, such as WikiText-2's test set")
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    for name in arguments.models:
        print(f"\n{name}: KL divergence from an exact cache over the last {WINDOW} tokens\n")
        with npu_double.installed("A2"):
            header = ["Tokens", "Text", "int8", "FP8", "Clipped in a million"]
            print_table(header, _rows(name, arguments.prose))


if __name__ == "__main__":
    main()
