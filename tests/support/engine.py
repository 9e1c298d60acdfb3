"""Run jobs on a real vLLM, each in a fresh process forked from one that has imported it.

`on` names the engine: "cpu"; "A2", "A3", "950" or "310P" for vllm-ascend over the test double of
that chip; or "cuda" or "npu" for this machine's device.
"""

import contextlib
import functools
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support import ascend, gpu_engine
from tests.support.forks import forked

DEVICES = ("cuda", "npu")
WITHOUT_PLUGIN = {"VLLM_PLUGINS": ascend.PLUGINS}
DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**26,
    "enable_prefix_caching": False,
    "max_logprobs": -1,
    "logprobs_mode": "raw_logits",
}
# Ascend's runner ignores `logprobs_mode`, so no engine is asked for it.
_OFF_THE_CPU = {"logprobs_mode": "raw_logprobs", "gpu_memory_utilization": 0.3}
GRAPH_SIZES = {"max_cudagraph_capture_size": 8}
# Lengths on both sides of each threshold of the CPU kernels.
PROMPTS = [[7 + (31 * i + 17 * length) % 250 for i in range(length)] for length in (2, 9, 70)]


class EngineError(Exception):
    """The child's last error, as `Type: message`. Its traceback is in the captured output."""


def engines(*names):
    """Parameters for a test's `on`. A real device carries its marker, and skips where absent."""
    return [pytest.param(name, marks=engine_marks(name)) for name in names]


def engine_marks(on):
    return [getattr(pytest.mark, on)] if on in DEVICES else []


def half_dtype(model, on):
    """Float16, which allows the tighter tolerance, unless the gated delta net needs BF16."""
    config = Path(model, "config.json")
    recurrent = config.exists() and '"linear_attention"' in config.read_text()
    needs_bf16 = on in ("A2", "A3", "950", "npu") or gpu_engine.is_double(on)
    return "bfloat16" if recurrent and needs_bf16 else "float16"


def in_process(function, *arguments, on="cpu", env=None):
    """Return `function(*arguments)` from a new process. Both must be picklable."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        try:
            with forked(on, env or {}, log.name, _answer, theirs, function, arguments) as child:
                multiprocessing.connection.wait([ours, child.sentinel])
                if not ours.poll():
                    raise RuntimeError("the engine's process died without an answer")
                failed, result = ours.recv()
        finally:
            print(log.read())
    if failed:
        raise EngineError(result)
    return result


def run_engine(job, model, *arguments, on="cpu", env=None, **options):
    """Return `job(llm, *arguments)` for a new `vllm.LLM` with these options, and `graphs`.

    Over the double, only `graphs="by default"` runs the vendor's compiler and fusion passes.
    """
    start = functools.partial(with_engine, job, model, *arguments, on=on, **options)
    return in_process(start, on=on, env=env)


@contextlib.contextmanager
def configured(folder, **options):
    """Yield a current `VllmConfig` on one rank, to build models in with no engine."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs

    options = {"enforce_eager": True, "max_model_len": 128} | options
    config = EngineArgs(str(folder), **options).create_engine_config()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        yield config


def next_logits(llm, prompts=PROMPTS):
    """Return the logits of the token after each prompt, from one batch."""
    from vllm import SamplingParams

    vocab = llm.model_config.get_vocab_size()
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=vocab, detokenize=False)
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    steps = [result.outputs[0].logprobs[0] for result in results]
    return torch.tensor([[step[token].logprob for token in range(vocab)] for step in steps])


def next_logprobs(llm, prompts=PROMPTS):
    """Like `next_logits`, in the form that every engine can give."""
    return next_logits(llm, prompts).log_softmax(-1)


def resident_tensors(model):
    """For `llm.apply_model`: the dtype and shape of each distinct tensor that a module holds."""
    found = {}
    for prefix, module in model.named_modules():
        for name, value in {**module._parameters, **module._buffers, **vars(module)}.items():
            if isinstance(value, torch.Tensor) and value.numel() and "kv_cache" not in name:
                entry = (f"{prefix}.{name}", (str(value.dtype), tuple(value.shape)))
                found.setdefault(value.data_ptr(), entry)
    return dict(found.values())


def with_engine(job, model, *arguments, on="cpu", graphs=False, spawn=False, **options):
    """Like `run_engine`, for a function that is already in a process of its own."""
    from vllm import LLM

    if on != "cpu":
        options = _OFF_THE_CPU | {"dtype": half_dtype(model, on)} | options
    cpus_engine = on == "cpu" or gpu_engine.is_double(on)
    if cpus_engine and not spawn:
        _fork_workers()
    if graphs:
        if cpus_engine:
            _compile_in_pieces()
        options = {"enforce_eager": False, "compilation_config": GRAPH_SIZES} | options
        if on in ascend.CHIPS and graphs != "by default":
            options["additional_config"] = ascend.GRAPH_CONFIG | options.get(
                "additional_config", {}
            )
    options = DEFAULTS | options
    if options["enforce_eager"]:
        never_compile()
    llm = LLM(str(model), **options)
    try:
        return job(llm, *arguments)
    finally:
        with mock.patch("gc.collect"):  # It takes a second, and this process is about to end.
            llm.llm_engine.engine_core.shutdown()


def _fork_workers():
    """vLLM's CPU platform would spawn them, and each would import everything again."""
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def keep_forking(config):
        update(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    type(current_platform).check_and_update_config = staticmethod(keep_forking)


def _compile_in_pieces():
    """As CUDA does. vLLM's CPU platform would put one plain trace in place of that compiler."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def keep_the_pieces(config):
        update(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.compile_sizes = []

    type(current_platform).check_and_update_config = staticmethod(keep_the_pieces)
    FixFunctionalizationPass.__call__ = lambda *_: None  # It saves copies around CUDA's operators.


def never_compile():
    """Even when eager, vLLM would compile helpers of its sampler."""
    os.environ["TORCH_COMPILE_DISABLE"] = "1"
    torch._dynamo.config.disable = True


def _answer(pipe, function, arguments):
    try:
        outcome = False, function(*arguments)
    except Exception as error:
        traceback.print_exc()
        outcome = True, f"{type(error).__name__}: {error}"
    # Plain pickle: the pipe's own would share tensors through this process, which ends now.
    pipe.send_bytes(pickle.dumps(outcome))
