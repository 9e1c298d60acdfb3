"""Run jobs on a real vLLM, each in a fresh process forked from one that has imported it."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])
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
# Lengths on both sides of each threshold of the CPU kernels.
PROMPTS = [[7 + (31 * i + 17 * length) % 250 for i in range(length)] for length in (2, 9, 70)]


class EngineError(Exception):
    """The child's last error, as `Type: message`. Its traceback is in the captured output."""


def in_process(function, *arguments, env=None):
    """Return `function(*arguments)` from a new process. Both must be picklable."""
    ours, theirs = _CONTEXT.Pipe(duplex=False)
    child = _CONTEXT.Process(target=_serve, args=(theirs, env or {}, function, arguments))
    child.start()
    theirs.close()
    try:
        failed, result, output = _receive(ours)
    finally:
        child.kill()
        child.join()
    print(output)
    if failed:
        raise EngineError(result)
    return result


def run_engine(job, model, *arguments, env=None, **options):
    """Return `job(llm, *arguments)` for a new `vllm.LLM`."""
    return in_process(functools.partial(with_engine, job, model, *arguments, **options), env=env)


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


def resident_tensors(model):
    """For `llm.apply_model`: the dtype and shape of each distinct tensor that a module holds."""
    found = {}
    for prefix, module in model.named_modules():
        for name, value in {**module._parameters, **module._buffers, **vars(module)}.items():
            if isinstance(value, torch.Tensor) and value.numel() and "kv_cache" not in name:
                entry = (f"{prefix}.{name}", (str(value.dtype), tuple(value.shape)))
                found.setdefault(value.data_ptr(), entry)
    return dict(found.values())


def with_engine(job, model, *arguments, **options):
    """Like `run_engine`, for a function that is already in a process of its own."""
    from vllm import LLM

    options = DEFAULTS | options
    if options["enforce_eager"]:  # Even then, vLLM would compile helpers of its sampler.
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        torch._dynamo.config.disable = True
    llm = LLM(str(model), **options)
    try:
        return job(llm, *arguments)
    finally:
        llm.llm_engine.engine_core.shutdown()


def _serve(pipe, env, function, arguments):
    os.environ.update(env)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        try:
            outcome = False, function(*arguments)
        except Exception as error:
            traceback.print_exc()
            outcome = True, f"{type(error).__name__}: {error}"
        sys.stdout.flush()
        log.seek(0)
        # Plain pickle: the pipe's own would share tensors through this process, which ends now.
        pipe.send_bytes(pickle.dumps((*outcome, log.read())))


def _receive(pipe):
    try:
        return pipe.recv()
    except EOFError:
        raise RuntimeError("the engine's process died without an answer") from None
