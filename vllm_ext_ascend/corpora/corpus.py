"""Stream the text of a corpus: files and folders of plain text or of records."""

import contextlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_ext_ascend.corpora import chats
from vllm_ext_ascend.corpora.records import File, Record
from vllm_ext_ascend.corpora.tables import column_name
from vllm_ext_ascend.corpora.text import NotTextError
from vllm_ext_ascend.errors import InputError

_PASSAGE = 1000  # Characters.
# A folder of data also holds these, about the data.
_ABOUT = re.compile(r"(readme|license)(\.(md|txt))?|(dataset_(infos?|dict)|state)\.json", re.I)


@dataclass(eq=False)
class CorpusFile:
    """One file's passages, of at most 4,000 characters each, and an account of what was read."""

    path: Path
    asked: Sequence[str]  # Columns.
    encoding: str | None
    in_folder: bool
    skipped: str  # Why it is left out, if it is.

    def __iter__(self) -> Iterator[str]:
        self._characters = self._records = 0
        self._used: Counter[str] = Counter()
        self._unused: dict[str, None] = {}
        if self.skipped:
            return
        try:
            file = File(self.path, self.encoding)
        except NotTextError:
            if not self.in_folder:
                raise
            self.skipped = "it is not text"
            return
        self._format = file.format
        for passage in _passages(file.lines) if file.format == "text" else self._read(file):
            self._characters += len(passage)
            yield passage
        if not self._characters and not self.in_folder:
            raise InputError(f"{self.path} holds no text; give a corpus like the model's answers")

    def summary(self) -> str:
        """Say what was read, once it has been."""
        if self.skipped:
            return f"{self.path}: skipped, as {self.skipped}"
        amount = f"{self._characters:,} characters"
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
        for record in file.records(self.asked or chats.COLUMNS):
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
        if self.asked:
            return [record.column([name], "correct --column") for name in self.asked]
        if known := [name for name in chats.COLUMNS if name in record.fields]:
            return known
        if len(record.fields) == 1 and self._used.keys() <= record.fields.keys():
            return list(record.fields)
        if self._used and record.fields.keys() <= self._unused.keys():  # Its text is absent.
            return []
        raise record.lacks_columns("; name the one that holds the text with --column")

    def _text(self, record: Record, name: str) -> str:
        value = record.fields[name]
        try:
            parts = chats.texts(_nested(value) if name != "text" else value, name)
            text = "\n".join(filter(None, parts))
        except InputError as error:
            raise InputError(f"{record.place}, {error}") from None
        if not text and value and not isinstance(value, float):
            self._unused[name] = None
        return text


class Corpus:
    """The files and folders that a command was given. Iterating yields all their passages."""

    def __init__(
        self, paths: Iterable[Path], columns: Sequence[str] | None = (), encoding: str | None = None
    ) -> None:
        asked = [column_name(name) for name in columns or ()]
        found: dict[str, CorpusFile] = {}
        for path in paths:
            if not path.exists():
                raise InputError(f"{path} is not a file or a folder; check the path")
            in_folder = path.is_dir()
            for file, skipped in _files_in(path) if in_folder else [(path, "")]:
                # A file is read once, and is read if any of the ways to it asks for that.
                key = os.path.realpath(file)
                if key not in found or (found[key].skipped and not skipped):
                    found[key] = CorpusFile(file, asked, encoding, in_folder, skipped)
        self.files = list(found.values())

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.files)

    def summary(self) -> str:
        """Say what was read from each file, a line each."""
        return "\n".join(file.summary() for file in self.files)


def _files_in(folder: Path) -> list[tuple[Path, str]]:
    found = list(_walk(folder))
    if any(not skipped and not _ABOUT.fullmatch(path.name) for path, skipped in found):
        return [(p, "it describes the data" if _ABOUT.fullmatch(p.name) else s) for p, s in found]
    if all(skipped for _, skipped in found):
        raise InputError(f"{folder} holds no files to read; give a corpus like the model's answers")
    return found  # With no data beside it, a README is the data.


def _walk(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yield all that a folder holds, each with the reason to leave it out, if there is one."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX")):
            yield path, "it is hidden"
        elif path.is_file():
            yield path, ""
        elif path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK):
            yield from _walk(path)
        else:
            yield path, "it is a link to no file, a pipe or a locked folder"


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
