"""`text` among many options, with and without sharing a prompt's unfilled block."""

import argparse
import random
import statistics
import time
from pathlib import Path
from unittest import mock

from benchmarks.decisions import INSTRUCTIONS
from benchmarks.timing import default_device, describe, print_table, verdict
from vllm_ext_ascend.decisions.fitting.examples import read_examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path, help="BANKING77's test.csv")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--options", type=int, nargs="+", default=[4, 77])
    parser.add_argument("--decisions", type=int, default=3, help="after the one for the priors")
    arguments = parser.parse_args()

    from vllm import LLM

    from vllm_ext_ascend import Decider
    from vllm_ext_ascend.decisions import tails

    llm = LLM(arguments.model, enforce_eager=True, max_model_len=1024, kv_cache_memory_bytes=2**30)
    with mock.patch.object(tails, "available", return_value=False):
        whole_blocks = Decider(llm)
    deciders = whole_blocks, Decider(llm)
    tests, draw, rows = read_examples(arguments.test), random.Random(0), []
    for count in arguments.options:
        criteria = dict.fromkeys(draw.sample(sorted({test.label for test in tests}), count))
        asked = {"q": {"type": "choice", "instructions": INSTRUCTIONS, "criteria": criteria}}
        times: tuple[list[float], list[float]] = [], []
        for test in draw.sample(tests, 1 + arguments.decisions):
            for decider, seconds in zip(deciders, times, strict=True):
                start = time.perf_counter()
                decider.decide([test.text], asked, use_tqdm=False)
                seconds.append(time.perf_counter() - start)
        without, shared = (statistics.median(seconds[1:]) for seconds in times)
        gain = without / shared
        rows.append([count, f"{without:.2f}", f"{shared:.2f}", f"{gain:.1f}×", verdict(gain, 1.03)])
    print(f"\n{arguments.model}. {describe(default_device())}\n")
    print_table(["Options", "Whole blocks, s", "Last block too, s", "Speed", "Target"], rows)


if __name__ == "__main__":
    main()
