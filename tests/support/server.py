"""Start `vllm-ext-ascend serve` as a user would, with settings that make it quick."""

from examples.server import COMMAND, serving

QUICK = ["--enforce-eager", "--max-model-len", "1024", "--max-num-batched-tokens", "1024"]
ENV = {
    "TORCH_COMPILE_DISABLE": "1",
    # The worker runs inside the engine's process, which saves importing vLLM once more.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def server(model, log, *options):
    return serving([COMMAND, "serve", model, *QUICK, *options], log, ENV)


def error_message(reply, status=400):
    """Return the message of an error in vLLM's shape."""
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error["message"]
