"""What rotated int8 costs in quality, on real weights. No NPU and no GPU runs.

Transformers runs the model in float32. Each linear layer and expert takes and gives BF16, and is
the plugin's own kernel over the test double of an Atlas A2, or a simulation of a rival.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from benchmarks.timing import print_table
from tests.support import float_layouts, npu_double
from vllm_ext_ascend.kernels import Matmul, ascend
from vllm_ext_ascend.kernels.rotating import fitted
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.scheme import W8A8, Scheme, rotated

# Each model, and the most KL divergence on prose that `"weights": "int8"` may have.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.005,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 0.005,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": 0.012,
    "ibm-granite/granite-3.1-1b-a400m-instruct": 0.012,
}
OF_AN_H100 = 1.1
WINDOW, WINDOWS = 512, {"Prose": 4, "Chat": 2, "Chinese": 2}
TEXTS = Path(__file__).parent / "texts"
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
CPU = torch.device("cpu")
# It takes inputs, a weight, and the rows of the layer into which vLLM fuses that weight.
Product = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]


def exact(x: torch.Tensor, weight: torch.Tensor, rows: int) -> torch.Tensor:
    return x @ weight.float().T


def on_an_a2(x: torch.Tensor, weight: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    held = converted(weight, scheme, torch.bfloat16)
    matmul = Matmul.of(held, torch.bfloat16)
    kinds = (fitted(kind, matmul) for kind in ascend.kernels(CPU))
    kernel = next(kind(matmul, CPU) for kind in kinds if kind.takes(matmul, CPU))
    return kernel.apply(x.bfloat16(), kernel.prepare(held), None).float()


def plain_int8(x: torch.Tensor, weight: torch.Tensor, rows: int) -> torch.Tensor:
    return on_an_a2(x, weight, W8A8)


def rotated_int8(x: torch.Tensor, weight: torch.Tensor, rows: int) -> torch.Tensor:
    return on_an_a2(x, weight, rotated(W8A8, rows, weight.shape[1]))


def with_a_gpus_blocks(x: torch.Tensor, weight: torch.Tensor, rows: int) -> torch.Tensor:
    return on_an_a2(x, weight, Options("cuda").linear(None, rows, weight.shape[1], torch.bfloat16))


def int4_experts(x: torch.Tensor, weight: torch.Tensor, rows: int) -> torch.Tensor:
    """An expert's matrix is a view of the stack that holds them all."""
    options = Options("cpu", int4_experts=True)
    hold = options.linear if weight._base is None else options.experts
    return on_an_a2(x, weight, hold(None, rows, weight.shape[1], torch.bfloat16))


def fp8_inputs(x: torch.Tensor, weight: torch.Tensor, rows: int) -> torch.Tensor:
    """As an H100 serves block FP8: inputs in e4m3, with a scale for each 128 of them."""
    groups = []
    for group in x.bfloat16().float().split(128, dim=1):
        scales = group.abs().amax(1, keepdim=True).clamp(min=1e-10) / 448
        groups.append((group / scales).to(torch.float8_e4m3fn).float() * scales)
    return (torch.cat(groups, dim=1) @ weight.T).bfloat16().float()


def from_block_fp8(product: Product) -> Product:
    return lambda x, weight, rows: product(
        x, float_layouts.fp8(weight.float(), (128, 128))[2], rows
    )


class Served(TorchFunctionMode):
    """Computes the layers that the plugin converts by `product`, and the others exactly."""

    def __init__(self, model: Any, product: Product) -> None:
        super().__init__()
        self._product, weights = product, dict(model.named_parameters())
        self._rows = {
            id(weight): sum(weights[part].shape[-2] for part in _fused_with(name))
            for name, weight in weights.items()
            if ".layers." in name and weight.ndim > 1 and "router" not in name
        }

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.linear:
            return function(*args, **kwargs or {})
        x, weight = args[:2]  # None of these models has a bias.
        rows = self._rows.get(id(weight)) or self._rows.get(id(weight._base), 0)
        product = self._product if rows and x.numel() else exact
        return product(x.flatten(0, -2), weight, rows).view(*x.shape[:-1], len(weight))


def _fused_with(name: str) -> list[str]:
    leaf = name.split(".")[-2]
    return [name.replace(leaf, p) for p in next((f for f in _FUSED if leaf in f), [leaf])]


def windows(name: str, prose: Path) -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chats = [json.loads(line) for line in (TEXTS / "chat.jsonl").read_text("utf-8").splitlines()]
    turns = [turn for chat in chats for turn in chat["messages"]]
    texts = {
        "Prose": prose.read_text("utf-8")[:50_000],
        "Chat": str(tokenizer.apply_chat_template(turns, tokenize=False)),
        "Chinese": (TEXTS / "chinese.txt").read_text("utf-8"),
    }
    ids = [(tokenizer.encode(texts[text], verbose=False), n) for text, n in WINDOWS.items()]
    length = min(WINDOW, *(len(tokens) // count for tokens, count in ids))
    return torch.cat([torch.tensor(tokens[: n * length]).view(n, length) for tokens, n in ids])


class Scorer:
    def __init__(self, name: str, prose: Path) -> None:
        self._ids = windows(name, prose)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, experts_implementation="eager"
        )
        self._model.get_input_embeddings().float()
        self._model.get_output_embeddings().float()

    def states(self, product: Product) -> torch.Tensor:
        with npu_double.installed("A2"), Served(self._model, product):
            return self._model.model(self._ids, use_cache=False).last_hidden_state

    def divergences(self, reference: torch.Tensor, states: torch.Tensor) -> list[float]:
        """Return the mean KL divergence on each text, in nats."""
        scaling = getattr(self._model.config, "logits_scaling", 1)
        each = []
        for pair in zip(states, reference, strict=True):
            ours, theirs = ((self._model.lm_head(h) / scaling).log_softmax(-1) for h in pair)
            each.append(functional.kl_div(ours, theirs, log_target=True, reduction="batchmean"))
        return [float(text.mean()) for text in torch.stack(each).split([*WINDOWS.values()])]


def _rows(name: str, prose: Path) -> Iterator[list[object]]:
    def row(stored: str, served: str, found: list[float], target: str = "") -> list[object]:
        return [stored, served, *(f"{value:.4f}" for value in found), target]

    scorer = Scorer(name, prose)
    reference = scorer.states(exact)
    yield row("BF16", "Plain W8A8", scorer.divergences(reference, scorer.states(plain_int8)))
    found = scorer.divergences(reference, scorer.states(rotated_int8))
    limit = MODELS.get(name)
    target = f"{limit} on prose, {'met' if found[0] <= limit else 'MISSED'}" if limit else ""
    yield row("BF16", "Rotated int8", found, target)
    found = scorer.divergences(reference, scorer.states(with_a_gpus_blocks))
    yield row("BF16", "Rotated int8, in a GPU's blocks", found)
    if "SmolLM2" not in name:
        yield row(
            "BF16", "int4 experts", scorer.divergences(reference, scorer.states(int4_experts))
        )
    else:
        reference = scorer.states(from_block_fp8(exact))
        rival, found = (
            scorer.divergences(reference, scorer.states(from_block_fp8(product)))
            for product in (fp8_inputs, rotated_int8)
        )
        yield row("Block FP8", "FP8 inputs, as on an H100", rival)
        worst = max(ours / theirs for ours, theirs in zip(found, rival, strict=True))
        verdict = "met" if worst <= OF_AN_H100 else "MISSED"
        yield row("Block FP8", "Rotated int8", found, f"{OF_AN_H100}×: {worst:.2f}×, {verdict}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file, such as WikiText-2's test set")
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    for name in arguments.models:
        print(f"\n{name}: KL divergence from the checkpoint's exact weights, in nats\n")
        print_table(["Checkpoint", "Served as", *WINDOWS, "Target"], _rows(name, arguments.prose))


if __name__ == "__main__":
    main()
