"""SmolLM2-135M drafting for a larger SmolLM2: whether an int4 head loses any drafts."""

import argparse
from typing import Any

from benchmarks import offline
from benchmarks.timing import print_table, verdict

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
        options["speculative_config"] = {"model": DRAFTER, "num_speculative_tokens": drafts}
        llm = offline.start(target, max_num_seqs=3, disable_log_stats=False, **options)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, default="1.7B")
    parser.add_argument("--drafts", type=int, default=3, help="in each step")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    arguments = parser.parse_args()
    print(f"{TARGETS[arguments.target]}, {arguments.drafts} drafts a step.\n")
    acceptance(TARGETS[arguments.target], arguments.drafts, arguments.tokens)


if __name__ == "__main__":
    main()
