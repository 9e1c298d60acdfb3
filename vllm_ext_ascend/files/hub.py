"""Find a model's files, in a folder or on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_ext_ascend.errors import InputError, first_line

# Weights in any format, and folders that hold a second copy of a model or its training logs.
BULK = (
    *(f"*.{ending}" for ending in ("safetensors", "bin", "pt", "pth", "gguf", "h5", "msgpack")),
    *("*.ckpt", "*.ot", "*.tflite", "*.onnx*", "onnx/*", "original/*", "runs/*", "coreml/*"),
)
# Sentence Transformers keeps its small layers in folders such as 1_Pooling and 2_Dense.
SMALL_LAYERS = "[1-9]_*/*"


def require_hub_name(model: str) -> None:
    if Path(model).exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise InputError(f"{model} is not a folder; give a model's folder or its hub name")


def locate(model: str, revision: str | None = None, weights: Sequence[str] = ()) -> Path:
    """Return the model's folder. From the hub, fetch its small files and the named `weights`."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    require_hub_name(model)
    try:
        revision = _commit(model, revision)
        if weights:
            return Path(snapshot_download(model, revision=revision, allow_patterns=list(weights)))
        folder = Path(snapshot_download(model, revision=revision, ignore_patterns=list(BULK)))
        if any(folder.glob(SMALL_LAYERS)):
            snapshot_download(model, revision=folder.name, allow_patterns=SMALL_LAYERS)
        return folder
    except Exception as error:  # The hub's errors come from several HTTP libraries.
        cause = first_line(error)
        raise InputError(f"{model} is not a folder, and the hub lookup failed: {cause}") from error


def _commit(model: str, revision: str | None) -> str | None:
    """Name the commit that Transformers loads. A mirror may list another that it lacks."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
    except errors.EntryNotFoundError:  # Mistral's own format has no such file.
        return revision


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # Without any of these files, Transformers would make up an empty tokenizer.
    if not any(any(folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model")):
        raise InputError(f"{folder} has no tokenizer; copy the model's tokenizer files into it")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises bare exceptions.
        cause = first_line(error)
        raise InputError(f"cannot load the tokenizer in {folder}: {cause}") from error
