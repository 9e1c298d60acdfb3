"""What rotated int8 costs in quality, on real weights. No NPU and no GPU runs.

Transformers runs the model in float32. Each linear layer and expert takes and gives BF16, and is
the plugin's own kernel over the test double of an Atlas A2, or a simulation of a rival.
"""

import argparse
import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from benchmarks.timing import print_table
from tests.support import float_layouts, npu_double
from vllm_ext_ascend.kernels import Matmul, ascend
from vllm_ext_ascend.kernels.ascend import int8_experts
from vllm_ext_ascend.kernels.rotating import fitted
from vllm_ext_ascend.kernels.split import Kept, Split
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.weights.conversion import converted
from vllm_ext_ascend.weights.massive import THRESHOLD, loudest_channels, peak_gain
from vllm_ext_ascend.weights.scheme import W8A8, Scheme

MODELS = (
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
WINDOW, WINDOWS = 512, {"Prose": 4, "Chat": 2, "Chinese": 2}
SIGNS = (1, 2, 3)
TEXTS = Path(__file__).parent / "texts"
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_FIRSTS = ("gate", "up", "gate_up")
CPU, HALF = torch.device("cpu"), torch.bfloat16


class Layer(NamedTuple):
    """`rows` are those of the layer into which vLLM fuses a weight. `second` is in an MLP."""

    rows: int
    expert: bool
    second: bool
    # The lengths of the rows of its MLP's first matrices, if these promise massive inputs.
    massive: torch.Tensor | None


Product = Callable[[torch.Tensor, torch.Tensor, Layer], torch.Tensor]


def exact(x: torch.Tensor, weight: torch.Tensor, _: object) -> torch.Tensor:
    return x @ weight.float().T


def on_an_a2(
    x: torch.Tensor, weight: torch.Tensor, scheme: Scheme, layer: Layer | None = None
) -> torch.Tensor:
    """With a `layer`, massive inputs are treated as on Ascend."""
    held, x = converted(weight, scheme, HALF), x.bfloat16()
    if layer and layer.massive is not None and not scheme.rotation:
        one = [[held.codes.T[None]], [held.scales.T]], torch.tensor([len(x)])
        terms = int8_experts.two_terms(x)
        coarse, fine = (int8_experts.product(term, *one, True, HALF) for term in terms)
        return (coarse + fine).float()
    matmul = Matmul.of(held, HALF)
    kinds = (fitted(kind, matmul) for kind in ascend.kernels(CPU))
    kernel = next(kind(matmul, CPU) for kind in kinds if not kind.refusal(matmul))
    operands = kernel.prepare(held)
    if layer and layer.massive is not None and not layer.expert:
        dim, channels = int(layer.second), loudest_channels(layer.massive)
        kernel = Split(kernel, Kept(dim, channels, weight.index_select(dim, channels)))
    return kernel.apply(x, operands, None).float()


def plain_int8(x: torch.Tensor, weight: torch.Tensor, _: Layer) -> torch.Tensor:
    return on_an_a2(x, weight, W8A8)


def as_held(options: Options, signs: int = 1) -> Product:
    """Each layer has the scheme that it would have under these options, on the A2's operators."""

    def product(x: torch.Tensor, weight: torch.Tensor, layer: Layer) -> torch.Tensor:
        sizes = None, layer.rows, weight.shape[1], HALF
        scheme = options.experts(*sizes, layer.second) if layer.expert else options.linear(*sizes)
        scheme = replace(scheme, signs=scheme.signs and signs)
        return on_an_a2(
            x, weight, scheme, layer if options.on_ascend and scheme.bits == 8 else None
        )

    return product


def fp8_inputs(x: torch.Tensor, weight: torch.Tensor, _: Layer) -> torch.Tensor:
    """As an H100 serves block FP8: inputs in e4m3, with a scale for each 128 of them."""
    groups = []
    for group in x.bfloat16().float().split(128, dim=1):
        scales = group.abs().amax(1, keepdim=True).clamp(min=1e-10) / 448
        groups.append((group / scales).to(torch.float8_e4m3fn).float() * scales)
    return (torch.cat(groups, dim=1) @ weight.T).bfloat16().float()


def from_block_fp8(product: Product) -> Product:
    return lambda x, weight, layer: product(
        x, float_layouts.fp8(weight.float(), (128, 128))[2], layer
    )


class Served(TorchFunctionMode):
    """Computes the layers that the plugin converts by `product`, and the others exactly."""

    def __init__(self, model: Any, product: Product) -> None:
        super().__init__()
        self._product, weights = product, dict(model.named_parameters())
        self._layers = {
            id(weight): _layer(name, weights)
            for name, weight in weights.items()
            if ".layers." in name and weight.ndim > 1 and "router" not in name
        }

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.linear:
            return function(*args, **kwargs or {})
        x, weight = args[:2]  # None of these models has a bias.
        layer: Any = self._layers.get(id(weight)) or self._layers.get(id(weight._base))
        product = self._product if layer and x.numel() else exact
        return product(x.flatten(0, -2), weight, layer).view(*x.shape[:-1], len(weight))


def _layer(name: str, weights: dict[str, torch.Tensor]) -> Layer:
    rows = sum(weights[part].shape[-2] for part in _fused_with(name))
    firsts = (re.sub(r"(gate|up|down)_proj", f"{leaf}_proj", name) for leaf in _FIRSTS)
    norms = [weights[n].float().norm(dim=-1) for n in firsts if "attn" not in n and n in weights]
    both = torch.cat(norms, dim=-1) if norms and "gate_up" not in name else None
    massive = both if both is not None and peak_gain(both) > THRESHOLD else None
    return Layer(rows, weights[name].ndim == 3, "down_proj" in name, massive)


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

    def tables_alone(self, reference: torch.Tensor) -> list[float]:
        """The layers are exact. These models tie their embedding and their output layer."""
        table = self._model.lm_head.weight
        scheme, dense = Options("A2").linear(None, len(table), table.shape[1], HALF), table.data
        table.data = converted(dense, scheme, HALF).dequantize().bfloat16().float()
        states, table.data = self.states(exact), dense
        with npu_double.installed("A2"):
            return self.divergences(reference, states, lambda x: on_an_a2(x, dense, scheme))

    def divergences(
        self, reference: torch.Tensor, states: torch.Tensor, head: Any = None
    ) -> list[float]:
        """Return the mean KL divergence on each text, in nats."""
        scaling = getattr(self._model.config, "logits_scaling", 1)
        each, dense = [], self._model.lm_head
        for changed, right in zip(states, reference, strict=True):
            logits = (head or dense)(changed), dense(right)
            ours, theirs = ((x / scaling).log_softmax(-1) for x in logits)
            each.append(functional.kl_div(ours, theirs, log_target=True, reduction="batchmean"))
        return [float(text.mean()) for text in torch.stack(each).split([*WINDOWS.values()])]


ROWS: dict[str, list[Product]] = {
    "Ascend": [as_held(Options("A2"), signs) for signs in SIGNS],
    "CPU": [as_held(Options("cpu"))],
    "NVIDIA": [as_held(Options("cuda"))],
    "The tables alone": [],
    "Plain W8A8": [plain_int8],
    "int4 experts": [as_held(Options("A2", int4_experts=True), signs) for signs in SIGNS],
    "Block FP8 on Ascend": [from_block_fp8(as_held(Options("A2")))],
    "Block FP8 on a CPU": [from_block_fp8(as_held(Options("cpu")))],
    "Block FP8 on an H100": [from_block_fp8(fp8_inputs)],
}


def _rows(name: str, prose: Path, wanted: list[str]) -> Iterator[list[object]]:
    scorer = Scorer(name, prose)
    reference = functools.cache(lambda fp8: scorer.states(from_block_fp8(exact) if fp8 else exact))
    for row in wanted:
        if row == "int4 experts" and "granite" not in name:
            continue
        found = torch.tensor(
            [scorer.divergences(reference("FP8" in row), scorer.states(p)) for p in ROWS[row]]
            or [scorer.tables_alone(reference(False))]
        )
        each = ", ".join(f"{value:.4f}" for value in found[:, 0])
        yield [row, *(f"{value:.4f}" for value in found.mean(0)), each]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file, such as WikiText-2's test set")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    arguments = parser.parse_args()
    for name in arguments.models:
        print(f"\n{name}: KL divergence from the checkpoint's exact weights, in nats\n")
        header = ["Held as for", *WINDOWS, "Prose, for each choice of signs"]
        print_table(header, _rows(name, arguments.prose, arguments.rows))


if __name__ == "__main__":
    main()
