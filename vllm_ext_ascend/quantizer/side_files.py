"""Choose the files that travel with a model's weights."""

import copy
import shutil
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.settings import KEY

_NEEDED = (
    *("tokenizer*.json", "*.model", "*.tiktoken", "*.spm", "*vocab.*", "merges.txt", "*.codes"),
    *("tekken.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "*.jinja"),
    *("generation_config.json", "*processor_config.json", "modules.json", "sentence_*config.json"),
    *("config_sentence_transformers.json", "readme.md", "licen[cs]e*", "notice*", "*policy*"),
)
# Sentence Transformers keeps small layers of its own in numbered folders.
_NEEDED_FOLDERS = ("[0-9]_*/*", "additional_chat_templates/*")
_UNREMARKABLE = ("config.json", "*.index.json", ".*", "*/.*", "*__pycache__/*")
_NAMING_KEYS = ("head", "draft_vocab")


class SideFiles:
    """`config` is the source's, with the files that it names where the output has them."""

    def __init__(self, source: Source) -> None:
        folder = source.folder
        self.config: dict[str, Any] = copy.deepcopy(source.config)
        self.copied = dict(self._named_files(source))
        self.left_out: list[str] = []
        remote_code = any(
            b'"auto_map"' in path.read_bytes() for path in folder.glob("*config.json")
        )
        patterns = _NEEDED + ("*.py",) * remote_code
        if hub.has_only_mistrals_tokenizer(folder):  # Beside another, it would stop vLLM.
            patterns += hub.MISTRALS_TOKENIZER_FILES
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder).as_posix()
            if not path.is_file() or name in self.copied or name in source.checkpoint.shards:
                continue
            if path.parent == folder:
                needed = _matches(name.lower(), patterns)
                needed &= not _matches(name, hub.BULK)
            else:
                needed = _matches(name, _NEEDED_FOLDERS)
            if needed:
                self.copied[name] = path
            elif not _matches(name, _UNREMARKABLE):
                self.left_out.append(name.partition("/")[0] + "/" * ("/" in name))
        self.left_out = list(dict.fromkeys(self.left_out))

    def _named_files(self, source: Source) -> Iterator[tuple[str, Path]]:
        settings = self.config.get(KEY)
        if not isinstance(settings, dict):
            return
        if isinstance(settings.get("heads"), str):
            yield from _folder_of_heads(settings, source.folder)
        heads = settings["heads"] if isinstance(settings.get("heads"), dict) else {}
        # A head's name may be any text, so a file from outside the folder is named by its number.
        entries = [(settings, key, key, key) for key in _NAMING_KEYS]
        entries += [(heads, key, f"heads.{key}", f"head-{n}") for n, key in enumerate(heads)]
        for owner, key, setting, stem in entries:
            if not isinstance(name := owner.get(key), str):
                continue
            inside = not Path(name).expanduser().is_absolute() and ".." not in Path(name).parts
            if inside:
                source.checkpoint.file(name)
            places = (source.folder / name, Path(name).expanduser())
            if (path := next((place for place in places if place.is_file()), None)) is None:
                raise InputError(
                    f"{KEY}.{setting} in config.json names {name}, which is not a file; "
                    "restore it or drop the key"
                )
            owner[key] = name if inside else f"{stem}{path.suffix}"
            yield Path(owner[key]).as_posix(), path

    def copy_to(self, folder: Path) -> None:
        for name, path in self.copied.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)


def _folder_of_heads(settings: dict[str, Any], model: Path) -> Iterator[tuple[str, Path]]:
    """A folder outside the model's is the operator's to change, so the output names it too."""
    name = Path(settings["heads"]).expanduser()
    if name.is_absolute() or not (model / name).is_dir():
        return
    if ".." in name.parts:
        settings["heads"] = str((model / name).resolve())
    elif files := sorted((model / name).glob("*.safetensors")):
        yield from ((path.relative_to(model).as_posix(), path) for path in files)
    else:
        raise InputError(f"{KEY}.heads in config.json names {name}, which is empty; drop the key")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
