"""A model's safetensors files: their headers, and single tensors or rows."""

import functools
import glob
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.files import hub, mistral, model_scope
from vllm_ext_ascend.files.disk import read_json
from vllm_ext_ascend.files.side_files import is_side_file

if TYPE_CHECKING:
    import torch

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Header:
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"

    @property
    def bits(self) -> int:
        match = re.search(r"\d+", self.dtype)
        return int(match[0]) if match else 8


def open_file(path: Path, framework: str = "pt") -> Any:
    if not path.is_file():
        raise InputError(f"{path} is missing; check the path, or copy or download it again")
    try:
        return safe_open(path, framework)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is truncated or is not a safetensors file ({error}); copy or download it again"
        ) from error


def read_headers(path: Path) -> dict[str, Header]:
    with open_file(path, "numpy") as file:  # Headers need no torch, which is slow to import.
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {name: Header(s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}


class Checkpoint:
    """A model in a folder or on the hub. Shards are downloaded when they are first needed."""

    def __init__(self, model: str, revision: str | None = None, *, bare: bool = False) -> None:
        """With `bare`, only the tensors are read, and the folder needs no `config.json`."""
        self.folder = hub.locate(model, revision)
        self._fetch = functools.partial(hub.locate, model, hub.pinned(self.folder, revision))
        self._may_be_stale = hub.may_be_stale(model)
        self.config = {} if bare else read_json(self.folder / "config.json")
        self._headers: dict[str, dict[str, Header]] = {}
        self._listed: dict[str, str] = {}
        if (self.folder / INDEX).exists():
            self._listed = read_json(self.folder / INDEX).get("weight_map", {})
            self.shards = sorted(set(self._listed.values()))
        elif self.file(SINGLE).exists():
            self.shards = [SINGLE]
        else:
            self._fetch(["*.safetensors"])
            files = sorted(self.folder.glob("*.safetensors"))
            self.shards = [path.name for path in files if not is_side_file(path)]
        if not self.shards:
            raise InputError(f"{model} has no safetensors weights; save the model in that format")
        if outside := [shard for shard in self.shards if Path(shard).name != shard]:
            raise InputError(f"{INDEX} names {outside[0]}; shards must lie beside it")
        self.shard_of = self._listed or self._find_shards(self.shards)

    def file(self, name: str) -> Path:
        """Return the path of one of the model's files, which is there if the model has it."""
        if self._may_be_stale or not (self.folder / name).exists():
            self._fetch([glob.escape(name)])
        return self.folder / name

    def _find_shards(self, shards: Iterable[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for shard in shards:
            for name in self.shard_headers(shard):
                if found.setdefault(name, shard) != shard:
                    raise InputError(f"{name} is in both {found[name]} and {shard}; keep one")
        return found

    def shard_headers(self, shard: str) -> dict[str, Header]:
        if shard not in self._headers:
            headers = read_headers(self.file(shard))
            for name, listed_in in self._listed.items():
                if listed_in == shard and name not in headers:
                    raise InputError(f"{name} is missing from {shard}, where {INDEX} lists it")
            self._headers[shard] = headers
        return self._headers[shard]

    def header(self, name: str) -> Header:
        return self.shard_headers(self.shard_of[name])[name]

    def headers(self) -> dict[str, Header]:
        """Return every tensor's header, which proves each shard present and whole."""
        self.shard_of = self._find_shards(self.shards)
        return {name: self.header(name) for name in self.shard_of}

    def read(self, name: str) -> "torch.Tensor":
        """Return a view of the file, whose pages leave memory with it."""
        return next(self.read_many([name]))[1]

    def read_many(self, names: Iterable[str]) -> Iterator[tuple[str, "torch.Tensor"]]:
        """Yield views in the order of `names`, opening a shard once for each run of its names."""
        for shard, run in itertools.groupby(names, self.shard_of.__getitem__):
            self.shard_headers(shard)
            with open_file(self.folder / shard) as file:
                for name in run:
                    yield name, file.get_tensor(name)

    def read_rows(self, name: str, rows: Sequence[int]) -> "torch.Tensor":
        import torch

        self.header(name)
        with open_file(self.folder / self.shard_of[name]) as file:
            view = file.get_slice(name)
            return torch.cat([view[row : row + 1] for row in rows])


def has_weights(folder: Path) -> bool:
    return any(not is_side_file(path) for path in folder.glob("*.safetensors"))


def model_headers(
    model: str, revision: str | None = None, load_format: str = "auto"
) -> dict[str, Header]:
    """Return the headers of the files that vLLM loads. Downloading those is vLLM's business."""
    folder = hub.locate(model, revision)
    own = mistral.weight_files(model, revision, folder) * (load_format in ("auto", "mistral"))
    index = folder / (mistral.INDEX if own else INDEX)
    listed = read_json(index).get("weight_map", {}) if index.exists() else {}
    shards = sorted(set(listed.values())) or own or [SINGLE]
    here = all((folder / shard).exists() for shard in shards) and not hub.may_be_stale(model)
    if Path(model).is_dir() or here:
        headers = _local_headers(folder, shards if own else None)
    else:
        try:
            headers = _remote_headers(model, hub.pinned(folder, revision), shards, bool(own))
        except Exception as error:  # The hub's errors come from several HTTP libraries.
            raise InputError(
                f"cannot read the tensor headers of {model} ({first_line(error)}); download it, "
                "and give its folder"
            ) from error
    return {mistral.usual_leaf(name): header for name, header in headers.items()}


def _local_headers(folder: Path, shards: list[str] | None) -> dict[str, Header]:
    if shards:
        return {name: h for shard in shards for name, h in read_headers(folder / shard).items()}
    checkpoint = Checkpoint(str(folder), bare=True)
    headers = checkpoint.headers()
    # With no index, vLLM also loads what lies beside a single file, such as a drafter's tensors.
    for path in () if (folder / INDEX).exists() else sorted(folder.glob("*.safetensors")):
        if path.name not in checkpoint.shards and not is_side_file(path):
            headers = read_headers(path) | headers
    return headers


def _remote_headers(
    model: str, revision: str | None, shards: Sequence[str], by_name: bool
) -> dict[str, Header]:
    if model_scope.chosen():
        entries = model_scope.tensor_entries(model, revision, shards)
        return {name: Header(e["dtype"], tuple(e["shape"])) for name, e in entries.items()}
    from huggingface_hub import get_safetensors_metadata, parse_safetensors_file_metadata

    if by_name:
        files = [parse_safetensors_file_metadata(model, name, revision=revision) for name in shards]
    else:
        files = [*get_safetensors_metadata(model, revision=revision).files_metadata.values()]
    return {n: Header(t.dtype, tuple(t.shape)) for f in files for n, t in f.tensors.items()}
