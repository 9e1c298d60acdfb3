"""A model of time for a decoder layer on an Ascend A2 (910B4), fitted to one lab's measurements.

No NPU runs. docs/ascend-cost.md gives the method.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence

from benchmarks.prices import (
    DTYPE,
    Experts,
    Format,
    Layer,
    Linear,
    count,
    count_attention,
    count_experts,
    microseconds,
)
from benchmarks.timing import print_table
from vllm_ext_ascend.planning.options import VARIABLE, Options
from vllm_ext_ascend.weights.fp8_int4 import INT4
from vllm_ext_ascend.weights.scheme import (
    FP8,
    INT8,
    W4A8,
    W8A8,
    Inputs,
    Scheme,
    rotated_for_ascend,
    stored_rotation,
)

LAB = "GitHub's GongCheng1919/vllm-ascend910"
# Microseconds a layer of QwQ-32B by tokens, from the lab's reports/midgroup/P4_e2e.md, section 4.3.
MEASURED = {
    "dense": {1: 1072, 16: 1295, 32: 1372, 64: 1584, 128: 1709, 256: 2377},
    "int4 g128, one call": {1: 441, 16: 922, 32: 1873, 64: 1991, 128: 2236, 256: 2679},
    "W8A8": {1: 485, 16: 595, 32: 687, 64: 830, 128: 933, 256: 1496},
    "W8A8, down_proj dense": {1: 792, 16: 970, 64: 1209, 128: 1223},
}

# Fitted. Microseconds for attention, norms and all else in a layer, whatever its format.
REST, REST_PER_TOKEN = 120.0, 1.0

TOKENS, STEP_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512), (1, 16, 128, 512, 2048, 8192)


def _decoder(width: int, qkv: int, mlp: int) -> Layer:
    attention = Linear("qkv_proj", qkv, width), Linear("o_proj", width, width)
    return *attention, Linear("gate_up_proj", 2 * mlp, width), Linear("down_proj", width, mlp)


LLAMA, QWQ = _decoder(4096, 6144, 14336), _decoder(5120, 7168, 27648)
LAYERS = {
    "QwQ-32B": QWQ,
    "Llama-8B": LLAMA,
    "SmolLM2-1.7B": _decoder(2048, 6144, 8192),
}


def _all(scheme: Scheme | None) -> Format:
    return lambda _: scheme


def _fp8_int4(setting: str) -> Format:
    options = Options("A2", fp8_int4=setting)
    return lambda linear: options.linear(
        INT4 if linear.name == "gate_up_proj" else FP8, linear.rows, linear.columns, DTYPE
    )


FORMATS: dict[str, Format] = {
    "dense": _all(None),
    "rotated W8A8": lambda linear: rotated_for_ascend(W8A8, linear.columns),
    "W8A8": _all(W8A8),
    "W4A8": lambda linear: stored_rotation(
        W4A8, linear.rows, linear.columns, divided=linear.name in ("o_proj", "down_proj")
    ),
    "W8A8, down_proj dense": lambda linear: None if linear.name == "down_proj" else W8A8,
    "int4 g128": _all(Scheme(4, 128)),
    "int4 g64": _all(Scheme(4, 64)),
    "int4 g32": _all(Scheme(4, 32)),
    "W8A16": _all(INT8),
    "W8A16, int8 activations": _all(Scheme(8, inputs=Inputs.INT8_IF_FASTER)),
    "fp8_int4": _fp8_int4(""),
    **{f"fp8_int4, {VARIABLE}={value}": _fp8_int4(value) for value in ("none", "fp8", "all")},
}


def _attention(width: int, heads: int, shared_heads: int, ranks: int) -> Layer:
    """Heads are 128 wide, and each rank has at least one for keys and values."""
    queries, others = 128 * heads // ranks, 2 * 128 * max(shared_heads // ranks, 1)
    return Linear("qkv_proj", queries + others, width), Linear("o_proj", width, queries)


def _mlp(width: int, inner: int) -> Layer:
    return Linear("gate_up_proj", 2 * inner, width), Linear("down_proj", width, inner)


def _deepseek(ranks: int) -> Layer:
    first = Linear("fused_qkv_a_proj", 2112, 7168), Linear("q_b_proj", 24576 // ranks, 1536)
    return *first, Linear("o_proj", 7168, 16384 // ranks), *_mlp(7168, 2048 // ranks)


def _converted(int4: bool) -> Callable[[Experts, str], Sequence[Scheme]]:
    return lambda experts, chip: [
        Options(chip, int4_experts=int4).experts(None, *shape, DTYPE, second)
        for shape, second in zip(experts.shapes, (False, True), strict=True)
    ]


# One tensor-parallel rank's linears, and the experts that all ranks divide.
MODELS: dict[str, tuple[Callable[[int], Layer], Experts | None]] = {
    "Qwen3-8B": (lambda n: (*_attention(4096, 32, 8, n), *_mlp(4096, 12288 // n)), None),
    "Qwen3-30B-A3B": (lambda n: _attention(2048, 32, 4, n), Experts(2048, 768, 128, 8)),
    "Qwen3-235B-A22B": (lambda n: _attention(4096, 64, 4, n), Experts(4096, 1536, 128, 8)),
    "DeepSeek-V3": (_deepseek, Experts(7168, 2048, 256, 8)),
}
# A model, its data-parallel replicas and their tensor-parallel ranks.
SERVED = [
    *(("Qwen3-8B", 1, 1), ("Qwen3-8B", 1, 2), ("Qwen3-30B-A3B", 1, 1), ("Qwen3-30B-A3B", 1, 4)),
    *(("Qwen3-235B-A22B", 1, 8), ("DeepSeek-V3", 4, 4), ("DeepSeek-V3", 1, 16)),
]
VENDORS = "the vendor's W8A8"
# The format of the linears, and the schemes of an expert's two matrices.
HELD: dict[str, tuple[str, Callable[[Experts, str], Sequence[Scheme | None]]]] = {
    "dense": ("dense", lambda *_: (None, None)),
    VENDORS: ("W8A8", lambda *_: (W8A8, W8A8)),
    "int8": ("rotated W8A8", _converted(int4=False)),
    "int4": ("rotated W8A8", _converted(int4=True)),
}


def rest(tokens: int) -> float:
    return REST + REST_PER_TOKEN * tokens


def speed(layer: Layer, form: Format, tokens: int, chip: str = "A2", whole: bool = False) -> float:
    """Return dense's time over the format's: for the linears, or else for the `whole` layer."""
    dense, ours = (
        microseconds(count(layer, each, tokens, chip)) + whole * rest(tokens)
        for each in (FORMATS["dense"], form)
    )
    return dense / ours


def as_measured(name: str, tokens: int) -> float:
    """Return the model's microseconds for a figure of `MEASURED`."""
    form = name.removesuffix(", one call")
    return microseconds(count(QWQ, FORMATS[form], tokens, one_call=form != name)) + rest(tokens)


def _beside_measured() -> Iterator[list[object]]:
    dense = {tokens: as_measured("dense", tokens) for tokens in MEASURED["dense"]}
    for name, row in MEASURED.items():
        for tokens, measured in row.items():
            modelled = as_measured(name, tokens)
            speeds = MEASURED["dense"][tokens] / measured, dense[tokens] / modelled
            errors = modelled / measured - 1, speeds[1] / speeds[0] - 1
            yield [
                *(name, tokens, measured, f"{modelled:.0f}", f"{errors[0]:+.0%}"),
                *(*(f"{ratio:.2f}×" for ratio in speeds), f"{errors[1]:+.0%}"),
            ]


def _formats(chip: str) -> Iterator[list[object]]:
    dense = [count(LLAMA, FORMATS["dense"], tokens, chip) for tokens in TOKENS]
    for name, form in FORMATS.items():
        costs = [count(LLAMA, form, tokens, chip) for tokens in TOKENS]
        speeds = (microseconds(d) / microseconds(c) for d, c in zip(dense, costs, strict=True))
        share = costs[0]["weight bytes"] / dense[0]["weight bytes"]
        yield [name, costs[0]["calls"], f"{share:.2f}", *(f"{ratio:.2f}×" for ratio in speeds)]


def step(served: tuple[str, int, int], held: str, tokens: int, chip: str = "A2") -> float:
    """Return one rank's microseconds for a layer, as in a row of `HELD`, for all ranks' tokens."""
    model, replicas, ranks = served
    (linears, experts), (form, schemes) = MODELS[model], HELD[held]
    cost = count(linears(ranks), FORMATS[form], -(-tokens // replicas), chip)
    if experts:
        experts = experts._replace(ranks=replicas * ranks)
        cost += count_experts(experts, schemes(experts, chip), tokens, chip, replicas)
    return microseconds(cost)


def _ranks(chip: str) -> Iterator[list[object]]:
    for served in SERVED:
        model, replicas, ranks = served
        times = {
            held: [step(served, held, tokens, chip) for tokens in STEP_TOKENS]
            for held in HELD
            if MODELS[model][1] or held != "int4"
        }
        pairs = [(held, "dense", held) for held in times if held != "dense"]
        for name, slow, fast in (*pairs, ("int8, over the vendor's", VENDORS, "int8")):
            ratios = (f"{a / b:.2f}×" for a, b in zip(times[slow], times[fast], strict=True))
            yield [model, f"{replicas} × {ranks}" if replicas > 1 else ranks, name, *ratios]


def decoding(weights: bool, cache: bool, requests: int, context: int) -> float:
    """Return the microseconds of Qwen3-8B's whole step, with its weights or its cache in int8."""
    form = FORMATS["rotated W8A8" if weights else "dense"]
    layer = count(MODELS["Qwen3-8B"][0](1), form, requests)
    layer += count_attention(32, 8, requests, context, cache)
    head = count((Linear("lm_head", 151936, 4096),), form, requests)
    return 36 * (microseconds(layer) + rest(requests)) + microseconds(head)


def _contexts() -> Iterator[list[object]]:
    for requests, context in ((1, 512), (1, 32768), (32, 512), (32, 4096), (128, 2048)):
        settings = ((False, False), (True, False), (False, True), (True, True))
        dense, *others = (decoding(*each, requests, context) for each in settings)
        yield [requests, f"{context:,}", *(f"{dense / time:.2f}×" for time in others)]


def _two_calls(chip: str) -> Iterator[list[object]]:
    for model in ("QwQ-32B", "Llama-8B"):
        for group in (128, 64):
            for tokens in (group // 8 + 1, 3 * group // 16, group // 4):
                one, served = (
                    microseconds(count(LAYERS[model], _all(Scheme(4, group)), tokens, chip, single))
                    for single in (True, False)
                )
                yield [
                    model,
                    group,
                    tokens,
                    f"{one:.0f}",
                    f"{served:.0f}",
                    f"{1 - served / one:.0%}",
                ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", choices=("A2", "A3", "950"), default="A2")
    chip = parser.parse_args().chip
    print("\nA model of time, fitted to one lab's figures for an A2 (910B4). No NPU ran here.\n")
    if chip == "A2":
        print(f"A whole layer of QwQ-32B. Measured by {LAB}, reports/midgroup/P4_e2e.md.\n")
        times = ["Measured, µs", "Model, µs", "Error"]
        speeds = ["Measured speed", "Model's speed", "Error"]
        print_table(["Format", "Tokens", *times, *speeds], _beside_measured())
    else:
        print(f"These are the {chip}'s operators at the A2's prices, so they are rougher still.\n")
    columns = [f"{tokens} token{'s' * (tokens > 1)}" for tokens in TOKENS]
    print("Modelled speed over dense, for the linears of a Llama-8B layer.\n")
    print_table(["Format", "Calls at 1 token", "Weight bytes over dense", *columns], _formats(chip))
    print("Modelled speed of one rank's linears and experts over dense.\n")
    header = ["Model", "Ranks", "Held as", *(f"{tokens:,}" for tokens in STEP_TOKENS)]
    print_table(header, _ranks(chip))
    if chip == "A2":
        print("Modelled speed of a whole decoding step of Qwen3-8B over BF16.\n")
        print_table(["Requests", "Tokens each", "int8 weights", "int8 cache", "Both"], _contexts())
    if chip != "950":
        print("Modelled time of int4 linears just beyond the fast template's limit.\n")
        header = ["Model", "Group", "Tokens", "One call each, µs", "As served, µs", "Saved"]
        print_table(header, _two_calls(chip))


if __name__ == "__main__":
    main()
