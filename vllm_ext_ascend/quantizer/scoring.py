"""Run one model of a comparison through vLLM, in a process of its own: `python -m ... JOB`.

vLLM's API would make a Python object of each of a window's millions of logits, so the worker saves
them to a file.
"""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vllm_ext_ascend.errors import InputError

ANSWER_TOKENS = 48


@dataclass(frozen=True)
class Job:
    """The logits of window N go to `N.pt` in `folder`."""

    model: str
    options: list[str]
    context: int
    windows: list[list[int]]
    prompts: list[list[int]]
    folder: Path


class Recorder:
    """vLLM mixes this class into its workers."""

    get_model: Any

    def ext_ascend_record(self) -> None:
        model, self._ext_ascend_logits = self.get_model(), list[torch.Tensor]()
        compute = model.compute_logits

        def compute_logits(*arguments: Any, **keywords: Any) -> torch.Tensor | None:
            if (logits := compute(*arguments, **keywords)) is not None:
                self._ext_ascend_logits.append(logits.to("cpu", copy=True))
            return logits

        model.compute_logits = compute_logits

    def ext_ascend_save(self, path: str) -> None:
        from vllm.distributed import get_tensor_model_parallel_rank

        # The sampler's one row comes first, and the prompt's after it.
        if self._ext_ascend_logits and get_tensor_model_parallel_rank() == 0:
            torch.save(self._ext_ascend_logits[-1], path)
        self._ext_ascend_logits.clear()


RECORDER = f"{__spec__.name}.Recorder"


def run(llm: Any, job: Job) -> list[list[int]]:
    """Save the windows' logits, and return the greedy answers."""
    from vllm import SamplingParams

    if llm.model_config.runner_type != "generate":
        raise InputError("it is no generative model, and so has no logits to compare")
    greedy = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, detokenize=False)
    prompts = [{"prompt_token_ids": prompt} for prompt in job.prompts]
    results = llm.generate(prompts, greedy, use_tqdm=False)
    llm.collective_rpc("ext_ascend_record")
    scored = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    for number, window in enumerate(job.windows):
        llm.generate({"prompt_token_ids": window}, scored, use_tqdm=False)
        path = job.folder / f"{number}.pt"
        llm.collective_rpc("ext_ascend_save", args=(str(path),))
        if len(torch.load(path, mmap=True)) < len(window) - 1:
            raise InputError("vLLM cut a window into pieces; raise --max-num-batched-tokens")
    return [list(result.outputs[0].token_ids) for result in results]


def _start(job: Job) -> Any:
    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    own = ["--model", job.model, "--max-model-len", str(job.context), "--max-num-seqs", "8"]
    own += ["--enforce-eager", "--no-enable-prefix-caching", "--kv-cache-memory-bytes", str(2**30)]
    own += ["--worker-extension-cls", RECORDER]
    given, usual = parser.parse_args(own + job.options), parser.parse_args([])
    return LLM(**{key: value for key, value in vars(given).items() if value != getattr(usual, key)})


def main() -> None:
    path = Path(sys.argv[1])
    job = pickle.loads(path.read_bytes())
    answers = run(_start(job), job)
    path.with_suffix(".answers").write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    main()
