"""Find a model's files, in a folder or on the hub that vLLM would use.

That is ModelScope if `VLLM_USE_MODELSCOPE` is set, and else Hugging Face or its `HF_ENDPOINT`.
"""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.files import model_scope

# Weights in any format, and folders that hold a second copy of a model or its training logs.
BULK = (
    *(f"*.{ending}" for ending in ("safetensors", "bin", "pt", "pth", "gguf", "h5", "msgpack")),
    *("*.ckpt", "*.ot", "*.tflite", "*.onnx*", "onnx/*", "original/*", "runs/*", "coreml/*"),
)
# Sentence Transformers keeps its small layers in folders such as 1_Pooling and 2_Dense.
SMALL_LAYERS = "[1-9]_*/*"
_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model")
MISTRALS_TOKENIZER_FILES = ("tekken.json", "tokenizer.model.v*")


def require_hub_name(model: str) -> None:
    if Path(model).exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise InputError(f"{model} is not a folder; give a model's folder or its hub name")


def locate(model: str, revision: str | None = None, weights: Sequence[str] = ()) -> Path:
    """Return the model's folder. From the hub, fetch its small files and the named `weights`."""
    if Path(model).is_dir():
        return Path(model)
    require_hub_name(model)
    try:
        if not model_scope.chosen():
            revision = _commit(model, revision)
        if weights:
            return _download(model, revision, allow_patterns=list(weights))
        folder = _download(model, revision, ignore_patterns=list(BULK))
        if any(folder.glob(SMALL_LAYERS)):
            _download(model, pinned(folder, revision), allow_patterns=[SMALL_LAYERS])
        return folder
    except InputError:
        raise
    except Exception as error:  # The hub's errors come from several HTTP libraries.
        lookup = "lookup on ModelScope" if model_scope.chosen() else "hub lookup"
        cause = first_line(error)
        raise InputError(f"{model} is not a folder, and the {lookup} failed: {cause}") from error


def pinned(folder: Path, revision: str | None) -> str | None:
    """Return the revision that keeps later downloads in step with what `locate` returned.

    A Hugging Face snapshot is named after its commit. ModelScope takes only branches and tags.
    """
    return revision if model_scope.chosen() else folder.name


def may_be_stale(model: str) -> bool:
    """Whether a file that is already in the model's folder may belong to another revision."""
    return model_scope.chosen() and not model_scope.offline() and not Path(model).is_dir()


def fetch_file(model: str, name: str, revision: str | None) -> Path | None:
    """Download one file of a model on the hub, if it has it."""
    if model_scope.chosen():
        path = locate(model, revision, [glob.escape(name)]) / name
        return path if path.is_file() else None
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except Exception:  # The hub's errors come from several HTTP libraries.
        return None


def file_names(model: str, revision: str | None) -> list[str]:
    """Return the names of a model's files on the hub, or none if it cannot be asked."""
    from huggingface_hub import list_repo_files

    try:
        return (model_scope.file_names if model_scope.chosen() else list_repo_files)(
            model, revision=revision
        )
    except Exception:  # The hub's errors come from several HTTP libraries.
        return []


def _download(model: str, revision: str | None, **patterns: Any) -> Path:
    if model_scope.chosen():
        return model_scope.download(model, revision, **patterns)
    from huggingface_hub import constants, snapshot_download

    if constants.HF_HUB_OFFLINE:
        # Ask for no file: the cache may lack some that vLLM never fetched, such as a README.
        patterns = {"local_files_only": True, "ignore_patterns": ["*"]}
    return Path(snapshot_download(model, revision=revision, **patterns))


def _commit(model: str, revision: str | None) -> str | None:
    """Name the commit that Transformers loads. A mirror may list another that it lacks."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
    except errors.EntryNotFoundError:  # Mistral's own format has no such file.
        return revision


def has_only_mistrals_tokenizer(folder: Path) -> bool:
    return _has_any(folder, MISTRALS_TOKENIZER_FILES) and not _has_any(folder, _TOKENIZER_FILES)


def _has_any(folder: Path, patterns: Sequence[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    usual = _has_any(folder, _TOKENIZER_FILES)
    if not (usual or has_only_mistrals_tokenizer(folder)):  # Transformers would make one up.
        raise InputError(f"{folder} has no tokenizer; copy the model's tokenizer files into it")
    try:
        found = AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if usual else None
        if found is not None and type(found).__name__ != "MistralCommonBackend":
            return found
        from vllm_ext_ascend.files.tekken import MistralTokenizer

        return MistralTokenizer.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises bare exceptions.
        cause = first_line(error)
        raise InputError(f"cannot load the tokenizer in {folder}: {cause}") from error
