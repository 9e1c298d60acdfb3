"""SmolLM2-135M drafting for a larger SmolLM2: accepted drafts, and the speed of whole answers."""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import offline
from benchmarks.checkpoints import quantized
from benchmarks.timing import default_device, describe, print_table, race, verdict
from vllm_ext_ascend.constants import LOADER
from vllm_ext_ascend.quantizer.convert import quantize

DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")}
# Model-written.
QUESTIONS = {
    "Chat": [
        "Why is the sky blue? Explain it to a child.",
        "Write a short email that asks my landlord to fix the heating.",
        "What should I pack for three days of hiking?",
    ],
    "Code": [
        "Write a Python function that merges two sorted lists.",
        "Write a C function that reverses a linked list.",
        "Write a Python class for a bank account with deposits and withdrawals.",
    ],
    "Chinese": [
        "请用中文介绍一下北京的名胜古迹。",
        "请用中文解释什么是机器学习。",
        "请用中文写一段关于春天的短文。",
    ],
}
INT4 = {"ext_ascend": {"draft_head": "int4"}}


def loader(model: str) -> str | None:
    """Quantized models go to the plugin, since stock vLLM lacks kernels for some on a CPU."""
    return None if model in (DRAFTER, *TARGETS.values()) else LOADER


def start(target: str, drafter: str | None = None, drafts: int = 0, **options: Any) -> Any:
    if drafter:
        options["speculative_config"] = {
            "method": "draft_model",
            "model": drafter,
            "num_speculative_tokens": drafts,
            "quantization": loader(drafter),
        }
    return offline.start(target, quantization=loader(target), **options)


def answer(llm: Any, questions: list[str], tokens: int) -> list[list[int]]:
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    chats = [[{"role": "user", "content": question}] for question in questions]
    return [list(out.outputs[0].token_ids) for out in llm.chat(chats, params, use_tqdm=False)]


def accepted_lengths(llm: Any, tokens: int) -> dict[str, tuple[float, list[list[int]]]]:
    """Return the tokens that a pass of the target yields, and the answers, for each topic."""

    def count(name: str) -> int:
        (metric,) = (m for m in llm.get_metrics() if m.name == f"vllm:spec_decode_num_{name}")
        return metric.value

    found = {}
    for topic, questions in QUESTIONS.items():
        accepted, passes = count("accepted_tokens"), count("drafts")
        answers = answer(llm, questions, tokens)
        found[topic] = (
            1 + (count("accepted_tokens") - accepted) / (count("drafts") - passes),
            answers,
        )
    return found


def acceptance(target: str, drafts: int, tokens: int) -> None:
    def measure(**options: Any) -> dict[str, tuple[float, list[list[int]]]]:
        llm = start(target, DRAFTER, drafts, max_num_seqs=3, disable_log_stats=False, **options)
        return accepted_lengths(llm, tokens)

    full, int4, rows = measure(), measure(hf_overrides=INT4), []
    for topic in QUESTIONS:
        (before, texts), (after, others) = full[topic], int4[topic]
        same = f"{sum(map(list.__eq__, texts, others))} of {len(texts)}"
        ratio = after / before
        rows.append(
            [topic, f"{before:.2f}", f"{after:.2f}", f"{ratio:.3f}", verdict(ratio, 0.99), same]
        )
    print_table(["Text", "Full head", "int4", "Ratio", "Target", "Same answers"], rows)


def speed(target: str, drafter: str, drafts: int, tokens: int) -> None:
    """With no setting and a dense drafter, the plugin leaves vLLM's drafting as it is."""
    engines = {
        "No drafts": start(target),
        "vLLM's drafts": start(target, DRAFTER, drafts),
        "Quantized drafter, int4 head": start(target, drafter, drafts, hf_overrides=INT4),
    }
    questions = [first for first, *_ in QUESTIONS.values()]
    rivals = {
        name: functools.partial(answer, llm, questions, tokens) for name, llm in engines.items()
    }
    seconds = race(rivals, default_device(), rounds=3)
    plain, stock, ours = seconds.values()
    print_table(
        ["Engine", "Tokens a second", "Speed"],
        (
            [name, f"{len(questions) * tokens / time:.1f}", f"{plain / time:.2f}×"]
            for name, time in seconds.items()
        ),
    )
    print(f"Against no drafts: {plain / ours:.2f}×; target {verdict(plain / ours, 1.4)}")
    print(f"Against vLLM's drafts: {stock / ours:.2f}×; target {verdict(stock / ours, 1.1)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("acceptance", "speed"))
    parser.add_argument("--target", choices=TARGETS, default="1.7B")
    parser.add_argument("--drafts", type=int, default=3, help="in each step")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--drafter", help="a quantized SmolLM2-135M; made afresh by default")
    parser.add_argument("--scheme", help="quantize the target too, for every engine")
    arguments = parser.parse_args()
    target, sizes = TARGETS[arguments.target], (arguments.drafts, arguments.tokens)
    print(f"{target} in {arguments.scheme or 'BF16'}, {arguments.drafts} drafts a step.")
    print(describe(default_device()), end="\n\n")
    if arguments.scheme:
        target = str(quantized(f"smollm2-{arguments.target.lower()}", arguments.scheme))
    if arguments.what == "acceptance":
        acceptance(target, *sizes)
        return
    with tempfile.TemporaryDirectory() as scratch:
        if not (drafter := arguments.drafter):
            quantize(DRAFTER, drafter := Path(scratch) / "drafter", scheme="w8a16")
        speed(target, str(drafter), *sizes)


if __name__ == "__main__":
    main()
