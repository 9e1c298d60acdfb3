"""One step of an MTP drafter, with each kind of head and of layers, against vLLM's own."""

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

from benchmarks.planted import save_config
from benchmarks.timing import default_device, describe, print_table, race, verdict
from vllm_ext_ascend.draft.install import install
from vllm_ext_ascend.draft.spec import DraftSpec

DRAFT_ROWS = 32768
FULL, ROWS = "Full", f"{DRAFT_ROWS:,} rows"
HEADS = {
    "int4": DraftSpec(token_ids=None, int4=True),
    ROWS: DraftSpec(token_ids=list(range(DRAFT_ROWS)), int4=False),
    f"{ROWS}, int4": DraftSpec(token_ids=list(range(DRAFT_ROWS)), int4=True),
}
LAYERS = {"BF16": {}, "int8": {"draft_weights": "int8"}}
TARGETS = {
    "qwen3-next": {f"BF16: {ROWS}": 2.0, "BF16: int4": 2.0, "int8: int4": 2.2},
    "longcat": {f"BF16: {ROWS}": 1.6},
}


def record_step(llm: LLM, proposer: Any) -> Callable[[], object]:
    """Return a call that repeats one of the engine's own one-token draft steps."""
    calls, forward = [], proposer.model.forward

    def recording(**inputs: Any) -> Any:
        calls.append((get_forward_context(), inputs))
        return forward(**inputs)

    proposer.model.forward = recording
    params = SamplingParams(max_tokens=1, detokenize=False)
    llm.generate({"prompt_token_ids": [100, 101]}, params, use_tqdm=False)
    del proposer.model.forward
    context, inputs = calls[-1]
    assert len(inputs["input_ids"]) == 1

    @torch.inference_mode()
    def step() -> object:
        with override_forward_context(context):
            return proposer.model.compute_logits(proposer.model(**inputs)).argmax(-1)

    return step


def steps_of(folder: Path, layers: str) -> dict[str, Callable[[], object]]:
    """Start an engine, and return its draft step with each head."""
    llm = offline.start(
        str(folder),
        load_format="planted",
        skip_tokenizer_init=True,
        speculative_config={"method": "mtp", "num_speculative_tokens": 2},
        hf_overrides={"ext_ascend": LAYERS[layers]},
    )
    (proposer,) = llm.collective_rpc(lambda worker: worker.model_runner.drafter)
    processor, step = proposer.model.logits_processor, record_step(llm, proposer)

    def with_head(head: Callable[..., torch.Tensor]) -> object:
        processor._apply_head = head
        return step()

    steps: dict[str, Callable[[], object]] = {}
    steps[f"{layers}: {FULL}"] = functools.partial(with_head, processor._apply_head)
    for label, asked in HEADS.items():
        install(proposer.model, asked, torch.bfloat16, default_device())
        steps[f"{layers}: {label}"] = functools.partial(with_head, processor._apply_head)
    return steps


def all_steps(name: str, folder: Path) -> dict[str, Callable[[], object]]:
    save_config(name, folder)
    load_general_plugins()
    ModelRegistry.register_model("Qwen3NextMTP", Qwen3NextMTP)  # So the baseline is all vLLM's.
    return steps_of(folder, "BF16") | steps_of(folder, "int8")


def measure(name: str, steps: dict[str, Callable[[], object]]) -> None:
    device = default_device()
    print(f"{name} at real widths, batch 1. {describe(device)}\n")
    seconds, rows = race(steps, device, turn_seconds=0.2), []
    for label, time in seconds.items():
        speed, target = seconds[f"BF16: {FULL}"] / time, TARGETS[name].get(label)
        met = verdict(speed, target) if target else "none"
        rows.append([*label.split(": "), f"{1e3 * time:.1f}", f"{speed:.2f}×", met])
    print_table(["Layers", "Head", "Draft step, ms", "Speed", "Target"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=TARGETS, nargs="?", help="both by default")
    if model := parser.parse_args().model:
        with tempfile.TemporaryDirectory() as folder:
            measure(model, all_steps(model, Path(folder)))
    else:
        for name in TARGETS:  # A process each, to give the memory back.
            subprocess.run([sys.executable, "-m", "benchmarks.mtp", name], check=True)


if __name__ == "__main__":
    main()
