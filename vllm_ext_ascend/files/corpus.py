"""Stream the text of a corpus: files and folders of plain text or of records."""

import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import chats
from vllm_ext_ascend.files.records import File, Record
from vllm_ext_ascend.files.tables import column_name
from vllm_ext_ascend.files.text import NotTextError

_PASSAGE = 1000  # Characters.
# A folder of data also holds these, about the data.
_ABOUT = re.compile(r"(readme|license|dataset_infos?|dataset_dict|state)(\.(md|txt|json))?", re.I)
_FIX = "name the one that holds the text with --column"


class CorpusFile:
    """One file's passages, of at most 4,000 characters each, and an account of what was read."""

    def __init__(
        self, path: Path, columns: Sequence[str], encoding: str | None, in_folder: bool
    ) -> None:
        self.path, self._asked, self._encoding, self._in_folder = path, columns, encoding, in_folder
        self._reset()

    def _reset(self) -> None:
        self._format, self._skipped, self._finished = "", "", False
        self._characters = self._records = 0
        self._used: Counter[str] = Counter()
        self._unused: dict[str, None] = {}

    def __iter__(self) -> Iterator[str]:
        self._reset()
        try:
            file = File(self.path, self._encoding)
        except NotTextError:
            if not self._in_folder:
                raise
            self._skipped = "it is not text"
            return
        self._format = file.format
        for passage in _passages(file.lines) if file.format == "text" else self._read(file):
            self._characters += len(passage)
            yield passage
        self._finished = True
        if not self._characters and not self._in_folder:
            raise InputError(f"{self.path} holds no text; give a corpus like the model's answers")

    def summary(self) -> str:
        """Say what has been read so far."""
        if self._skipped:
            return f"{self.path}: skipped, as {self._skipped}"
        if not self._format:
            return f"{self.path}: not read"
        amount = f"{'' if self._finished else 'the first '}{self._characters:,} characters"
        if self._format == "text":
            return f"{self.path}: read {amount} of plain text"
        used = ", ".join(
            name if count == self._records else f"{name} ({count:,})"
            for name, count in self._used.items()
        )
        unused = ", ".join([name for name in self._unused if name not in self._used][:12])
        records = f"{self._records:,} {self._format} record{'s' * (self._records != 1)}"
        said = f"{self.path}: read {amount} from {used or 'no column'} of {records}"
        return f"{said}; left out {unused}" if unused else said

    def _read(self, file: File) -> Iterator[str]:
        for record in file.records(self._asked or chats.COLUMNS):
            self._records += 1
            found = {name: self._text(record, name) for name in self._columns(record)}
            self._used.update(name for name, text in found.items() if text)
            if len(self._unused) < 100:
                self._unused |= {name: None for name in record.fields if name not in found}
            # Data sets often hold a prompt twice: on its own, and within the messages.
            parts = dict.fromkeys(filter(None, found.values()))
            whole = [p for p in parts if not any(_holds(other, p) for other in parts)]
            # JSON can spell half a surrogate pair.
            yield from _cut("\n".join(whole).encode(errors="ignore").decode())

    def _columns(self, record: Record) -> list[str]:
        if self._asked:
            return [record.column([name], "correct --column") for name in self._asked]
        if known := [name for name in chats.COLUMNS if name in record.fields]:
            return known
        if len(record.fields) == 1 and self._used.keys() <= record.fields.keys():
            return list(record.fields)
        if self._used and record.fields.keys() <= self._unused.keys():  # Its text is absent.
            return []
        raise InputError(f"{record.place}, has {record.columns()}; {_FIX}")

    def _text(self, record: Record, name: str) -> str:
        value = record.fields[name]
        try:
            parts = chats.texts(_nested(value) if name != "text" else value, name)
            text = "\n".join(filter(None, parts))
        except chats.UnknownMessageError as error:
            raise InputError(
                f"{record.place}, has a message without content, only {error}; put its text "
                "under content"
            ) from None
        if not text and value and not isinstance(value, float):
            self._unused[name] = None
        return text


class Corpus:
    """The files and folders that a command was given. Iterating yields all their passages."""

    def __init__(
        self,
        paths: Iterable[Path],
        columns: Sequence[str] | None = None,
        encoding: str | None = None,
    ) -> None:
        asked = [column_name(name) for name in columns or ()]
        found: dict[Path, CorpusFile] = {}
        for path in paths:
            if not path.exists():
                raise InputError(f"{path} is not a file or a folder; check the path")
            for file in _files_in(path) if path.is_dir() else [path]:
                found.setdefault(file.resolve(), CorpusFile(file, asked, encoding, path.is_dir()))
        self.files = list(found.values())

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.files)

    def mixed(self) -> Iterator[str]:
        """Yield a passage of each file in turn, for a reader that stops early."""
        for start in range(0, len(self.files), 256):  # Each holds a file open.
            turns = itertools.zip_longest(*self.files[start : start + 256])
            yield from filter(None, itertools.chain.from_iterable(turns))

    def summary(self) -> str:
        """Say what has been read from each file, a line each."""
        return "\n".join(file.summary() for file in self.files)


def _files_in(folder: Path) -> list[Path]:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    if not (data := [path for path in files if not _ABOUT.fullmatch(path.name)] or files):
        raise InputError(f"{folder} holds no files; give a corpus like the model's answers")
    return data


def _nested(value: Any) -> Any:
    """Tables keep a conversation as JSON within a cell."""
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|from|content)"', value):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def _holds(text: str, part: str) -> bool:
    return text != part and f"\n{part}\n" in f"\n{text}\n"


def _passages(lines: Iterable[str]) -> Iterator[str]:
    passage = ""
    for line in itertools.dropwhile(str.isspace, lines):
        # Blank lines stay with the line before them, since tokenizers join line breaks.
        if len(passage) >= (_PASSAGE if line.strip() else 16 * _PASSAGE):
            yield from _cut(passage)
            passage = ""
        passage += line
    yield from _cut(passage)


def _cut(text: str) -> Iterator[str]:
    """Cut long text, before a space where it has any: tokenizing takes 200 bytes a character."""
    pieces = re.finditer(rf".{{1,{4 * _PASSAGE}}}(?= |\Z)|.{{{4 * _PASSAGE}}}", text, re.DOTALL)
    return (piece[0] for piece in pieces)
