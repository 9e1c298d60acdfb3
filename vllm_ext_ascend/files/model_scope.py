"""Read from ModelScope, the hub that vLLM uses in place of Hugging Face's if a variable says so."""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.side_files import is_side_file

VARIABLE = "VLLM_USE_MODELSCOPE"
_LONGEST_HEADER = 100_000_000  # In bytes, by the safetensors format.
_TIMEOUT_SECONDS = 60
_READ_IF_THERE = (".json", ".jinja", ".model", ".safetensors", ".bin")


def chosen() -> bool:
    """Read the variable as vLLM does."""
    return os.environ.get(VARIABLE, "").strip().lower() in ("1", "true")


def offline() -> bool:
    """vLLM applies Hugging Face's switch to both hubs."""
    return bool(import_module("huggingface_hub.constants").HF_HUB_OFFLINE)


def download(model: str, revision: str | None, **patterns: Sequence[str]) -> Path:
    """Return the model's folder in ModelScope's cache, which all its revisions may share."""
    client = _module("snapshot_download")
    lists = {name: list(values) for name, values in patterns.items()}
    with contextlib.redirect_stdout(sys.stderr):  # It prints, and a command's output may be JSON.
        folder = Path(
            client.snapshot_download(model, revision=revision, local_files_only=offline(), **lists)
        )
    if not offline() and "allow_patterns" not in patterns:  # Once, with the small files.
        _refuse_other_revisions(folder, model, revision)
    return folder


def _refuse_other_revisions(folder: Path, model: str, revision: str | None) -> None:
    """A client before 1.38 leaves their files in the folder, where loaders would read them."""
    api, revision, cookies, endpoint = _connect(model, revision)
    listed = api.get_model_files(model, revision, use_cookies=cookies or False, endpoint=endpoint)
    for name in sorted({path.name for path in folder.iterdir()} - {f["Path"] for f in listed}):
        if name.endswith(_READ_IF_THERE) and not is_side_file(folder / name):
            raise InputError(
                f"{folder} holds {name}, which revision {revision} of {model} lacks; delete that "
                "folder, or set MODELSCOPE_CACHE to another for each revision"
            )


def _connect(model: str, revision: str | None) -> tuple[Any, str, Any, str]:
    """Return the client, the revision's name, the cookies and the address."""
    api = _module("api").HubApi()
    endpoint, cookies = api.get_endpoint_for_read(model), api.get_cookies()
    valid = api.get_valid_revision(model, revision, cookies=cookies, endpoint=endpoint)
    return api, valid, cookies, endpoint


def file_names(model: str, revision: str | None) -> list[str]:
    if offline():
        return []
    return [file["Path"] for file in _module("api").HubApi().get_model_files(model, revision)]


def tensor_entries(model: str, revision: str | None, shards: Sequence[str]) -> dict[str, Any]:
    """Return what the shards' headers say of each tensor, and download no weights."""
    import requests

    if offline():
        raise ConnectionError("HF_HUB_OFFLINE is set, and the cache lacks a shard")
    url_of = _module("file_download").get_file_download_url
    _, revision, cookies, endpoint = _connect(model, revision)

    def header(shard: str) -> dict[str, Any]:
        url = url_of(model, shard, revision, endpoint)
        # Some of its servers ignore a range, so this reads the file's start and hangs up.
        with requests.get(url, cookies=cookies, stream=True, timeout=_TIMEOUT_SECONDS) as reply:
            reply.raise_for_status()
            reply.raw.decode_content = True
            length = int.from_bytes(reply.raw.read(8), "little")
            if not 0 < length <= _LONGEST_HEADER:
                raise ValueError(f"{shard} is not a safetensors file")
            return dict(json.loads(reply.raw.read(length)))

    with ThreadPoolExecutor(8) as pool:
        entries = {name: entry for each in pool.map(header, shards) for name, entry in each.items()}
    entries.pop("__metadata__", None)
    return entries


def _module(name: str) -> Any:
    try:
        return import_module(f"modelscope.hub.{name}")
    except ImportError as error:
        raise InputError(
            f"{VARIABLE} is set, but modelscope cannot be imported ({error}); run "
            "`pip install modelscope`, or unset it"
        ) from error
