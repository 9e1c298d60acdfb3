"""Run one model of a comparison through vLLM.

vLLM's API would make a Python object of each of a window's millions of logits, so the worker saves
them to a file.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vllm_ext_ascend.errors import InputError

ANSWER_TOKENS = 48


@dataclass(frozen=True)
class Job:
    """The logits of window N go to `N.pt` in `folder`, and each worker's bytes to a `.held` file.

    `no_thought` are the tokens of an empty thought, for a model that begins one unasked.
    """

    model: str
    options: list[str]
    context: int
    windows: list[list[int]]
    prompts: list[list[int]]
    folder: Path
    no_thought: list[int]


class Recorder:
    """vLLM mixes this class into its workers."""

    get_model: Any
    rank: int

    def ext_ascend_weigh(self, folder: str) -> None:
        model = self.get_model()
        storages = (parameter.untyped_storage() for parameter in model.parameters())
        held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        for layer in model.modules():  # A CPU moves dense weights into oneDNN.
            if hasattr(layer, "cpu_linear") and not layer.weight.numel():
                weights = layer.output_size_per_partition * layer.input_size_per_partition
                held += weights * layer.params_dtype.itemsize
        Path(folder, f"{self.rank}.held").write_text(str(held))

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

        # In each piece of a prompt, the sampler's one row comes before the prompt's rows.
        if self._ext_ascend_logits and get_tensor_model_parallel_rank() == 0:
            torch.save(torch.cat(self._ext_ascend_logits[1::2]), path)
        self._ext_ascend_logits.clear()


def run(llm: Any, job: Job) -> list[list[int]]:
    """Save the windows' logits, and return the greedy answers."""
    from vllm import SamplingParams

    if llm.model_config.runner_type != "generate":
        raise InputError("it is no generative model, and so has no logits to compare")
    greedy = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, detokenize=False)

    def answer(prompts: list[list[int]]) -> list[list[int]]:
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    answers = answer(job.prompts)
    for number, prompt in enumerate(job.prompts):
        if job.no_thought and job.no_thought[0] in answers[number][:2]:
            (answers[number],) = answer([prompt + job.no_thought])
    llm.collective_rpc("ext_ascend_weigh", args=(str(job.folder),))
    llm.collective_rpc("ext_ascend_record")
    scored = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    for number, window in enumerate(job.windows):
        llm.generate({"prompt_token_ids": window}, scored, use_tqdm=False)
        path = job.folder / f"{number}.pt"
        llm.collective_rpc("ext_ascend_save", args=(str(path),))
        if len(torch.load(path, mmap=True)) < len(window) - 1:
            raise InputError("vLLM cut a window into pieces; raise --max-num-batched-tokens")
    return answers


def start_and_run(job: Job) -> list[list[int]]:
    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    own = ["--model", job.model, "--max-model-len", str(job.context), "--max-num-seqs", "8"]
    own += ["--enforce-eager", "--no-enable-prefix-caching", "--kv-cache-memory-bytes", str(2**30)]
    own += ["--worker-extension-cls", f"{__name__}.Recorder"]
    given, usual = parser.parse_args(own + job.options), parser.parse_args([])
    return run(LLM(**{k: v for k, v in vars(given).items() if v != getattr(usual, k)}), job)
