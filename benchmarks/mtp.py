"""An MTP drafter with each head in turn, in one engine: a draft step, then whole answers."""

import argparse
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import offline  # isort: skip

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.models.qwen3_next_mtp import Qwen3NextMTP
from vllm.plugins import load_general_plugins

from benchmarks.planted import DRAFT_ROWS, save_config
from benchmarks.timing import default_device, describe, print_table, race, verdict
from vllm_ext_ascend.draft.install import install
from vllm_ext_ascend.draft.spec import DraftSpec

FULL, ROWS = "Full", f"{DRAFT_ROWS:,} rows"
HEADS = {
    "int4": DraftSpec(token_ids=None, int4=True),
    ROWS: DraftSpec(token_ids=list(range(DRAFT_ROWS)), int4=False),
    f"{ROWS}, int4": DraftSpec(token_ids=list(range(DRAFT_ROWS)), int4=True),
}
TARGETS = {"qwen3-next": {ROWS: 2.0, "int4": 2.0}, "longcat": {ROWS: 1.6}}
DRAFTS, ANSWER = 2, 16


def start(folder: Path, drafts: int) -> LLM:
    asked = {"method": "mtp", "num_speculative_tokens": drafts} if drafts else None
    return offline.start(
        str(folder), load_format="planted", skip_tokenizer_init=True, speculative_config=asked
    )


def answer(llm: LLM, tokens: int = ANSWER) -> None:
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": [100, 101]}, params, use_tqdm=False)
    assert list(result.outputs[0].token_ids) == list(range(102, 102 + tokens))


def record_step(llm: LLM, proposer: Any) -> Callable[[], object]:
    """Return a call that repeats one of the engine's own one-token draft steps."""
    calls, forward = [], proposer.model.forward

    def recording(**inputs: Any) -> Any:
        calls.append((get_forward_context(), inputs))
        return forward(**inputs)

    proposer.model.forward = recording
    answer(llm, 1)
    del proposer.model.forward
    context, inputs = calls[-1]
    assert len(inputs["input_ids"]) == 1

    @torch.inference_mode()
    def step() -> object:
        with override_forward_context(context):
            return proposer.model.compute_logits(proposer.model(**inputs)).argmax(-1)

    return step


def measure(name: str, folder: Path) -> None:
    device = default_device()
    save_config(name, folder)
    load_general_plugins()
    ModelRegistry.register_model("Qwen3NextMTP", Qwen3NextMTP)  # So the baseline is all vLLM's.
    llm = start(folder, DRAFTS)
    (proposer,) = llm.collective_rpc(lambda worker: worker.model_runner.drafter)
    processor = proposer.model.logits_processor
    heads = {FULL: processor._apply_head}
    for label, asked in HEADS.items():
        install(proposer.model, asked, torch.bfloat16, device)
        heads[label] = processor._apply_head

    def with_each(call: Callable[[], object]) -> dict[str, Callable[[], object]]:
        def switched(label: str) -> object:
            processor._apply_head = heads[label]
            return call()

        return {label: functools.partial(switched, label) for label in heads}

    print(f"{name} at real widths, BF16, batch 1. {describe(device)}\n")
    seconds = race(with_each(record_step(llm, proposer)), device, turn_seconds=0.2)
    rows = []
    for label, time in seconds.items():
        speed, target = seconds[FULL] / time, TARGETS[name].get(label)
        met = verdict(speed, target) if target else "none"
        rows.append([label, f"{1e3 * time:.1f}", f"{speed:.2f}×", met])
    print_table(["Head", "Draft step, ms", "Speed", "Target"], rows)
    if name == "qwen3-next":
        rivals = {"MTP off": functools.partial(answer, start(folder, 0))}
        seconds = race(rivals | with_each(functools.partial(answer, llm)), device, rounds=3)
        print_table(
            ["Head", f"Tokens a second, {DRAFTS} drafts a step"],
            ([label, f"{ANSWER / time:.1f}"] for label, time in seconds.items()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=TARGETS, nargs="?", help="both by default")
    if model := parser.parse_args().model:
        with tempfile.TemporaryDirectory() as folder:
            measure(model, Path(folder))
    else:
        for name in TARGETS:  # A process each, to give the memory back.
            subprocess.run([sys.executable, "-m", "benchmarks.mtp", name], check=True)


if __name__ == "__main__":
    main()
