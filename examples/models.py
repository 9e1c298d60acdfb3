"""Download a whole model, so that a server can start from its folder."""

from pathlib import Path

from vllm_ext_ascend.files import hub


def download(model: str) -> Path:
    hub.locate(model)  # Asking for weights brings no tokenizer.
    return hub.locate(model, weights=["*.safetensors"])
