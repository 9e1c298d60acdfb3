"""Our drafters against upstream's, in turns in one engine: a draft step, then whole answers."""

import argparse
import copy
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_USE_V2_MODEL_RUNNER="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    TORCH_COMPILE_DISABLE="1",
)

import torch
from safetensors.torch import save_file
from vllm import LLM, SamplingParams
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.model_executor.models.longcat_flash_mtp import LongCatFlashMTP
from vllm.model_executor.models.qwen3_next_mtp import Qwen3NextMTP
from vllm.utils.torch_utils import set_default_torch_dtype

from benchmarks.planted import DRAFT_ROWS, PlantedLoader, save_config
from benchmarks.timing import default_device, describe, print_table, race, verdict
from vllm_ext_ascend.draft import spec as draft_spec
from vllm_ext_ascend.settings import Settings

UPSTREAM = {"qwen3-next": Qwen3NextMTP, "longcat": LongCatFlashMTP}
ROWS = f"{DRAFT_ROWS:,} rows"
TARGETS = {"qwen3-next": {ROWS: 2.0, "int4": 1.5}, "longcat": {ROWS: 1.6}}
DRAFTS, ANSWER = 2, 16


def start(folder: Path, drafts: int) -> LLM:
    return LLM(
        str(folder),
        load_format="planted",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=256,
        max_num_seqs=1,
        kv_cache_memory_bytes=2**28,
        enable_prefix_caching=False,
        speculative_config={"method": "mtp", "num_speculative_tokens": drafts} if drafts else None,
    )


def answer(llm: LLM, tokens: int = ANSWER) -> None:
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": [100, 101]}, params, use_tqdm=False)
    assert list(result.outputs[0].token_ids) == list(range(102, 102 + tokens))


def add_drafter(runner: Any, model_class: type, settings: Settings) -> Callable[[], None]:
    """Build another drafter on the first one's cache, and return a call that switches to it."""
    config, proposer = copy.copy(runner.vllm_config), runner.drafter
    config.model_config = copy.deepcopy(config.model_config)
    draft_spec.resolve(config, settings)
    layers = config.compilation_config.static_forward_context
    own = {id(module) for module in proposer.model.modules()}
    replaced = {name: layers.pop(name) for name in list(layers) if id(layers[name]) in own}
    with set_default_torch_dtype(torch.bfloat16), runner.device:
        model = initialize_model(config, model_class=model_class)
        PlantedLoader(config.load_config).load_weights(model, config.model_config)
        process_weights_after_loading(model, config.model_config, runner.device)
    model.lm_head, model.model.embed_tokens = runner.model.lm_head, runner.model.model.embed_tokens
    added = {name: layers[name] for name in replaced}
    for name, layer in added.items():
        first = vars(replaced[name])  # The engine has since given it a cache, and more.
        vars(layer).update(
            {k: v for k, v in first.items() if k == "kv_cache" or k not in vars(layer)}
        )

    def switch() -> None:
        proposer.model = model
        layers.update(added)

    switch()
    return switch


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
    device, vocabulary = default_device(), folder / "draft_vocab"
    save_config(name, folder)
    save_file({"token_ids": torch.arange(DRAFT_ROWS)}, vocabulary)
    llm = start(folder, DRAFTS)
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    ours = {ROWS: Settings(draft_vocab=vocabulary)}
    if name == "qwen3-next":  # LongCat's drafters are too large to hold so many.
        ours = {"full head": Settings(), **ours, "int4": Settings(draft_head="int4")}
    ours[f"{ROWS}, int4"] = Settings(draft_vocab=vocabulary, draft_head="int4")
    our_class = type(runner.drafter.model)
    switches = {"upstream": add_drafter(runner, UPSTREAM[name], Settings())}
    switches |= {label: add_drafter(runner, our_class, ours[label]) for label in ours}

    def with_each(call: Callable[[], object]) -> dict[str, Callable[[], object]]:
        def switched(label: str) -> object:
            switches[label]()
            return call()

        return {label: functools.partial(switched, label) for label in switches}

    print(f"{name} at real widths, BF16, batch 1. {describe(device)}\n")
    seconds = race(with_each(record_step(llm, runner.drafter)), device, turn_seconds=0.3)
    rows = []
    for label, time in seconds.items():
        speed, target = seconds["upstream"] / time, TARGETS[name].get(label)
        met = verdict(speed, target) if target else "none"
        rows.append([label, f"{1e3 * time:.1f}", f"{speed:.2f}×", met])
    print_table(["Drafter", "Draft step, ms", "Speed", "Target"], rows)
    if name == "qwen3-next":
        rivals = {"MTP off": functools.partial(answer, start(folder, 0))}
        seconds = race(rivals | with_each(functools.partial(answer, llm)), device, rounds=3)
        print_table(
            ["Drafter", f"Tokens a second, {DRAFTS} drafts a step"],
            ([label, f"{ANSWER / time:.1f}"] for label, time in seconds.items()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=UPSTREAM, nargs="?", help="both by default")
    if model := parser.parse_args().model:
        with tempfile.TemporaryDirectory() as folder:
            measure(model, Path(folder))
    else:
        for name in UPSTREAM:  # A process each, to give the memory back.
            subprocess.run([sys.executable, "-m", "benchmarks.mtp", name], check=True)


if __name__ == "__main__":
    main()
